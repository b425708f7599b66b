//! Measures how fast the host's event loop turns, to tell a busy worker from a slow store.
//!
//! A tick comes at most once in a turn of the host's loop, so a long gap between ticks is time in
//! which no reply could be read.

use crate::model::{Millis, TICK};

/// A gap up to this is an ordinary one.
const PROMPT_TICK: Millis = 2 * TICK;
/// A store call and its reply cross the host's loop fewer times than this.
const TURNS_PER_CALL: Millis = 8;
/// However slow the loop, a call waits at most this many times `store_timeout`.
const MAX_TIMEOUTS: Millis = 10;
/// A gap is remembered until the end of the period after its own.
const PERIOD: Millis = 1000;

pub struct LoopMonitor {
    store_timeout: Millis,
    /// `None` while the worker is idle, and so gets no ticks.
    last_tick: Option<Millis>,
    /// All the time lost in long gaps so far.
    lost: Millis,
    /// The longest gap in this period and in the one before.
    longest: [Millis; 2],
    period_ends: Millis,
}

/// When an operation was submitted, for [`LoopMonitor::was_too_busy`].
#[derive(Clone, Copy)]
pub struct Moment {
    at: Millis,
    lost: Millis,
}

impl LoopMonitor {
    pub fn new(store_timeout: Millis) -> Self {
        Self {
            store_timeout,
            last_tick: None,
            lost: 0,
            longest: [0; 2],
            period_ends: 0,
        }
    }

    /// The worker has work, so ticks are due from now on.
    pub fn expect_ticks(&mut self, now: Millis) {
        self.last_tick.get_or_insert(now);
    }

    pub fn on_idle(&mut self) {
        (self.last_tick, self.longest) = (None, [0; 2]);
    }

    pub fn on_tick(&mut self, now: Millis) {
        let gap = self.gap(now);
        self.lost += gap.saturating_sub(PROMPT_TICK);
        let [current, _] = self.longest;
        if now < self.period_ends {
            self.longest[0] = current.max(gap);
        } else {
            (self.longest, self.period_ends) = ([gap, current], now + PERIOD);
        }
        self.last_tick = Some(now);
    }

    /// How long to wait for an operation that is submitted now: `store_timeout`, or more on a busy
    /// worker.
    pub fn store_timeout(&self, now: Millis) -> Millis {
        let needed = TURNS_PER_CALL * self.longest_gap(now).saturating_sub(PROMPT_TICK);
        needed.clamp(self.store_timeout, MAX_TIMEOUTS * self.store_timeout)
    }

    pub fn moment(&self, now: Millis) -> Moment {
        let lost = self.lost + self.gap(now).saturating_sub(PROMPT_TICK);
        Moment { at: now, lost }
    }

    /// Whether the worker itself used up most of a failed operation's time.
    pub fn was_too_busy(&self, now: Millis, since: Moment) -> bool {
        let lost = self.moment(now).lost.saturating_sub(since.lost);
        2 * lost >= now.saturating_sub(since.at).max(self.store_timeout)
    }

    /// Whether a recent turn was long enough to time a call out.
    pub fn is_stalling(&self, now: Millis) -> bool {
        2 * self.longest_gap(now).saturating_sub(PROMPT_TICK) >= self.store_timeout
    }

    fn gap(&self, now: Millis) -> Millis {
        self.last_tick.map_or(0, |tick| now.saturating_sub(tick))
    }

    fn longest_gap(&self, now: Millis) -> Millis {
        self.longest.into_iter().fold(self.gap(now), Millis::max)
    }
}
