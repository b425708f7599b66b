//! How many claims may be out under lasting overload.
//!
//! Many claims hide the store's latency. But when the worker itself is what is slow, they only spread
//! its work over more requests than the CPU's cache holds. So it measures its rate with the most
//! claims, then tries the fewest, and raises that limit unless it does better.

use crate::model::Millis;

pub const MOST_CLAIMS: usize = 256;
const FEWEST_CLAIMS: usize = 8;

/// A burst is left alone for this long. While it is being read, the rate is not the worker's best.
const BURST_GRACE: Millis = 2000;
/// The least time between two decisions.
const STEP: Millis = 100;
/// A cycle's first step only lets the claims build up. Those up to this one measure the rate.
const LAST_MEASURED_STEP: u32 = 4;
/// The load, the store and the machine all change, so the rate is then measured again.
const LAST_STEP: u32 = 50;
/// A lower limit must gain the measured rate divided by this, since that measurement is rough.
const MIN_GAIN_DIVISOR: u64 = 10;
/// A new limit may fall this many claims behind, while requests that were admitted earlier finish.
const HEAD_START: u64 = 384;
/// The most claims that count as a lead: enough for a hiccup, not for a store that has turned slow.
const MAX_LEAD: u64 = 2048;

pub struct ClaimLimit {
    limit: usize,
    step: u32,
    step_ends: Millis,
    sample: Sample,
    /// The claims a second that a lower limit must reach.
    goal: u64,
    /// How many claims the worker is ahead of `goal`.
    lead: u64,
}

/// The claims that have ended since a time, and the most that were out at once.
struct Sample {
    since: Millis,
    ended: u64,
    most_out: usize,
}

impl Sample {
    fn new(since: Millis) -> Self {
        Self {
            since,
            ended: 0,
            most_out: 0,
        }
    }
}

impl ClaimLimit {
    pub fn new(now: Millis) -> Self {
        Self {
            limit: MOST_CLAIMS,
            step: 0,
            step_ends: now + BURST_GRACE,
            sample: Sample::new(now),
            goal: 0,
            lead: 0,
        }
    }

    pub fn get(&self) -> usize {
        self.limit
    }

    /// `out` includes the claim that has ended.
    pub fn on_claim_ended(&mut self, out: usize) {
        self.sample.ended += 1;
        self.sample.most_out = self.sample.most_out.max(out);
    }

    pub fn on_tick(&mut self, now: Millis) {
        if now < self.step_ends {
            return;
        }
        (self.step, self.step_ends) = (self.step + 1, now + STEP);
        let span = now - self.sample.since;
        match self.step {
            1 => {}
            2..LAST_MEASURED_STEP => return,
            LAST_MEASURED_STEP => self.try_fewest(span),
            LAST_STEP => (self.limit, self.step) = (MOST_CLAIMS, 0),
            _ => self.raise_if_behind(span),
        }
        self.sample = Sample::new(now);
    }

    fn try_fewest(&mut self, span: Millis) {
        // With fewer out, memory or the size of replies was the limit, and not the worker.
        if self.sample.most_out >= MOST_CLAIMS {
            let rate = self.sample.ended * 1000 / span;
            (self.limit, self.goal, self.lead) =
                (FEWEST_CLAIMS, rate + rate / MIN_GAIN_DIVISOR, HEAD_START);
        }
    }

    fn raise_if_behind(&mut self, span: Millis) {
        let (ended, expected) = (self.sample.ended, self.goal * span / 1000);
        let lead = (self.lead + ended).checked_sub(expected);
        if lead.is_none() {
            // If the limit is what holds the rate down, the rate grows with it.
            let factor = expected.div_ceil(ended.max(1)) as usize;
            self.limit = self.limit.saturating_mul(factor).min(MOST_CLAIMS);
        }
        self.lead = lead.unwrap_or(HEAD_START).min(MAX_LEAD);
    }
}
