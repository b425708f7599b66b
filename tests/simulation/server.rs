//! All of the simulated Redis but its records: who it is, and the keys that workers keep on it.

use idempotency_core::model::Millis;
use idempotency_core::store::redis::{RedisCommand, RedisValue};

use crate::fakes::{Keys, describe, key_of};
use crate::store::Store;

#[derive(Default)]
pub struct Server {
    keys: Keys,
    /// Rises with each rollback.
    history: usize,
    /// Until then it looks as if it had long been in use.
    has_forgotten: bool,
    snapshot: (Keys, Store),
    has_ifeq: bool,
    pub last_restore: Option<Millis>,
}

impl Server {
    pub fn new(has_ifeq: bool) -> Self {
        Self {
            has_ifeq,
            ..Self::default()
        }
    }

    pub fn answer(&mut self, now: Millis, command: &RedisCommand) -> RedisValue {
        let Some(key) = key_of(command) else {
            return describe(command, true, self.history, 0, self.has_ifeq);
        };
        let (reply, wrote) = self.keys.execute(now, command);
        if wrote && key.ends_with(b":era") && !self.has_forgotten {
            self.keys.age_eras();
        }
        reply
    }

    pub fn take_snapshot(&mut self, store: &Store) {
        self.snapshot = (self.keys.clone(), store.clone());
    }

    /// Returns the records that are left.
    pub fn flush(&mut self) -> Store {
        (self.keys, self.has_forgotten) = (Keys::default(), true);
        Store::default()
    }

    pub fn roll_back(&mut self) -> Store {
        let (keys, store) = self.snapshot.clone();
        (self.keys, self.has_forgotten, self.history) = (keys, true, self.history + 1);
        store
    }
}
