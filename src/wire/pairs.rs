//! The proxy-wasm encoding of a map: a count, each pair's two lengths, then the NUL-ended texts.

use std::ops::Range;

use idempotency_core::model::{Headers, Value};

const MAX_DEPTH: usize = 16;

pub fn decode(bytes: Vec<u8>) -> Option<Headers> {
    if bytes.is_empty() {
        return Some(Headers::default());
    }
    let lines = locate(&bytes)?;
    Some(Headers::from_parts(bytes, lines))
}

fn locate(bytes: &[u8]) -> Option<Vec<(Range<usize>, Range<usize>)>> {
    let (count, rest) = bytes.split_first_chunk()?;
    let table = rest.get(..(u32::from_le_bytes(*count) as usize).checked_mul(8)?)?;
    let mut at = 4 + table.len();
    let mut next_text = |length: &[u8; 4]| {
        let text = at..at.checked_add(u32::from_le_bytes(*length) as usize)?;
        at = text.end.checked_add(1)?;
        (bytes.get(text.end) == Some(&0)).then_some(text)
    };
    let mut lines = Vec::with_capacity(table.len() / 8 + 1);
    for [name, value] in table.as_chunks::<4>().0.as_chunks::<2>().0 {
        lines.push((next_text(name)?, next_text(value)?));
    }
    (at == bytes.len()).then_some(lines)
}

pub fn encode<'a>(lines: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone) -> Vec<u8> {
    let (count, size) = lines.clone().fold((0u32, 4), |(count, size), line| {
        (count + 1, size + line.0.len() + line.1.len() + 10)
    });
    let mut out = Vec::with_capacity(size);
    out.extend_from_slice(&count.to_le_bytes());
    for (name, value) in lines.clone() {
        out.extend_from_slice(&(name.len() as u32).to_le_bytes());
        out.extend_from_slice(&(value.len() as u32).to_le_bytes());
    }
    for (name, value) in lines {
        out.extend_from_slice(name);
        out.push(0);
        out.extend_from_slice(value);
        out.push(0);
    }
    out
}

/// A property. Proxy-wasm drops types: a scalar comes as bare bytes, and a list as a map with empty
/// values. They are read as text and as a map, which [`Value::encode`] to the same bytes as the real
/// types would, so both modules give a caller the same record ids.
pub fn value(bytes: &[u8]) -> Value {
    value_within(bytes, MAX_DEPTH)
}

fn value_within(bytes: &[u8], depth: usize) -> Value {
    let (Some(depth), Some(lines)) = (depth.checked_sub(1), locate(bytes)) else {
        return Value::Text(bytes.into());
    };
    let inner = |range| value_within(bytes.get(range).unwrap_or_default(), depth);
    let member = |(name, value)| (inner(name).encode(), inner(value));
    Value::Map(lines.into_iter().map(member).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(lines: &[(&[u8], &[u8])]) -> Vec<u8> {
        encode(lines.iter().copied())
    }

    #[test]
    fn a_map_survives_a_round_trip_and_no_prefix_of_it_is_a_map() {
        let lines: [(&[u8], &[u8]); 2] = [(b"a", b"\xE9"), (b"a", b"")];
        let bytes = map(&lines);
        assert_eq!(decode(bytes.clone()), Some(lines.into_iter().collect()));
        assert!((1..bytes.len()).all(|end| decode(bytes[..end].to_vec()).is_none()));
    }

    #[test]
    fn nested_maps_encode_alike_in_any_order() {
        let sorted = |bytes: &[u8]| value(bytes).encode();
        let one = map(&[(b"b", &map(&[(b"y", b"1"), (b"x", b"2")])), (b"a", b"3")]);
        let two = map(&[(b"a", b"3"), (b"b", &map(&[(b"x", b"2"), (b"y", b"1")]))]);
        assert_eq!(sorted(&one), sorted(&two));
        assert_eq!(sorted(b"alice"), b"alice");
    }
}
