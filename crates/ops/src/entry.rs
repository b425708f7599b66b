//! A record as it was found in the store, readable or not.

use std::sync::Arc;

use idempotency_core::model::{self, Details, Millis, Record, RecordId, STAMP_LEN};
use idempotency_core::seal::{Sealer, Unreadable};
use idempotency_core::store::NEVER;

use crate::State;

pub struct Entry {
    pub id: RecordId,
    /// The start of the stored value, even if that is not a stamp.
    pub stamp: Vec<u8>,
    pub expires_in: Millis,
    pub record: Result<Record, Unreadable>,
}

impl Entry {
    pub(crate) fn open(sealer: &Sealer, id: RecordId, value: Vec<u8>, expires_in: Millis) -> Self {
        let stamp = value.iter().copied().take(STAMP_LEN).collect();
        Self {
            id,
            stamp,
            expires_in,
            record: sealer.open(&id, value),
        }
    }

    /// `None` for a key that never expires.
    pub fn time_left(&self) -> Option<Millis> {
        Some(self.expires_in).filter(|left| *left < NEVER)
    }

    /// The state as a retry would find it.
    pub fn state(&self) -> State {
        let Ok(record) = &self.record else {
            return State::Unreadable;
        };
        match record.stamp.state {
            model::State::Running if record.lease_is_alive(self.expires_in) => State::Running,
            model::State::Running | model::State::Unknown => State::Unknown,
            model::State::Completed => State::Completed,
            model::State::NotKept => State::NotKept,
            model::State::Released => State::Released,
            model::State::Erased => State::Erased,
            model::State::Reserved => State::Reserved,
        }
    }

    /// Empty if the record cannot be read.
    pub fn details(&self) -> Arc<Details> {
        let record = self.record.as_ref();
        (record.map(|record| Arc::clone(&record.details))).unwrap_or_default()
    }
}
