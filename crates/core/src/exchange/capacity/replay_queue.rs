//! Large replays wait here, so that only a few megabytes go out in each tick. Envoy copies each
//! reply, and frees none of the copies until its loop turns and it can write to its sockets.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::budget::Budget;
use super::fair_queue::{FairQueue, QueueEntry};
use crate::model::{Response, StreamId};

const BYTES_PER_TICK: usize = 8 << 20;
const SMALL_BODY: usize = 16 << 10;

#[derive(Default)]
pub struct ReplayQueue {
    queue: FairQueue,
    /// How many replays share each body, by its address. A body is charged once.
    sharers: FxHashMap<usize, usize>,
    sent: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct ReplayBody {
    address: usize,
    size: usize,
    /// The most bytes that are sent for it. More than `size` if it will be decompressed.
    pub sent_size: usize,
}

impl ReplayBody {
    pub fn of(response: &Response) -> Self {
        Self {
            address: Arc::as_ptr(&response.body).addr(),
            size: response.body.len(),
            sent_size: response.body.len(),
        }
    }
}

impl ReplayQueue {
    /// Whether a replay may skip the queue.
    pub fn can_skip(&self, body: ReplayBody) -> bool {
        body.sent_size <= SMALL_BODY || (self.queue.len() == 0 && self.sent < BYTES_PER_TICK)
    }

    pub fn count_sent(&mut self, body: ReplayBody) {
        if body.sent_size > SMALL_BODY {
            self.sent += body.sent_size;
        }
    }

    /// The bytes that a replay would add to the budget by waiting.
    pub fn cost_of(&self, body: ReplayBody) -> usize {
        match self.sharers.contains_key(&body.address) {
            true => 0,
            false => body.size,
        }
    }

    pub fn enter(&mut self, entry: QueueEntry, body: ReplayBody, budget: &mut Budget) {
        budget.pin(entry.caller, self.cost_of(body));
        *self.sharers.entry(body.address).or_default() += 1;
        self.queue.insert(entry, true);
    }

    pub fn leave(&mut self, entry: QueueEntry, body: ReplayBody, budget: &mut Budget) {
        self.queue.remove(entry, true);
        match self.sharers.get_mut(&body.address) {
            Some(sharers @ 2..) => *sharers -= 1,
            _ => drop(self.sharers.remove(&body.address)),
        }
        budget.unpin(entry.caller, self.cost_of(body));
    }

    pub fn next(&mut self) -> Option<StreamId> {
        (self.sent < BYTES_PER_TICK).then(|| self.queue.next(|_| true))?
    }

    pub fn on_tick(&mut self) {
        self.sent = 0;
    }
}
