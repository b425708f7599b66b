//! The request holds its record, and must hold its random key's reservation too before it runs.
//!
//! | The reservation | The request |
//! |---|---|
//! | Is absent, or its own record's | Writes it |
//! | Is that of a caller who is known to be another | Writes one for both |
//! | Is another record's, whose key is free | Leaves a marker in that record, then takes it over |
//! | Is any other | Gives its record back, and gets `caller-mismatch` |
//!
//! Each write is a swap on what was read, so of two requests that race, one finds the other's.

use crate::exchange::interface::Counter;
use crate::exchange::operation::{AwaitedOperation, OpenedResult};
use crate::exchange::permit::{Permit, marker_life};
use crate::exchange::reservation::{PairedWrite, Reservation};
use crate::exchange::step::{Client, Step};
use crate::exchange::transition::Transition;
use crate::model::{Code, Holder, Millis, Problem, Record, RecordId, STAMP_LEN, Stamp, State};
use crate::store::{self, NEVER, Prior, StoreResult, Ticket, Write};

/// A reservation that changes under this many operations in a row counts as in progress.
const MAX_OPERATIONS: u8 = 8;

pub struct Reserving {
    pub body: Vec<u8>,
    pub permit: Box<Permit>,
    pub reservation: Reservation,
    awaited: Option<(AwaitedOperation, Goal)>,
    operations: u8,
    /// Later than this, the run would start with too little of its lease.
    usable_until: Millis,
    /// Another record has been seen to hold the key, so `fail_open` does not apply.
    contested: bool,
}

/// What the operation that is out is for.
enum Goal {
    /// Writes the reservation. A result that comes at `trusted_until` or later means writing it
    /// again.
    Reserve {
        write: Write,
        trusted_until: Millis,
    },
    ReadRival(Rival),
    MarkRival(Rival),
}

/// Another record that the key is reserved for.
#[derive(Clone, Copy)]
struct Rival {
    record: RecordId,
    /// The stamp of its reservation.
    reservation: [u8; STAMP_LEN],
}

impl Reserving {
    pub fn new(step: &Step, body: Vec<u8>, permit: Box<Permit>, reservation: Reservation) -> Self {
        Self {
            body,
            permit,
            reservation,
            awaited: None,
            operations: 0,
            usable_until: step.now + step.longest_claim(),
            contested: false,
        }
    }

    pub fn on_start(&mut self, step: &mut Step) -> Transition {
        let Some(paired) = self.reservation.paired.take() else {
            return self.write(step, self.reservation.holder, None);
        };
        let PairedWrite {
            awaited,
            write,
            result,
            trusted_until,
        } = paired;
        let goal = Goal::Reserve {
            write,
            trusted_until,
        };
        match result {
            Some((came_at, result)) => {
                let result = awaited.open(step.shared, came_at, Some(result));
                self.advance(step, awaited.record, goal, result)
            }
            None => {
                self.awaited = Some((awaited, goal));
                Transition::Stay
            }
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.awaited.as_ref().map(|(awaited, _)| awaited.deadline)
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        matches!(&self.awaited, Some((awaited, _)) if awaited.ticket == ticket)
    }

    pub fn on_postponed(&mut self, ticket: Ticket, deadline: Millis) -> Transition {
        if let Some((awaited, _)) = &mut self.awaited {
            awaited.postpone(ticket, deadline);
        }
        Transition::Stay
    }

    /// `None` is a timeout.
    pub fn on_result(&mut self, step: &mut Step, result: Option<&StoreResult>) -> Transition {
        let Some((awaited, goal)) = self.awaited.take() else {
            return Transition::Stay;
        };
        let result = awaited.open(step.shared, step.now, result.cloned());
        self.advance(step, awaited.record, goal, result)
    }

    /// Takes the result of an operation on the record `id`.
    fn advance(
        &mut self,
        step: &mut Step,
        id: RecordId,
        goal: Goal,
        result: OpenedResult,
    ) -> Transition {
        use Goal::*;
        use OpenedResult::{Absent, Record, Written};
        let result = match (result, &goal) {
            // The store got the same write twice.
            (Record(found, _), Reserve { write, .. })
                if Stamp::of(&write.value) == Some(found.stamp) =>
            {
                Written
            }
            (result, _) => result,
        };
        match (goal, result) {
            (
                Reserve {
                    write,
                    trusted_until,
                },
                Written,
            ) => match step.now < trusted_until {
                true => self.hold(step, write),
                false => self.write(step, self.reservation.holder, Some(&write.value)),
            },
            (Reserve { .. }, Record(found, _)) => self.contest(step, &found),

            (ReadRival(rival), Absent) => self.leave_marker(step, rival, None),
            (ReadRival(rival), Record(found, left)) if is_free(&found) => {
                self.leave_marker(step, rival, Some((found, left.unwrap_or(0))))
            }
            (MarkRival(rival), Written) => {
                self.write(step, self.reservation.holder, Some(&rival.reservation))
            }
            (MarkRival(rival), Record(found, _)) if is_free(&found) => {
                self.submit(step, store::Command::Read, ReadRival(rival))
            }
            (ReadRival(_) | MarkRival(_), Record(..)) => mismatch(),

            (_, failure) => self.give_up(step, id, &failure),
        }
    }

    /// Decides what to do about a reservation that is already there.
    fn contest(&mut self, step: &mut Step, found: &Record) -> Transition {
        let (stamp, ours) = (found.stamp_bytes(), self.reservation.holder);
        let theirs = match found.details.holder {
            Some(theirs) if !self.reservation.is_own(&theirs) => theirs,
            // One that an operator has released has no holder.
            _ => return self.write(step, ours, Some(&stamp)),
        };
        if let Some(both) = theirs.shared_with(&ours) {
            return self.write(step, both, Some(&stamp));
        }
        self.contested = true;
        let rival = |record| Rival {
            record,
            reservation: stamp,
        };
        match theirs.record.map(rival) {
            Some(rival) => self.submit(step, store::Command::Read, Goal::ReadRival(rival)),
            None => mismatch(),
        }
    }

    /// The rival's claim may still be on its way. If it landed, the rival would run on the strength
    /// of the reservation that it wrote before. A marker fails that claim, so the rival must
    /// reserve anew.
    fn leave_marker(
        &mut self,
        step: &mut Step,
        rival: Rival,
        found: Option<(Record, Millis)>,
    ) -> Transition {
        let ttl = self.permit.record.ttl;
        let command = match found {
            Some((marker, left)) => {
                let prior = Prior::new(&marker.stamp_bytes(), NEVER);
                let life = left.max(marker_life(ttl));
                store::Command::Swap(step.shared.seal(&rival.record, &marker, life), Some(prior))
            }
            None => {
                let marker = Record::blank(State::Released, step.shared.new_token(), ttl);
                store::Command::Create(step.shared.seal(&rival.record, &marker, marker_life(ttl)))
            }
        };
        self.submit(step, command, Goal::MarkRival(rival))
    }

    /// `prior` starts with the stamp of the reservation that this one replaces.
    fn write(&mut self, step: &mut Step, holder: Holder, prior: Option<&[u8]>) -> Transition {
        let write = self.reservation.seal(step, holder, &self.permit);
        let command = match prior {
            Some(prior) => store::Command::Swap(write.clone(), Some(Prior::new(prior, NEVER))),
            None => store::Command::Create(write.clone()),
        };
        let goal = Goal::Reserve {
            write,
            trusted_until: Millis::MAX,
        };
        self.submit(step, command, goal)
    }

    fn hold(&mut self, step: &mut Step, write: Write) -> Transition {
        if step.now > self.usable_until {
            return busy();
        }
        self.permit.reservation = Some((self.reservation.id, write));
        self.go_on(step)
    }

    /// Refuses a dated request that has expired meanwhile: a rival that ran may now have no record.
    fn go_on(&self, step: &Step) -> Transition {
        match (self.reservation.expires_at).is_some_and(|at| at <= step.unix_time()) {
            true => Transition::GiveBack(Box::new(Code::RequestExpired.into())),
            false => Transition::Reserved,
        }
    }

    fn submit(&mut self, step: &mut Step, command: store::Command, goal: Goal) -> Transition {
        if self.operations == MAX_OPERATIONS || step.client() == Client::Gone {
            return busy();
        }
        self.operations += 1;
        let id = match &goal {
            Goal::Reserve { .. } => self.reservation.id,
            Goal::ReadRival(rival) | Goal::MarkRival(rival) => rival.record,
        };
        self.awaited = Some((step.submit_for_claim(id, command), goal));
        Transition::Stay
    }

    /// The store is failing, so the client does not wait for the record to be given back.
    fn give_up(&mut self, step: &mut Step, id: RecordId, failure: &OpenedResult) -> Transition {
        if matches!(failure, OpenedResult::Failed(_)) && step.policy().fail_open && !self.contested
        {
            let next = self.go_on(step);
            if matches!(next, Transition::Reserved) {
                step.count(Counter::FailedOpen);
            }
            return next;
        }
        self.permit.withdraw(step, None);
        Transition::refuse(step.store_problem(&id, failure))
    }
}

fn is_free(record: &Record) -> bool {
    record.stamp.state == State::Released
}

/// It names no record, because the id of another caller's record is a hash of that caller's
/// credentials.
fn mismatch() -> Transition {
    Transition::GiveBack(Box::new(Problem::from(Code::CallerMismatch)))
}

fn busy() -> Transition {
    Transition::GiveBack(Box::new(Problem::from(Code::InProgress)))
}
