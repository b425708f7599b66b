//! The Waiting, Claiming and Asking phases: winning a key, or learning why not.
//!
//! This file makes the claim and deals with its failure. `found` acts on a record that is already
//! there. `write` builds the record that wins the key.

mod found;
mod lookup;
mod redirects;
mod write;

use std::sync::Arc;

pub use lookup::PastLookup;

use crate::exchange::interface::Counter;
use crate::exchange::operation::{AwaitedOperation, OpenedResult};
use crate::exchange::reservation::Reservation;
use crate::exchange::step::{Client, Step};
use crate::exchange::transition::{Identity, Transition};
use crate::exchange::verdict::{Verdict, key_reused};
use crate::model::fingerprint::Fingerprint;
use crate::model::{
    Callout, Code, Format, Millis, Problem, Record, RecordId, Response, RunId, Stamp, State, Token,
};
use crate::store::{self, StoreError, Ticket};
use lookup::PendingLookup;
use redirects::Redirects;
use write::{ClaimWrite, Predecessor};

/// A record that changes under this many operations in a row is busy enough to count as in progress.
const MAX_OPERATIONS: u8 = 8;
/// How often an operation is repeated because the worker was too busy to read its reply.
const MAX_REPEATS: u8 = 2;

pub struct Claim {
    pub id: RecordId,
    pub body: Vec<u8>,
    /// Its place among the requests for this record, as a serial number.
    pub since: u64,
    pub wait_until: Millis,
    /// The running record that this request would write.
    pub record: Record,
    /// Its fingerprint by SHA-256 alone, once a record has needed that.
    plain_fingerprint: Option<Fingerprint>,
    /// Its latest store operation.
    pub awaited: Option<AwaitedOperation>,
    /// Set while that operation is a try for the key.
    write: Option<ClaimWrite>,
    pub reservation: Option<Reservation>,
    redirects: Redirects,
    pub lookup: Option<Box<PendingLookup>>,
    pub past_lookup: Option<PastLookup>,
    /// The owner of the running record that it waits for, and whose response it may have.
    pub waits_for: Option<Token>,
    /// The record that the service's answer makes, while it is being written.
    resolution: Option<Box<Record>>,
    /// The key may be in use, so `fail_open` does not apply.
    contested: bool,
    /// The Unix time from which an earlier attempt's record may be gone.
    expires_at: Option<Millis>,
    waited: bool,
    operations: u8,
    repeats: u8,
}

impl Claim {
    pub fn new(step: &mut Step, identity: Identity, body: Vec<u8>) -> Self {
        let (first_sent, mut details) = (identity.first_sent, identity.details);
        let expires_at = first_sent.map(|date| date + step.policy().ttl);
        if step.policy().sends_ids() && step.client() != Client::Watched {
            details.run = Some(RunId(step.shared.new_token().0));
        }
        let lookup = step.policy().lookup.as_ref();
        let lookup = lookup.map_or(0, |lookup| {
            lookup.timeout + Callout::GRACE + step.store_timeout()
        });
        let longest = match step.waits_for_key() {
            true => step.policy().max_wait,
            // It waits only for the leader's operations and lookup.
            false => 3 * step.store_timeout() + lookup,
        };
        // If the client's clock is ahead, the record must last that much longer.
        let skew = first_sent.map_or(0, |date| date.saturating_sub(step.unix_time()));
        let (state, token) = (State::Running, step.shared.new_token());
        Self {
            id: identity.id,
            body,
            since: step.shared.out.next_serial(),
            wait_until: step.now + longest,
            record: Record {
                format: Format::WRITTEN,
                stamp: Stamp { state, token },
                fingerprint: identity.fingerprint,
                attempt: 1,
                started_at: step.unix_time(),
                ttl: step.policy().ttl + skew,
                observed: step.client() == Client::Watched,
                response: None,
                details: Arc::new(details),
            },
            plain_fingerprint: None,
            awaited: None,
            write: None,
            reservation: identity.reservation.map(|reservation| Reservation {
                expires_at,
                ..reservation
            }),
            redirects: Redirects::default(),
            lookup: None,
            past_lookup: None,
            waits_for: None,
            resolution: None,
            contested: true,
            expires_at,
            waited: false,
            operations: 0,
            repeats: 0,
        }
    }

    /// No other request on this worker is asking about the record.
    pub fn on_alone(&mut self, step: &mut Step) -> Transition {
        self.contested = false;
        self.on_turn(step)
    }

    /// A request that is unlikely to win the key, or may not, only reads it.
    pub fn on_turn(&mut self, step: &mut Step) -> Transition {
        match self.waited || self.has_expired(step) || self.redirects.led_elsewhere {
            true => self.submit_if_allowed(step, store::Command::Read),
            false => self.try_for_key(step, Predecessor::None),
        }
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        self.awaited.is_some_and(|awaited| awaited.ticket == ticket)
    }

    pub fn on_postponed(&mut self, ticket: Ticket, deadline: Millis) -> Transition {
        if let Some(awaited) = &mut self.awaited {
            awaited.postpone(ticket, deadline);
        }
        if let Some(reservation) = &mut self.reservation {
            reservation.on_postponed(ticket, deadline);
        }
        Transition::Stay
    }

    pub fn on_own_result(&mut self, step: &mut Step, result: &OpenedResult) -> Transition {
        let is_ours = |found: &Record| found.stamp == self.record.stamp;
        if let (Some(record), OpenedResult::Written) = (self.resolution.take(), result) {
            step.count(Counter::LookupCompleted);
            let verdict = self.judge(step, &record, Some(record.ttl));
            return self.act(step, verdict, &record);
        }
        match (result, self.write.take()) {
            (OpenedResult::Written, Some(write)) => self.win(step, write),
            // The store got the same write twice.
            (OpenedResult::Record(found, _), Some(write)) if is_ours(found) => {
                self.win(step, write)
            }
            // A write that this request abandoned has landed. Nothing ran, so it may be replaced.
            (OpenedResult::Record(found, _), None) if is_ours(found) => {
                self.act(step, Verdict::Free, found)
            }
            (OpenedResult::Record(found, expires_in), _) => {
                let verdict = self.judge(step, found, *expires_in);
                self.act(step, verdict, found)
            }
            (OpenedResult::Absent, _) => {
                self.contested = false;
                self.try_for_key(step, Predecessor::None)
            }
            (OpenedResult::WorkerTooBusy, write)
                if self.repeats < MAX_REPEATS && step.client() != Client::Gone =>
            {
                self.repeat(step, write)
            }
            (_, write) => {
                let is_unsure = matches!(
                    result,
                    OpenedResult::WorkerTooBusy
                        | OpenedResult::Failed(StoreError::MaybeApplied)
                        | OpenedResult::Evicting {
                            may_be_applied: true
                        }
                );
                if let Some(write) = write.filter(|write| is_unsure || write.in_doubt) {
                    write.permit.withdraw(step, write.prior);
                }
                self.give_up(step, result)
            }
        }
    }

    /// What the store holds if its operation is answered with `Written`.
    pub fn written(&self) -> &Record {
        self.resolution.as_deref().unwrap_or(&self.record)
    }

    /// The memory that it holds. A resolution is held twice: to be replayed, and sealed.
    pub fn size(&self) -> usize {
        let response = self.written().response.as_ref();
        let reserved = self.lookup.as_ref().map_or(0, |lookup| lookup.reserved);
        self.body.capacity() + 2 * response.map_or(0, Response::size) + reserved
    }

    pub fn refuse(&self, problem: impl Into<Problem>) -> Transition {
        let mut problem = problem.into();
        problem.record = Some(self.id);
        Transition::refuse(problem)
    }

    /// Whether the request is so old, by its own date, that an earlier record of it may have expired.
    fn has_expired(&self, step: &Step) -> bool {
        self.expires_at.is_some_and(|at| at <= step.unix_time())
    }

    fn win(&self, step: &mut Step, write: ClaimWrite) -> Transition {
        // The earlier record may have gone while this claim was on its way.
        if self.has_expired(step) {
            write.permit.withdraw(step, write.prior);
            return self.refuse(Code::RequestExpired);
        }
        write.won(step)
    }

    fn try_for_key(&mut self, step: &mut Step, predecessor: Predecessor) -> Transition {
        if self.redirects.led_elsewhere {
            return self.refuse(key_reused(step.policy()));
        }
        if self.has_expired(step) {
            return self.refuse(Code::RequestExpired);
        }
        // A full backlog could not take its withdrawal. It also means that the store is failing.
        if step.backlog.is_full() {
            return self.give_up(step, &OpenedResult::Failed(StoreError::NotApplied));
        }
        let write = ClaimWrite::new(step, self.id, self.record.clone(), &predecessor);
        if let Some(reservation) = &mut self.reservation {
            reservation.paired = None;
            if write.prior.is_none() && step.client() != Client::Gone {
                reservation.send_with_claim(step, &write.permit);
            }
        }
        let command = write.command();
        self.write = Some(write);
        self.submit_if_allowed(step, command)
    }

    fn repeat(&mut self, step: &mut Step, write: Option<ClaimWrite>) -> Transition {
        self.repeats += 1;
        let Some(mut write) = write else {
            return self.submit(step, store::Command::Read);
        };
        if let Some(reservation) = &mut self.reservation {
            reservation.paired = None;
        }
        let command = write.repeat(step);
        self.write = Some(write);
        self.submit(step, command)
    }

    /// Submits the next operation, unless the client has left or there have been too many.
    fn submit_if_allowed(&mut self, step: &mut Step, command: store::Command) -> Transition {
        if step.client() == Client::Gone {
            return Transition::Finish;
        }
        if self.operations >= MAX_OPERATIONS {
            self.write = None;
            return self.in_progress(step);
        }
        self.operations += 1;
        self.submit(step, command)
    }

    fn submit(&mut self, step: &mut Step, command: store::Command) -> Transition {
        self.awaited = Some(step.submit_for_claim(self.id, command));
        Transition::Submitted
    }

    /// The store could not say whether the request may run.
    fn give_up(&self, step: &mut Step, result: &OpenedResult) -> Transition {
        let may_run = matches!(result, OpenedResult::Failed(_))
            && step.policy().fail_open
            && !self.contested
            && !self.redirects.led_elsewhere
            && !self.has_expired(step)
            && !step.shared.keys_in_use.contains_key(&self.id)
            && step.client() != Client::Gone;
        if may_run {
            return Transition::FailOpen;
        }
        match step.store_problem(&self.id, result) {
            problem if problem.code == Code::Overloaded => Transition::refuse(problem),
            problem => self.refuse(problem),
        }
    }
}
