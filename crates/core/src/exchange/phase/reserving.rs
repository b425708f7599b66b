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

use super::failure::refusal;
use crate::exchange::interface::Counter;
use crate::exchange::permit::{Permit, marker_life};
use crate::exchange::reservation::{Paired, Reservation, finding};
use crate::exchange::step::{Call, Client, Step};
use crate::exchange::transition::Transition;
use crate::exchange::verdict::Finding;
use crate::model::{Code, Holder, Millis, Problem, Record, RecordId, STAMP_LEN, Stamp, State};
use crate::store::{Command, NEVER, Prior, StoreResult, Ticket, Write};

/// A reservation that changes under this many calls in a row counts as in progress.
const MAX_CALLS: u8 = 8;

pub struct Reserving {
    pub body: Vec<u8>,
    pub permit: Box<Permit>,
    reservation: Reservation,
    awaited: Option<(Call, Awaited)>,
    calls: u8,
    /// Later than this, the run would start with too little of its lease.
    usable_until: Millis,
    /// Another record has been seen to hold the key, so `fail_open` does not apply.
    contested: bool,
}

enum Awaited {
    /// The write that went out with the claim.
    Paired {
        write: Write,
        trusted_until: Millis,
    },
    Write(Write),
    RivalRecord(Rival),
    Marker(Rival),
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
            calls: 0,
            usable_until: step.now + step.longest_claim(),
            contested: false,
        }
    }

    pub fn on_start(&mut self, step: &mut Step) -> Transition {
        let Some(paired) = self.reservation.paired.take() else {
            return self.write(step, self.reservation.holder, None);
        };
        let Paired {
            write,
            trusted_until,
            ..
        } = paired;
        let awaited = Awaited::Paired {
            write,
            trusted_until,
        };
        match paired.finding {
            Some(finding) => self.on_found(step, awaited, finding),
            None => {
                self.awaited = Some((paired.call, awaited));
                Transition::Stay
            }
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.awaited.as_ref().map(|(call, _)| call.deadline)
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        (self.awaited.as_ref()).is_some_and(|(call, _)| call.ticket == ticket)
    }

    /// `None` is a timeout.
    pub fn on_result(&mut self, step: &mut Step, result: Option<&StoreResult>) -> Transition {
        let Some((call, awaited)) = self.awaited.take() else {
            return Transition::Stay;
        };
        let finding = finding(step, call, &self.subject_of(&awaited), result);
        self.on_found(step, awaited, finding)
    }

    fn on_found(&mut self, step: &mut Step, awaited: Awaited, finding: Finding) -> Transition {
        use Awaited::*;
        let finding = match (finding, &awaited) {
            // The store got the same call twice.
            (Finding::Record(found, _), Paired { write, .. } | Write(write))
                if Stamp::of(&write.value) == Some(found.stamp) =>
            {
                Finding::Written
            }
            (finding, _) => finding,
        };
        match (awaited, finding) {
            (
                Paired {
                    write,
                    trusted_until,
                },
                Finding::Written,
            ) if step.now >= trusted_until => {
                self.write(step, self.reservation.holder, Some(&write.value))
            }
            (Paired { write, .. } | Write(write), Finding::Written) => self.hold(step, write),
            (Paired { .. } | Write(_), Finding::Record(found, _)) => self.contest(step, &found),

            (RivalRecord(rival), Finding::Absent) => self.leave_marker(step, rival, None),
            (RivalRecord(rival), Finding::Record(found, left)) if is_free(&found) => {
                self.leave_marker(step, rival, Some((found, left.unwrap_or(0))))
            }
            (Marker(rival), Finding::Written) => {
                self.write(step, self.reservation.holder, Some(&rival.reservation))
            }
            (Marker(rival), Finding::Record(found, _)) if is_free(&found) => {
                self.call(step, Command::Read, RivalRecord(rival))
            }
            (RivalRecord(_) | Marker(_), Finding::Record(..)) => mismatch(),

            (awaited, failure) => self.give_up(step, self.subject_of(&awaited), &failure),
        }
    }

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
            Some(rival) => self.call(step, Command::Read, Awaited::RivalRecord(rival)),
            None => mismatch(),
        }
    }

    /// The rival's claim may still be on its way, and it would count with the reservation that it has
    /// already written. A marker makes it fail, so that the rival has to come here too.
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
                Command::Swap(step.shared.seal(&rival.record, &marker, life), Some(prior))
            }
            None => {
                let marker = Record::blank(State::Released, step.shared.new_token(), ttl);
                Command::Create(step.shared.seal(&rival.record, &marker, marker_life(ttl)))
            }
        };
        self.call(step, command, Awaited::Marker(rival))
    }

    /// `prior` is how the reservation that it replaces starts.
    fn write(&mut self, step: &mut Step, holder: Holder, prior: Option<&[u8]>) -> Transition {
        let write = self.reservation.seal(step, holder, &self.permit);
        let command = match prior {
            Some(prior) => Command::Swap(write.clone(), Some(Prior::new(prior, NEVER))),
            None => Command::Create(write.clone()),
        };
        self.call(step, command, Awaited::Write(write))
    }

    fn hold(&mut self, step: &mut Step, write: Write) -> Transition {
        if step.now > self.usable_until {
            return busy();
        }
        self.permit.reservation = Some((self.reservation.id, write));
        self.go_on(step)
    }

    /// A rival that ran may have lost its record while this request was reserving.
    fn go_on(&self, step: &Step) -> Transition {
        match (self.reservation.expires_at).is_some_and(|at| at <= step.unix_time()) {
            true => Transition::Yield(Box::new(Code::RequestExpired.into())),
            false => Transition::Reserved,
        }
    }

    fn call(&mut self, step: &mut Step, command: Command, awaited: Awaited) -> Transition {
        if self.calls == MAX_CALLS || step.client() == Client::Gone {
            return busy();
        }
        self.calls += 1;
        let call = step.call_to_claim(self.subject_of(&awaited), command);
        self.awaited = Some((call, awaited));
        Transition::Stay
    }

    fn subject_of(&self, awaited: &Awaited) -> RecordId {
        match awaited {
            Awaited::Paired { .. } | Awaited::Write(_) => self.reservation.id,
            Awaited::RivalRecord(rival) | Awaited::Marker(rival) => rival.record,
        }
    }

    /// The store is failing, so the client does not wait for the record to be given back.
    fn give_up(&mut self, step: &mut Step, id: RecordId, failure: &Finding) -> Transition {
        if matches!(failure, Finding::Failed(_)) && step.policy().fail_open && !self.contested {
            let next = self.go_on(step);
            if matches!(next, Transition::Reserved) {
                step.count(Counter::FailedOpen);
            }
            return next;
        }
        self.permit.withdraw(step, None);
        Transition::refuse(refusal(step, &id, failure))
    }
}

fn is_free(record: &Record) -> bool {
    record.stamp.state == State::Released
}

/// It names no record: the id of another caller's is a hash of that caller's credentials.
fn mismatch() -> Transition {
    Transition::Yield(Box::new(Problem::from(Code::CallerMismatch)))
}

fn busy() -> Transition {
    Transition::Yield(Box::new(Problem::from(Code::InProgress)))
}
