//! A request waits here, having claimed nothing, until the worker can see it through.
//!
//! The claims that are out share a *window*: a limit on the reply bytes that they are expected to
//! bring. It keeps each turn of the host's loop short, so that replies are read in time and running
//! requests finish first. Under lasting overload, a [`ClaimLimit`] may allow fewer still.

use super::claim_limit::{ClaimLimit, MOST_CLAIMS};
use super::fair_queue::{FairQueue, QueueEntry};
use crate::config::Config;
use crate::model::{Millis, StreamId};

const WINDOW: usize = 16 << 20;
/// The least that a claim takes of the window.
const MIN_SHARE: usize = WINDOW / MOST_CLAIMS;
/// If every claim finds a record of the largest size, the replies come to at most this many windows.
const WORST_CASE_WINDOWS: usize = 16;
/// A claim leaves the window at the end of the period after its own. By then it is waiting for the
/// store and not for the worker, and one silent shard must not hold up every key.
const TICKS_PER_PERIOD: u32 = 8;
/// How many bytes of large bodies are admitted, and so fingerprinted, in one tick.
const BYTES_PER_TICK: usize = 4 << 20;
const SMALL_BODY: usize = 16 << 10;

/// A claim's part of the window.
pub struct WindowShare {
    period: u32,
    bytes: usize,
}

pub struct AdmissionQueue {
    queue: FairQueue,
    min_share: usize,
    ticks: u32,
    usage: Usage,
}

#[derive(Default)]
struct Usage {
    /// This period's claims, and the previous period's.
    window: [Claims; 2],
    /// `None` while no request waits.
    claim_limit: Option<ClaimLimit>,
    bytes_this_tick: usize,
}

#[derive(Clone, Copy, Default)]
struct Claims {
    count: usize,
    bytes: usize,
}

impl Usage {
    fn claims_out(&self) -> usize {
        self.window.iter().map(|claims| claims.count).sum()
    }

    fn allows(&self, body_size: usize) -> bool {
        let [current, previous] = self.window;
        current.bytes + previous.bytes < WINDOW
            && (self.claim_limit.as_ref()).is_none_or(|limit| self.claims_out() < limit.get())
            && (body_size <= SMALL_BODY || self.bytes_this_tick < BYTES_PER_TICK)
    }
}

impl AdmissionQueue {
    pub fn new(config: &Config) -> Self {
        Self {
            queue: FairQueue::default(),
            min_share: MIN_SHARE.max(config.largest_response() / WORST_CASE_WINDOWS),
            ticks: 0,
            usage: Usage::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn enter(&mut self, entry: QueueEntry, body_size: usize) {
        self.queue.insert(entry, body_size > SMALL_BODY);
    }

    pub fn leave(&mut self, entry: QueueEntry, body_size: usize) {
        self.queue.remove(entry, body_size > SMALL_BODY);
        if self.len() == 0 {
            self.usage.claim_limit = None;
        }
    }

    /// Whether a new request may go without waiting.
    pub fn can_skip(&self, body_size: usize) -> bool {
        self.len() == 0 && self.usage.allows(body_size)
    }

    /// `size_if_ready` gives the size of a request's body, if memory lets the request go.
    pub fn next(&mut self, size_if_ready: impl Fn(StreamId) -> Option<usize>) -> Option<StreamId> {
        let can_go = |stream| size_if_ready(stream).is_some_and(|size| self.usage.allows(size));
        self.usage.allows(0).then(|| self.queue.next(can_go))?
    }

    pub fn admit(&mut self, body_size: usize, expected_reply: usize) -> WindowShare {
        if body_size > SMALL_BODY {
            self.usage.bytes_this_tick += body_size;
        }
        let bytes = expected_reply.max(self.min_share);
        self.usage.window[0].count += 1;
        self.usage.window[0].bytes += bytes;
        let period = self.ticks / TICKS_PER_PERIOD;
        WindowShare { period, bytes }
    }

    pub fn release(&mut self, share: WindowShare) {
        let age = (self.ticks / TICKS_PER_PERIOD).wrapping_sub(share.period);
        let out = self.usage.claims_out();
        let Some(claims) = self.usage.window.get_mut(age as usize) else {
            return;
        };
        claims.count = claims.count.saturating_sub(1);
        claims.bytes = claims.bytes.saturating_sub(share.bytes);
        if let Some(limit) = &mut self.usage.claim_limit {
            limit.on_claim_ended(out);
        }
    }

    pub fn on_tick(&mut self, now: Millis) {
        let usage = &mut self.usage;
        usage.bytes_this_tick = 0;
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(TICKS_PER_PERIOD) {
            let [current, stuck] = usage.window;
            usage.window = [Claims::default(), current];
            // A few claims on a silent shard would use up a low limit, and they spoil its measurement.
            if stuck.count > 0 {
                usage.claim_limit = None;
            }
        }
        if self.queue.len() > 0 {
            (usage.claim_limit.get_or_insert(ClaimLimit::new(now))).on_tick(now);
        }
    }
}
