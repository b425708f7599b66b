//! The operations that wait for one primary, and when they are sent. Each primary has a lane of its
//! own, so a sick shard holds up no other.
//!
//! A full batch goes at once. A smaller one may wait briefly, and grow meanwhile.

use std::collections::VecDeque;

use super::pending::Pending;
use super::queue::Queue;
use super::watch::Watch;
use crate::model::Millis;

const MAX_CALLS: usize = 64;
/// Once this many calls are out, the rest are spread over `store_timeout`. A managed Redis can
/// have many shards behind one address, and calls that are stuck on one must not take them all.
const UNRATIONED_CALLS: usize = MAX_CALLS / 4;
/// A call that has taken this long may be stuck, so no batch waits for it.
const PROMPT_REPLY: Millis = 10;
/// A batch stops waiting once it has a command for one in this many of the worker's keyed requests.
/// Larger batches would leave the worker idle while they are out.
const GATHERED_SHARE: usize = 3;
/// The time between batches while the replicas are silent. Each then holds a connection for long.
const PROBE_SPACING: Millis = 50;
/// The least time between two changes to new connections.
const RECONNECT_SPACING: Millis = 500;

pub struct Lane {
    pub queue: Queue,
    /// `None` unless the layout gives this node some slots.
    pub watch: Option<Box<Watch>>,
    /// Claims that wait for a pause to end, and other writes that wait for a poll.
    pub held_claims: VecDeque<Pending>,
    pub held_writes: VecDeque<Pending>,
    /// When the lane last left its connections for new ones.
    pub reconnected_at: Option<Millis>,
    /// Too few replicas answered the last `WAIT`.
    pub unconfirmed: bool,
    /// The last call failed.
    pub failing: bool,
    rationed_spacing: Millis,
    calls_out: usize,
    /// The serial number of the newest call, until that call ends.
    newest_call: Option<u64>,
    last_sent: Millis,
}

impl Lane {
    pub fn new(largest_response: usize, store_timeout: Millis) -> Self {
        Self {
            queue: Queue::new(largest_response),
            watch: None,
            held_claims: VecDeque::new(),
            held_writes: VecDeque::new(),
            reconnected_at: None,
            unconfirmed: false,
            failing: false,
            rationed_spacing: store_timeout / (MAX_CALLS - UNRATIONED_CALLS) as Millis,
            calls_out: 0,
            newest_call: None,
            last_sent: 0,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.held_claims.is_empty() || !self.held_writes.is_empty()
    }

    /// The operations for the call with this serial number, if one is due. `requests` is this lane's
    /// share of the worker's keyed requests.
    pub fn next_batch(
        &mut self,
        now: Millis,
        serial: u64,
        requests: usize,
    ) -> Option<Vec<Pending>> {
        let awaits_poll = |watch: &Watch| !watch.is_fresh(now);
        if self.queue.is_empty()
            || self.calls_out >= MAX_CALLS
            || self.watch.as_deref().is_some_and(awaits_poll)
        {
            return None;
        }
        let next = self.queue.next_batch_size();
        if !next.is_full && self.should_wait(now, next.requests, requests) {
            return None;
        }
        self.calls_out += 1;
        (self.newest_call, self.last_sent) = (Some(serial), now);
        Some(self.queue.take(next.commands))
    }

    pub fn on_call_ended(&mut self, serial: u64) {
        self.calls_out = self.calls_out.saturating_sub(1);
        self.newest_call.take_if(|newest| *newest == serial);
    }

    /// Asks for new connections, because the address may now lead to another server.
    pub fn reconnect(&mut self, now: Millis) {
        let is_due = |last: Millis| now >= last + RECONNECT_SPACING;
        if self.reconnected_at.is_none_or(is_due) {
            self.reconnected_at = Some(now);
        }
    }

    fn should_wait(&self, now: Millis, gathered: usize, requests: usize) -> bool {
        let since = now.saturating_sub(self.last_sent);
        // On Wasm a call costs Envoy nearly as much as a request, so fewer and larger ones are
        // faster.
        let is_gathering = self.newest_call.is_some()
            && since < PROMPT_REPLY.min(self.rationed_spacing)
            && gathered < requests / GATHERED_SHARE;
        let is_rationed = self.calls_out >= UNRATIONED_CALLS && since < self.rationed_spacing;
        is_gathering || is_rationed || (self.unconfirmed && since < PROBE_SPACING)
    }
}
