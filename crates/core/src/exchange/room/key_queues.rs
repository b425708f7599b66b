//! Requests for the same record. One of them at a time calls the store, for all.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::model::{Millis, RecordId, StreamId};

const LOOK_INTERVAL: Millis = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub id: RecordId,
    /// When it began to want the record, as a serial number.
    pub since: u64,
    /// It has a call out.
    pub leads: bool,
}

#[derive(Default)]
struct Queue {
    waiters: BTreeMap<u64, StreamId>,
    /// When the first waiter takes the lead. `None` while another request has it.
    next_look: Option<Millis>,
}

#[derive(Default)]
pub struct KeyQueues {
    queues: FxHashMap<RecordId, Queue>,
    looks: BTreeSet<(Millis, RecordId)>,
}

impl KeyQueues {
    /// Follows one exchange from the place it had before a step to the one it has after.
    pub fn update(
        &mut self,
        now: Millis,
        stream: StreamId,
        before: Option<Place>,
        after: Option<Place>,
    ) {
        // It has followed a redirect to another record.
        if before.zip(after).is_some_and(|(old, new)| old.id != new.id) {
            self.update(now, stream, before, None);
            return self.update(now, stream, None, after);
        }
        let Some(Place { id, .. }) = before.or(after).filter(|_| before != after) else {
            return;
        };
        let queue = self.queues.entry(id).or_default();
        let planned = queue.next_look;
        match before {
            // A leader that goes on waiting has just seen the key in use.
            Some(Place { leads: true, .. }) if after.is_some() => {
                queue.next_look = Some(now + LOOK_INTERVAL)
            }
            Some(Place { leads: true, .. }) => queue.next_look = Some(now),
            Some(place) => drop(queue.waiters.remove(&place.since)),
            None => {}
        }
        match after {
            Some(Place { leads: true, .. }) => queue.next_look = None,
            Some(place) => drop(queue.waiters.insert(place.since, stream)),
            None => {}
        }
        let is_over = queue.next_look.is_some() && queue.waiters.is_empty();
        let next_look = queue.next_look.filter(|_| !is_over);
        if planned != next_look {
            planned.map(|at| self.looks.remove(&(at, id)));
            self.looks.extend(next_look.map(|at| (at, id)));
        }
        if is_over {
            self.queues.remove(&id);
        }
    }

    pub fn exists(&self, id: &RecordId) -> bool {
        self.queues.contains_key(id)
    }

    pub fn waiters(&self, id: &RecordId, since_before: u64) -> Vec<StreamId> {
        let queue = self.queues.get(id).into_iter();
        let waiters = queue.flat_map(|queue| queue.waiters.range(..since_before));
        waiters.map(|waiter| *waiter.1).collect()
    }

    /// The longest waiter of a queue that is due for a look.
    pub fn next_leader(&self, now: Millis) -> Option<StreamId> {
        let (_, id) = self.looks.first().filter(|look| look.0 <= now)?;
        self.queues.get(id)?.waiters.values().next().copied()
    }
}
