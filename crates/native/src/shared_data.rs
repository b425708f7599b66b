//! Where the memory store keeps its records: one map for the process, which outlasts a reload.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use idempotency_core::store::StoreError;
use idempotency_core::store::memory::SharedData;

use crate::lock;

type Versioned = (Vec<u8>, u64);

static VALUES: LazyLock<Mutex<HashMap<String, Versioned>>> = LazyLock::new(Mutex::default);

pub struct ProcessMemory;

impl SharedData for ProcessMemory {
    type Version = u64;

    fn get(&self, key: &str) -> Result<Versioned, StoreError> {
        Ok(lock(&VALUES).get(key).cloned().unwrap_or_default())
    }

    fn set(&self, key: &str, value: &[u8], version: u64) -> Result<bool, StoreError> {
        let (key, new) = (key.to_owned(), (value.to_vec(), version + 1));
        let mut values = lock(&VALUES);
        let held = values.entry(key).or_default();
        let is_unchanged = held.1 == version;
        if is_unchanged {
            *held = new;
        }
        Ok(is_unchanged)
    }
}
