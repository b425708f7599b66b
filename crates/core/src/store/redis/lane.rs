//! The queue of one primary. Each has its own calls, so a sick shard holds up no other.

use super::batch::{Batch, Quorum};
use super::pacing::Pacing;
use super::queue::Queue;
use crate::model::Millis;

const MAX_CALLS: usize = 64;
/// Between batches while the replicas are silent, since each then holds a connection for long.
const PROBE_SPACING: Millis = 50;
/// Between changes to new connections.
const RECONNECT_SPACING: Millis = 500;

pub struct Lane {
    pub queue: Queue,
    pub pacing: Pacing,
    /// When the lane last left its connections for new ones.
    pub reconnected_at: Option<Millis>,
    /// The last `WAIT` fell short.
    pub unconfirmed: bool,
    /// The last call failed.
    pub failing: bool,
    last_sent: Millis,
}

impl Lane {
    pub fn new(largest_response: usize, store_timeout: Millis) -> Self {
        Self {
            queue: Queue::new(largest_response),
            pacing: Pacing::new(MAX_CALLS, store_timeout),
            reconnected_at: None,
            unconfirmed: false,
            failing: false,
            last_sent: 0,
        }
    }

    /// A batch and its number in `pacing`. `requests` is this lane's share.
    pub fn next_batch(
        &mut self,
        now: Millis,
        requests: usize,
        quorum: Option<Quorum>,
    ) -> Option<(Batch, u64)> {
        if self.queue.is_empty() || !self.pacing.has_room() {
            return None;
        }
        let next = self.queue.next_batch_size();
        let spaced = self.unconfirmed && now < self.last_sent + PROBE_SPACING;
        if !next.is_full && (spaced || self.pacing.should_wait(now, next.commands, requests)) {
            return None;
        }
        self.last_sent = now;
        let batch = Batch::new(self.queue.take(next.commands), quorum, self.unconfirmed);
        Some((batch, self.pacing.on_sent(now)))
    }

    /// The address may now lead to another server than the open connections do.
    pub fn reconnect(&mut self, now: Millis) {
        if self
            .reconnected_at
            .is_none_or(|at| now >= at + RECONNECT_SPACING)
        {
            self.reconnected_at = Some(now);
        }
    }
}
