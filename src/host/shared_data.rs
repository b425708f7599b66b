//! Envoy's shared data, for the memory store.

use idempotency_core::store::StoreError;
use idempotency_core::store::memory::SharedData;

use super::abi;

pub struct EnvoySharedData;

impl SharedData for EnvoySharedData {
    type Version = u32;

    fn get(&self, key: &str) -> Result<(Vec<u8>, u32), StoreError> {
        let (value, version) = abi::shared_value(key).ok_or(StoreError::NotApplied)?;
        // Version 0 would overwrite a key that another worker has just made. Any other creates it.
        Ok((value, version.unwrap_or(u32::MAX)))
    }

    fn set(&self, key: &str, value: &[u8], version: u32) -> Result<bool, StoreError> {
        abi::set_shared_value(key, value, version).ok_or(StoreError::NotApplied)
    }
}
