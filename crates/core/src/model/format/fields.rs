//! A list of numbered fields, of which a reader can skip those that it does not know.
//!
//! Each is its number, its length and its bytes. A zero ends the list. An empty field is left out,
//! and a missing one reads as empty.

use serde_bytes::Bytes;

use crate::model::{LaterFields, Text};

const END: u32 = 0;
/// Far more than any version will need. It bounds the work that damaged bytes can cause.
const MAX_FIELDS: usize = 128;

pub struct FieldWriter<'a>(pub &'a mut Vec<u8>);

impl FieldWriter<'_> {
    pub fn bytes(&mut self, field: u32, value: &[u8]) -> Option<()> {
        if !value.is_empty() {
            postcard::to_io(&(field, Bytes::new(value)), &mut *self.0).ok()?;
        }
        Some(())
    }

    pub fn text(&mut self, field: u32, value: &Text) -> Option<()> {
        self.bytes(field, value.as_bytes())
    }

    pub fn array<const N: usize>(&mut self, field: u32, value: Option<[u8; N]>) -> Option<()> {
        value.map_or(Some(()), |value| self.bytes(field, &value))
    }

    /// In little-endian order, without the zeros at its end.
    pub fn number(&mut self, field: u32, value: impl Into<u64>) -> Option<()> {
        let value = value.into();
        let length = 8 - value.leading_zeros() as usize / 8;
        self.bytes(field, value.to_le_bytes().get(..length)?)
    }

    pub fn end(mut self, later_fields: &LaterFields) -> Option<()> {
        for (field, value) in later_fields {
            self.bytes(*field, value)?;
        }
        self.0.push(END as u8);
        Some(())
    }
}

/// Each field can be taken once. `None` always means that the bytes are damaged.
pub struct FieldReader<'a>(Vec<(u32, &'a [u8])>);

impl<'a> FieldReader<'a> {
    /// Takes one list from the front of `input`.
    pub fn take_from(input: &mut &'a [u8]) -> Option<Self> {
        let mut fields: Vec<(u32, &[u8])> = Vec::new();
        loop {
            let (field, rest) = postcard::take_from_bytes(input).ok()?;
            *input = rest;
            if field == END {
                return Some(Self(fields));
            }
            let (value, rest): (&Bytes, _) = postcard::take_from_bytes(input).ok()?;
            *input = rest;
            let is_repeated = fields.iter().any(|earlier| earlier.0 == field);
            if is_repeated || value.is_empty() || fields.len() == MAX_FIELDS {
                return None;
            }
            fields.push((field, value));
        }
    }

    pub fn bytes(&mut self, field: u32) -> &'a [u8] {
        let place = self.0.iter().position(|entry| entry.0 == field);
        place.map_or(&[], |place| self.0.swap_remove(place).1)
    }

    pub fn text(&mut self, field: u32) -> Text {
        Text::new(self.bytes(field))
    }

    pub fn array<const N: usize>(&mut self, field: u32) -> Option<Option<[u8; N]>> {
        match self.bytes(field) {
            [] => Some(None),
            bytes => bytes.try_into().ok().map(Some),
        }
    }

    pub fn number<T: TryFrom<u64>>(&mut self, field: u32) -> Option<T> {
        let (bytes, mut whole) = (self.bytes(field), [0; 8]);
        whole.get_mut(..bytes.len())?.copy_from_slice(bytes);
        u64::from_le_bytes(whole).try_into().ok()
    }

    pub fn flag(&mut self, field: u32) -> bool {
        !self.bytes(field).is_empty()
    }

    /// The fields that were not taken, and so are of a later version.
    pub fn later_fields(mut self) -> LaterFields {
        crate::model::sort(&mut self.0);
        let fields = self.0.into_iter();
        fields.map(|(field, value)| (field, value.into())).collect()
    }
}
