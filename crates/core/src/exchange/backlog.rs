//! A record's *last write* ends its run or withdraws its claim. One that has failed, or that no
//! client waits for, is kept here and retried until the store takes it.

use std::collections::{BTreeMap, VecDeque};

use super::interface::{Counter, Tally};
use super::outputs::{Outputs, Warning};
use super::shared::Shared;
use crate::model::caller::CallerId;
use crate::model::{Millis, RecordId};
use crate::store::{self, Answer, StoreResult, Ticket};

/// No key is claimed while this many writes wait. So every claim that is out can still be
/// withdrawn or settled, and no write is ever dropped for want of room.
const FULL: usize = 65_536;
/// With the pause after a failure, this caps what a sick store is sent, however long the queue.
const MAX_IN_FLIGHT: usize = 64;
/// Envoy makes several copies of each write, outside `memory_budget`, on every attempt.
const MAX_BYTES_IN_FLIGHT: usize = 2 << 20;
const PAUSE_AFTER_FAILURE: Millis = 100;
/// A response counts as too large once the store has taken this many small writes in a row, and
/// failed the response after each.
const MAX_STRIKES: u8 = 4;

pub struct LastWrite {
    pub id: RecordId,
    pub command: store::Command,
    pub give_up_at: Millis,
    /// The request believes that it holds the key, so a refusal is reported as a lost lease.
    pub owned: bool,
    pub tally: Tally,
    /// The operation has run, or may have.
    pub keeps_key: bool,
    /// Counted when the store has taken the write.
    pub counter: Option<Counter>,
    pub caller: CallerId,
    /// What its response takes of `memory_budget`.
    pub size: usize,
    pub size_probe: Option<Box<SizeProbe>>,
}

/// Learns whether the store refuses a response for its size. Stores say so in many ways, often by
/// closing the connection. So each failure is followed by a small write to the same key: if that
/// works, the store is well.
pub struct SizeProbe {
    /// The small write, which renews the lease.
    renewal: store::Command,
    /// Written instead of a response that proves too large.
    not_kept: store::Command,
    renews_next: bool,
    strikes: u8,
}

impl SizeProbe {
    pub fn new(renewal: store::Command, not_kept: store::Command) -> Box<Self> {
        Box::new(Self {
            renewal,
            not_kept,
            renews_next: false,
            strikes: 0,
        })
    }
}

impl LastWrite {
    /// Reports the result. False if the write has to be tried again.
    pub fn is_ended_by(&self, result: Option<&StoreResult>, out: &mut Outputs) -> bool {
        match result {
            Some(Ok(Answer::Written)) => {
                if let Some(counter) = self.counter {
                    out.count(counter, self.tally);
                }
            }
            Some(Ok(Answer::Refused | Answer::Found { .. })) => {
                if self.owned {
                    out.report_lost_lease(&self.id, self.tally);
                }
            }
            _ => return false,
        }
        true
    }

    fn next_command(&self) -> &store::Command {
        match &self.size_probe {
            Some(probe) if probe.renews_next => &probe.renewal,
            _ => &self.command,
        }
    }

    /// Undoes what [`Backlog::push`] noted.
    fn leave_backlog(&self, shared: &mut Shared) {
        shared.budget.unpin(self.caller, self.size);
        if self.keeps_key {
            shared.note_key_in_use(self.id, false);
        }
    }
}

#[derive(Default)]
pub struct Backlog {
    queue: VecDeque<LastWrite>,
    /// By serial number, with their deadlines.
    in_flight: BTreeMap<u64, (LastWrite, Millis)>,
    paused_until: Millis,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.queue.len() + self.in_flight.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= FULL
    }

    pub fn push(&mut self, shared: &mut Shared, write: LastWrite) {
        shared.budget.pin(write.caller, write.size);
        if write.keeps_key {
            shared.note_key_in_use(write.id, true);
        }
        self.queue.push_back(write);
    }

    /// Call it after a failure. A pause is never extended, or steady failures would starve the queue.
    pub fn pause(&mut self, now: Millis) {
        if self.paused_until <= now {
            self.paused_until = now + PAUSE_AFTER_FAILURE;
        }
    }

    pub fn on_result(
        &mut self,
        now: Millis,
        shared: &mut Shared,
        ticket: Ticket,
        result: &StoreResult,
    ) {
        if let Some((write, _)) = self.in_flight.remove(&ticket.serial) {
            self.end_attempt(now, shared, write, Some(result));
        }
    }

    pub fn on_tick(&mut self, now: Millis, shared: &mut Shared) {
        let overdue = self.in_flight.extract_if(.., |_, (_, at)| *at <= now);
        for (_, (write, _)) in overdue.collect::<Vec<_>>() {
            self.end_attempt(now, shared, write, None);
        }
        // After an outage the empty queue can still have megabytes allocated.
        if self.len() == 0 {
            (self.queue, self.in_flight) = Default::default();
        }
    }

    pub fn can_send(&self, now: Millis) -> bool {
        let in_flight = self.in_flight.values();
        let writes = in_flight.filter_map(|(write, _)| write.next_command().write());
        !self.queue.is_empty()
            && now >= self.paused_until
            && self.in_flight.len() < MAX_IN_FLIGHT
            && writes.map(|write| write.value.len()).sum::<usize>() < MAX_BYTES_IN_FLIGHT
    }

    pub fn send(&mut self, now: Millis, shared: &mut Shared) {
        let deadline = now + shared.loop_monitor.store_timeout(now);
        while self.can_send(now)
            && let Some(write) = self.queue.pop_front()
        {
            let id = write.id;
            if write.give_up_at <= now {
                let line = format_args!("gave up writing record {id}; its key may read as unknown");
                shared.out.warn(now, Warning::Abandoned, line);
                write.leave_backlog(shared);
                continue;
            }
            let command = write.next_command().clone();
            let ticket = shared.out.submit(None, id, command, deadline);
            self.in_flight.insert(ticket.serial, (write, deadline));
        }
    }

    /// `None` is a timeout.
    fn end_attempt(
        &mut self,
        now: Millis,
        shared: &mut Shared,
        mut write: LastWrite,
        result: Option<&StoreResult>,
    ) {
        if let Some(probe) = write.size_probe.as_mut().filter(|probe| probe.renews_next) {
            if matches!(result, Some(Ok(Answer::Written | Answer::Refused))) {
                probe.renews_next = false;
                probe.strikes += 1;
            } else {
                // The small write goes again. If the response went instead, two large responses
                // could take turns at breaking the call that carries the other's small write.
                probe.strikes = 0;
                self.pause(now);
            }
            return self.queue.push_back(write);
        }
        if write.is_ended_by(result, &mut shared.out) {
            return write.leave_backlog(shared);
        }
        self.pause(now);
        if let Some(probe) = &mut write.size_probe {
            probe.renews_next = true;
        }
        let is_full = result == Some(&Ok(Answer::Full));
        let is_too_large = |probe: &mut Box<SizeProbe>| is_full || probe.strikes >= MAX_STRIKES;
        if let Some(probe) = write.size_probe.take_if(is_too_large) {
            let (id, size) = (write.id, std::mem::take(&mut write.size));
            let line = format_args!(
                "the store takes small writes but not the {size} bytes of record {id}, so its \
                 response is not kept; raise the store's limit, or lower max_response_size"
            );
            shared.out.warn(now, Warning::TooLargeToStore, line);
            shared.budget.unpin(write.caller, size);
            (write.command, write.counter) = (probe.not_kept, Some(Counter::MarkedNotKept));
        }
        self.queue.push_back(write);
    }
}
