//! Owns the exchanges, and takes each of the worker's inputs to those that it concerns.
//!
//! `new_request` starts an exchange, `memory` finds the bytes that an input will need, `waiters`
//! gives one result to all the requests that wait on the same record, and `relays` gives them a
//! stream that is still running.

mod memory;
mod new_request;
mod relays;
mod waiters;

use rustc_hash::FxHashMap;

use super::interface::{CallTicket, Load, Purpose, StreamEvent};
use super::outputs::{Outputs, Warning};
use super::protocol::{Input, Phase};
use super::scheduler::Scheduler;
use super::shared::Shared;
use super::state::Exchange;
use crate::model::{Millis, Reply, StreamId, Token};
use crate::store::{StoreResult, Ticket};

pub struct Engine {
    exchanges: FxHashMap<StreamId, Box<Exchange>>,
    scheduler: Scheduler,
    /// The runs whose streams retries may join.
    joinable: FxHashMap<Token, StreamId>,
}

impl Engine {
    pub fn new(shared: Shared) -> Self {
        Self {
            exchanges: FxHashMap::default(),
            scheduler: Scheduler::new(shared),
            joinable: FxHashMap::default(),
        }
    }

    pub fn outputs(&mut self) -> &mut Outputs {
        &mut self.scheduler.shared.out
    }

    /// Whether the stream has an exchange that passes the test.
    pub fn check(&self, stream: StreamId, test: fn(&Exchange) -> bool) -> bool {
        self.exchanges
            .get(&stream)
            .is_some_and(|exchange| test(exchange))
    }

    /// Returns whether the client has now been answered, or has left.
    pub fn on_stream(&mut self, now: Millis, stream: StreamId, event: StreamEvent) -> bool {
        let granted = self.memory_for_event(now, stream, &event);
        self.step_with(now, stream, Input::Stream(event), granted)
    }

    pub fn on_reply(&mut self, now: Millis, ticket: CallTicket, reply: Reply) {
        match ticket.purpose {
            Purpose::Forward(stream) => {
                let granted = self.memory_for_reply(now, stream, &reply);
                self.step_with(now, stream, Input::Reply(ticket.serial, reply), granted);
            }
            Purpose::Lookup(stream) => {
                if self.asker(ticket).is_some() {
                    self.on_lookup_reply(now, stream, reply);
                }
            }
            Purpose::OriginCheck => self.on_origin_check(now, ticket.serial, &reply),
        }
    }

    pub fn on_store(&mut self, now: Millis, ticket: Ticket, result: StoreResult) {
        let Some(stream) = ticket.stream else {
            let (backlog, shared) = (&mut self.scheduler.backlog, &mut self.scheduler.shared);
            return backlog.on_result(now, shared, ticket, &result);
        };
        match self.phase(stream) {
            Some(Phase::Claiming(claim)) if claim.awaits(ticket) => {
                self.on_claim_result(now, stream, Some(result))
            }
            _ => self.step_with_spare(now, stream, Input::Store(ticket, &result)),
        }
    }

    pub fn on_postponed(&mut self, now: Millis, ticket: Ticket, deadline: Millis) {
        if let Some(stream) = ticket.stream {
            self.step(now, stream, Input::Postponed(ticket, deadline));
        }
    }

    pub fn on_tick(&mut self, now: Millis, journal_size: usize) {
        let scheduler = &mut self.scheduler;
        scheduler.shared.budget.set_journal_size(journal_size);
        scheduler.shared.loop_monitor.on_tick(now);
        scheduler.backlog.on_tick(now, &mut scheduler.shared);
        scheduler.admission_queue.on_tick(now);
        scheduler.replay_queue.on_tick();
        while let Some(serial) = self.scheduler.origin_checks.overdue(now) {
            self.on_origin_check(now, serial, &Reply::Broken);
        }
        if self.scheduler.next_deadline.is_some_and(|at| at <= now) {
            let due = self.deadlines().filter(|(at, _)| *at <= now);
            for (_, stream) in due.collect::<Vec<_>>() {
                self.expire(now, stream);
            }
            self.scheduler.next_deadline = self.deadlines().map(|(at, _)| at).min();
        }
    }

    /// Gives a turn to one write or request that waits for it. Work that finishes comes before work
    /// that starts. False if nothing can go.
    pub fn advance(&mut self, now: Millis) -> bool {
        let scheduler = &mut self.scheduler;
        if scheduler.backlog.can_send(now) {
            scheduler.backlog.send(now, &mut scheduler.shared);
            return true;
        }
        let size_if_ready = |stream| {
            self.exchanges
                .get(&stream)?
                .size_if_ready(&scheduler.shared)
        };
        let next = (scheduler.replay_queue.next())
            .or_else(|| scheduler.key_queues.next_leader(now))
            .or_else(|| scheduler.admission_queue.next(size_if_ready));
        if let Some(stream) = next {
            self.step(now, stream, Input::Turn);
        }
        next.is_some()
    }

    /// No tick will come until the next request.
    pub fn on_idle(&mut self) {
        self.scheduler.shared.loop_monitor.on_idle();
    }

    /// Logs a failed store call. If the worker's own slowness may be the cause, it says that instead.
    pub fn report_store_failure(&mut self, now: Millis, line: &str) {
        let line = match self.scheduler.shared.loop_monitor.is_stalling(now) {
            true => "this worker is too busy to read the store's replies in time",
            false => line,
        };
        self.outputs().warn(now, Warning::StoreFailure, line);
    }

    pub fn load(&self) -> Load {
        Load {
            in_flight: self.exchanges.len(),
            bytes_held: self.scheduler.shared.budget.used(),
            pending_writes: self.scheduler.backlog.len(),
            queued: self.scheduler.admission_queue.len(),
        }
    }

    fn phase(&self, stream: StreamId) -> Option<&Phase> {
        Some(&self.exchanges.get(&stream)?.phase)
    }

    fn deadlines(&self) -> impl Iterator<Item = (Millis, StreamId)> {
        let exchanges = self.exchanges.iter();
        exchanges.filter_map(|(stream, exchange)| Some((exchange.phase.deadline()?, *stream)))
    }

    fn on_origin_check(&mut self, now: Millis, serial: u64, reply: &Reply) {
        let (result, waiting) = self.scheduler.origin_checks.on_reply(serial, reply);
        for stream in waiting {
            self.step(now, stream, Input::OriginChecked(result));
        }
    }

    fn expire(&mut self, now: Millis, stream: StreamId) {
        match self.phase(stream) {
            // An exchange that expired just before may have passed its result on to this one.
            Some(phase) if phase.deadline().is_none_or(|at| at > now) => {}
            Some(Phase::Asking(_)) => self.on_lookup_reply(now, stream, Reply::Broken),
            Some(Phase::Claiming(_)) => self.on_claim_result(now, stream, None),
            _ => self.step(now, stream, Input::Deadline),
        }
    }

    fn step(&mut self, now: Millis, stream: StreamId, input: Input) {
        self.step_with(now, stream, input, 0);
    }

    /// For an input that may start a run. Spare memory lets the run keep its body for a resend.
    fn step_with_spare(&mut self, now: Millis, stream: StreamId, input: Input) {
        self.step_with(now, stream, input, self.scheduler.shared.budget.spare());
    }

    /// The exchange may take `granted` more bytes. Returns whether its client is gone afterwards.
    fn step_with(&mut self, now: Millis, stream: StreamId, input: Input, granted: usize) -> bool {
        let Some(exchange) = self.exchanges.get_mut(&stream) else {
            return false;
        };
        self.scheduler.step(now, exchange, input, granted);
        let is_client_gone = exchange.is_client_gone();
        let is_done = matches!(exchange.phase, Phase::Done);
        if exchange.request.policy.is_native()
            && (exchange.audience.is_some() || exchange.joinable_run().is_some())
        {
            self.relay(now, stream);
        }
        if is_done {
            self.exchanges.remove(&stream);
        }
        is_client_gone
    }
}
