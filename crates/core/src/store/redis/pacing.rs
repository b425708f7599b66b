//! When a batch that is not full should wait, and grow meanwhile.

use crate::model::Millis;

/// A call that has taken this long may be stuck, so nothing waits for it.
const PROMPT_REPLY: Millis = 10;
/// A batch stops waiting once it has a command for one in this many of the worker's keyed requests.
/// Larger ones would leave the worker idle while they are out.
const GATHERED_SHARE: usize = 3;

/// Counts a lane's calls. Each has a serial number.
pub struct Pacing {
    max_calls: usize,
    /// At this distance apart, the rationed calls last as long as the first of them can.
    spacing: Millis,
    in_flight: usize,
    newest: u64,
    newest_is_out: bool,
    last_sent: Millis,
}

impl Pacing {
    pub fn new(max_calls: usize, timeout: Millis) -> Self {
        Self {
            max_calls,
            spacing: timeout / (max_calls - unrationed(max_calls)) as Millis,
            in_flight: 0,
            newest: 0,
            newest_is_out: false,
            last_sent: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.max_calls
    }

    pub fn should_wait(&self, now: Millis, commands: usize, requests: usize) -> bool {
        let since = now.saturating_sub(self.last_sent);
        // On Wasm a call costs Envoy nearly as much as a request, so fewer and larger ones are faster.
        let gathers = self.newest_is_out
            && since < PROMPT_REPLY.min(self.spacing)
            && commands < requests / GATHERED_SHARE;
        // One key of a silent shard stalls its whole call. The other shards need the rest.
        let rations = self.in_flight >= unrationed(self.max_calls) && since < self.spacing;
        gathers || rations
    }

    pub fn on_sent(&mut self, now: Millis) -> u64 {
        self.in_flight += 1;
        self.newest += 1;
        (self.newest_is_out, self.last_sent) = (true, now);
        self.newest
    }

    pub fn on_ended(&mut self, serial: u64) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.newest_is_out &= serial != self.newest;
    }
}

fn unrationed(max_calls: usize) -> usize {
    max_calls / 4
}
