//! A queue in which callers take turns, so that one caller's burst does not hold up the others.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use crate::model::StreamId;
use crate::model::caller::CallerId;

/// Bounds the search for a group whose first request can go. The next search starts where it ended.
const MAX_PASSED: usize = 64;

#[derive(Clone, Copy)]
pub struct QueueEntry {
    pub caller: CallerId,
    /// A serial number, which orders it among all arrivals.
    pub arrival: u64,
    pub stream: StreamId,
}

/// A caller, and whether the requests are large. Its small requests do not wait behind those.
type Group = (CallerId, bool);

#[derive(Default)]
pub struct FairQueue {
    /// By group, then by arrival.
    waiting: BTreeMap<(Group, u64), StreamId>,
    last_group: Option<Group>,
}

impl FairQueue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn insert(&mut self, entry: QueueEntry, is_large: bool) {
        let group = (entry.caller, is_large);
        self.waiting.insert((group, entry.arrival), entry.stream);
    }

    pub fn remove(&mut self, entry: QueueEntry, is_large: bool) {
        let group = (entry.caller, is_large);
        self.waiting.remove(&(group, entry.arrival));
    }

    /// The first request of the next group whose first request can go. It stays until it is removed.
    pub fn next(&mut self, can_go: impl Fn(StreamId) -> bool) -> Option<StreamId> {
        let mut first_tried = None;
        for _ in 0..MAX_PASSED {
            let after = (self.last_group).map_or(Unbounded, |group| Excluded((group, u64::MAX)));
            let next = self.waiting.range((after, Unbounded)).next();
            let (&(group, _), &stream) = next.or(self.waiting.first_key_value())?;
            if first_tried == Some(group) {
                break;
            }
            first_tried.get_or_insert(group);
            self.last_group = Some(group);
            if can_go(stream) {
                return Some(stream);
            }
        }
        None
    }
}
