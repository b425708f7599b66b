//! Queues the requests for each record. Only one at a time, the *leader*, asks the store, and the
//! others share its answer. While the key is in use, the first waiter polls at intervals.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::model::{Millis, RecordId, StreamId};

const POLL_INTERVAL: Millis = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeyPosition {
    pub id: RecordId,
    /// When it began to want the record, as a serial number.
    pub since: u64,
    /// It is the leader.
    pub leads: bool,
}

#[derive(Default)]
struct KeyQueue {
    waiters: BTreeMap<u64, StreamId>,
    /// When the first waiter takes the lead. `None` while another request has it.
    next_poll: Option<Millis>,
}

#[derive(Default)]
pub struct KeyQueues {
    queues: FxHashMap<RecordId, KeyQueue>,
    polls: BTreeSet<(Millis, RecordId)>,
}

impl KeyQueues {
    /// Follows one exchange from the position it had before a step to the one it has after.
    pub fn update(
        &mut self,
        now: Millis,
        stream: StreamId,
        before: Option<KeyPosition>,
        after: Option<KeyPosition>,
    ) {
        // It has followed a redirect to another record.
        if before.zip(after).is_some_and(|(old, new)| old.id != new.id) {
            self.update(now, stream, before, None);
            return self.update(now, stream, None, after);
        }
        let Some(KeyPosition { id, .. }) = before.or(after).filter(|_| before != after) else {
            return;
        };
        let queue = self.queues.entry(id).or_default();
        let planned = queue.next_poll;
        match before {
            // A leader that goes on waiting has just seen the key in use.
            Some(KeyPosition { leads: true, .. }) if after.is_some() => {
                queue.next_poll = Some(now + POLL_INTERVAL)
            }
            Some(KeyPosition { leads: true, .. }) => queue.next_poll = Some(now),
            Some(position) => drop(queue.waiters.remove(&position.since)),
            None => {}
        }
        match after {
            Some(KeyPosition { leads: true, .. }) => queue.next_poll = None,
            Some(position) => drop(queue.waiters.insert(position.since, stream)),
            None => {}
        }
        let is_over = queue.next_poll.is_some() && queue.waiters.is_empty();
        let next_poll = queue.next_poll.filter(|_| !is_over);
        if planned != next_poll {
            planned.map(|at| self.polls.remove(&(at, id)));
            self.polls.extend(next_poll.map(|at| (at, id)));
        }
        if is_over {
            self.queues.remove(&id);
        }
    }

    pub fn exists(&self, id: &RecordId) -> bool {
        self.queues.contains_key(id)
    }

    /// Those that came before the serial number `since_before`.
    pub fn waiters(&self, id: &RecordId, since_before: u64) -> Vec<StreamId> {
        let queue = self.queues.get(id).into_iter();
        let waiters = queue.flat_map(|queue| queue.waiters.range(..since_before));
        waiters.map(|(_, stream)| *stream).collect()
    }

    /// The longest waiter of a queue that is due for a poll.
    pub fn next_leader(&self, now: Millis) -> Option<StreamId> {
        let (_, id) = self.polls.first().filter(|(at, _)| *at <= now)?;
        self.queues.get(id)?.waiters.values().next().copied()
    }
}
