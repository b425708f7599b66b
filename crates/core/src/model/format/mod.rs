//! A record's payload, which is all of it but the stamp. `docs/records.md` describes the bytes.

mod current;
mod earlier;
mod fields;
mod lines;

use super::{Format, Record, Stamp, State};

impl Record {
    /// Appends it in [`Format::WRITTEN`].
    pub fn encode_payload(&self, mut out: Vec<u8>) -> Option<Vec<u8>> {
        current::encode(self, &mut out)?;
        Some(out)
    }

    pub fn decode_payload(format: Format, stamp: Stamp, bytes: &[u8]) -> Option<Self> {
        let record = match format {
            Format::One | Format::Two => earlier::decode(format, stamp, bytes),
            Format::Three => current::decode(stamp, bytes),
        }?;
        let has_response = record.response.is_some();
        let fits_state = match stamp.state {
            State::Completed | State::NotKept => has_response,
            State::Running | State::Released | State::Erased | State::Reserved => !has_response,
            State::Unknown => true,
        };
        fits_state.then_some(record)
    }
}
