//! The embedded store, on Envoy's shared data.
//!
//! Shared data has compare-and-swap but no delete, so records are packed into a fixed set of
//! buckets. One more key counts the bytes in all of them.

use std::collections::VecDeque;

use super::{Answer, Command, Decision, Operation, Output, Store, StoreError, StoreResult};
use crate::model::{Millis, RecordId, Stamp, State};

/// Does not depend on `max_size`, so that a reload that changes the size keeps every record.
const BUCKETS: u16 = 8192;
/// A swap fails only when another worker's succeeded, so this is not reached in practice.
const MAX_SWAPS: usize = 1000;
/// After a sweep of every bucket has made no room, the next waits this long.
const SWEEP_REST: Millis = 500;
/// Once the store is half full, the end of each run also sweeps this many buckets. Otherwise the
/// gauge would count many records that have expired.
const SWEPT_AHEAD: usize = 4;
/// An entry's id, deadline and length.
const ENTRY_HEAD: usize = 32 + 8 + 4;

/// Values that every worker sees.
pub trait SharedData {
    type Version: Copy;

    /// A key that was never set is empty.
    fn get(&self, key: &str) -> Result<(Vec<u8>, Self::Version), StoreError>;

    /// False if the key has changed since `version` was read.
    fn set(&self, key: &str, value: &[u8], version: Self::Version) -> Result<bool, StoreError>;
}

pub struct MemoryStore<D> {
    data: D,
    namespace: String,
    usage_key: String,
    max_size: u64,
    sweep_cursor: u16,
    sweep_after: Millis,
    /// An operation runs when its result is wanted, so only one copy of a record waits at a time.
    queue: VecDeque<Operation>,
    used_percent: u64,
    reported_percent: u64,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    id: RecordId,
    deadline: Millis,
    value: &'a [u8],
}

impl<D: SharedData> MemoryStore<D> {
    pub fn new(data: D, namespace: &str, max_size: u64) -> Self {
        Self {
            data,
            namespace: namespace.into(),
            usage_key: format!("{namespace} usage"),
            max_size,
            sweep_cursor: 0,
            sweep_after: 0,
            queue: VecDeque::new(),
            used_percent: 0,
            reported_percent: 0,
        }
    }

    /// `now` must be on one clock for all workers.
    pub fn execute(&mut self, now: Millis, id: RecordId, command: &Command) -> StoreResult {
        let [high, low, ..] = id.0;
        let key = self.bucket_key(u16::from_be_bytes([high, low]) % BUCKETS);
        for _ in 0..MAX_SWAPS {
            let (bucket, version) = self.data.get(&key)?;
            let held = live_entries(&bucket, now).find(|entry| entry.id == id);
            let write = match command.decide(held.map(|entry| (entry.value, entry.deadline - now)))
            {
                Decision::Answer(answer) => return Ok(answer),
                Decision::Write(write) => write,
            };
            let entry = Entry {
                id,
                deadline: now.saturating_add(write.expires_in),
                value: &write.value,
            };
            let others = live_entries(&bucket, now).filter(|entry| entry.id != id);
            let updated = pack(
                others.chain([entry]),
                bucket.len() + ENTRY_HEAD + entry.value.len(),
            );
            let growth = updated.len() as i64 - bucket.len() as i64;

            // The other states end a run in a few bytes, and must be recorded even when full.
            let state = Stamp::of(entry.value).map(|stamp| stamp.state);
            let may_refuse = matches!(
                state,
                Some(State::Running | State::Reserved | State::Completed)
            );
            if !self.add_usage(growth, may_refuse)? {
                if self.make_room(now, growth)? {
                    continue;
                }
                return Ok(Answer::Full);
            }
            if self.data.set(&key, &updated, version)? {
                return Ok(Answer::Written);
            }
            self.add_usage(-growth, false)?;
        }
        Err(StoreError::NotApplied)
    }

    fn bucket_key(&self, index: u16) -> String {
        [&self.namespace, " ", itoa::Buffer::new().format(index)].concat()
    }

    /// False if the growth does not fit.
    fn add_usage(&mut self, growth: i64, may_refuse: bool) -> Result<bool, StoreError> {
        if growth == 0 {
            return Ok(true);
        }
        for _ in 0..MAX_SWAPS {
            let (bytes, version) = self.data.get(&self.usage_key)?;
            let usage = bytes
                .try_into()
                .map_or(0, i64::from_le_bytes)
                .saturating_add(growth);
            if may_refuse && growth > 0 && usage > self.max_size as i64 {
                return Ok(false);
            }
            if self
                .data
                .set(&self.usage_key, &usage.to_le_bytes(), version)?
            {
                self.used_percent = usage.max(0) as u64 * 100 / self.max_size.max(1);
                return Ok(true);
            }
        }
        Err(StoreError::NotApplied)
    }

    /// Drops expired records until `wanted` bytes are freed. False if there were none.
    fn make_room(&mut self, now: Millis, wanted: i64) -> Result<bool, StoreError> {
        if now < self.sweep_after {
            return Ok(false);
        }
        let mut freed = 0;
        for _ in 0..BUCKETS {
            freed += self.sweep_next(now)?;
            if freed >= wanted {
                return Ok(true);
            }
        }
        self.sweep_after = now + SWEEP_REST;
        Ok(freed > 0)
    }

    /// Drops one bucket's expired records, and returns the bytes that they took.
    fn sweep_next(&mut self, now: Millis) -> Result<i64, StoreError> {
        self.sweep_cursor = (self.sweep_cursor + 1) % BUCKETS;
        let key = self.bucket_key(self.sweep_cursor);
        let (bucket, version) = self.data.get(&key)?;
        let live = live_entries(&bucket, now);
        let size: usize = live
            .clone()
            .map(|entry| ENTRY_HEAD + entry.value.len())
            .sum();
        if size == bucket.len() || !self.data.set(&key, &pack(live, size), version)? {
            return Ok(0);
        }
        let dropped = (bucket.len() - size) as i64;
        self.add_usage(-dropped, false)?;
        Ok(dropped)
    }
}

impl<D: SharedData + Send> Store for MemoryStore<D> {
    fn submit(&mut self, operation: Operation) {
        self.queue.push_back(operation);
    }

    fn next_output(&mut self, now: Millis) -> Option<Output> {
        if self.reported_percent != self.used_percent {
            self.reported_percent = self.used_percent;
            return Some(Output::UsedPercent(self.used_percent));
        }
        let operation = self.queue.pop_front()?;
        let result = self.execute(now, operation.record, &operation.command);
        if self.used_percent > 50 && !operation.command.may_return_record() {
            // A failure can be ignored, since a later sweep comes to the same bucket.
            let _ = (0..SWEPT_AHEAD).try_for_each(|_| self.sweep_next(now).map(drop));
        }
        Some(Output::Result(operation.ticket, result))
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }
}

fn live_entries(mut bucket: &[u8], now: Millis) -> impl Iterator<Item = Entry<'_>> + Clone {
    let entries = std::iter::from_fn(move || {
        let (id, rest) = bucket.split_first_chunk()?;
        let (deadline, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        bucket = rest;
        Some(Entry {
            id: RecordId(*id),
            deadline: u64::from_le_bytes(*deadline),
            value,
        })
    });
    entries.filter(move |entry| entry.deadline > now)
}

fn pack<'a>(entries: impl Iterator<Item = Entry<'a>>, capacity: usize) -> Vec<u8> {
    let mut bucket = Vec::with_capacity(capacity);
    for entry in entries {
        bucket.extend_from_slice(&entry.id.0);
        bucket.extend_from_slice(&entry.deadline.to_le_bytes());
        bucket.extend_from_slice(&(entry.value.len() as u32).to_le_bytes());
        bucket.extend_from_slice(entry.value);
    }
    bucket
}
