//! How many claims are out under lasting overload, with workers and stores of known speeds.

use std::collections::VecDeque;

use super::{AdmissionQueue, QueueEntry, WindowShare};
use crate::config::Config;
use crate::model::caller::CallerId;
use crate::model::{Millis, TICK};

const WAITING: QueueEntry = QueueEntry {
    caller: CallerId(0),
    arrival: 0,
    stream: 0,
};

/// A worker at which a request is always waiting.
struct Overloaded {
    queue: AdmissionQueue,
    claims_out: VecDeque<WindowShare>,
    expected_reply: usize,
    now: Millis,
}

impl Overloaded {
    fn new() -> Self {
        let config = Config::parse(br#"{"store": {"memory": {}}}"#).unwrap();
        let mut queue = AdmissionQueue::new(&config);
        queue.enter(WAITING, 0);
        Self {
            queue,
            claims_out: VecDeque::new(),
            expected_reply: 0,
            now: 0,
        }
    }

    fn with_few_claims_out() -> Self {
        let mut worker = Self::new();
        worker.run(4000, short_of_cache);
        assert_eq!(worker.fill_window(), 8);
        worker
    }

    /// Returns how many claims are then out.
    fn fill_window(&mut self) -> usize {
        while self.queue.next(|_| Some(0)).is_some() {
            (self.claims_out).push_back(self.queue.admit(0, self.expected_reply));
        }
        self.claims_out.len()
    }

    /// `rate` gives the claims that end in a second, from the number that are out. Returns how many
    /// ended in all.
    fn run(&mut self, span: Millis, rate: fn(usize) -> usize) -> usize {
        let mut ended = 0;
        for _ in 0..span / TICK {
            self.queue.on_tick(self.now);
            for _ in 0..rate(self.fill_window()) * TICK as usize / 1000 {
                self.queue.release(self.claims_out.pop_front().unwrap());
                self.fill_window();
                ended += 1;
            }
            self.now += TICK;
        }
        ended
    }
}

fn short_of_cache(claims_out: usize) -> usize {
    10_000 - 16 * claims_out.min(256)
}

fn store_20_ms_away(claims_out: usize) -> usize {
    claims_out * 50
}

#[test]
fn a_worker_that_is_faster_with_few_claims_keeps_few_out_once_a_burst_has_had_its_time() {
    let mut worker = Overloaded::new();
    worker.run(2000, short_of_cache);
    assert_eq!(worker.fill_window(), 256);
    worker.run(4000, short_of_cache);
    assert_eq!(worker.fill_window(), 8);
}

#[test]
fn a_worker_that_gains_nothing_goes_back_to_the_most_claims() {
    let mut worker = Overloaded::new();
    worker.run(6500, |_| 8000);
    assert_eq!(worker.fill_window(), 256);
}

#[test]
fn trying_few_claims_costs_a_distant_store_little() {
    let ended = Overloaded::new().run(22_000, store_20_ms_away);
    let with_the_most = 22 * store_20_ms_away(256);
    assert!(ended * 100 >= with_the_most * 95, "{ended}");
}

#[test]
fn a_lead_carries_a_low_limit_over_a_hiccup() {
    let mut worker = Overloaded::with_few_claims_out();
    worker.run(200, store_20_ms_away);
    worker.run(200, short_of_cache);
    assert_eq!(worker.fill_window(), 8);
}

#[test]
fn a_store_that_turns_slow_gets_many_claims_until_it_recovers() {
    let mut worker = Overloaded::with_few_claims_out();
    worker.run(600, store_20_ms_away);
    assert!(worker.fill_window() >= 128);
    worker.run(4000, short_of_cache);
    assert_eq!(worker.fill_window(), 8);
}

#[test]
fn a_silent_shard_lifts_the_limit_for_as_long_as_claims_stick_there() {
    let mut worker = Overloaded::with_few_claims_out();
    for round in 0..100 {
        let _stuck = worker.claims_out.pop_front();
        worker.run(100, short_of_cache);
        assert!(round == 0 || worker.fill_window() > 250, "{round}");
    }
}

#[test]
fn claims_that_are_few_for_another_reason_get_no_lower_limit() {
    let mut worker = Overloaded::new();
    worker.expected_reply = 1 << 20;
    worker.run(2500, short_of_cache);
    assert_eq!(worker.fill_window(), 16);
}

#[test]
fn the_next_burst_starts_with_the_most_claims() {
    let mut worker = Overloaded::with_few_claims_out();
    worker.queue.leave(WAITING, 0);
    worker.queue.enter(WAITING, 0);
    assert_eq!(worker.fill_window(), 256);
}
