//! The right to run an operation, and the writes that keep it or give it up.
//!
//! A key is never freed by deleting its record. A released record, the *marker*, stays for a while,
//! so that a delayed copy of the claim cannot take the key again.

use std::sync::Arc;

use super::backlog::LastWrite;
use super::interface::Tally;
use super::step::Step;
use crate::model::{Cause, Event, Happened, Millis, Record, RecordId, Response, State};
use crate::store::{self, NEVER, Prior, Write};

/// A claim that is delayed for longer than this is applied, and leaves its key unknown.
const MARKER_LIFE: Millis = 60_000;

pub fn marker_life(ttl: Millis) -> Millis {
    ttl.min(MARKER_LIFE)
}

pub struct Permit {
    pub id: RecordId,
    pub record: Record,
    /// The sealed running record. Writing it again renews the lease.
    pub running: Write,
    /// A random key's reservation, which is renewed with the lease so that it lasts as long.
    pub reservation: Option<(RecordId, Write)>,
    /// What a release must put back.
    displaced: Option<Box<Displaced>>,
    /// `None` once the lease is lost.
    pub next_renewal: Option<Millis>,
}

/// The record that a rerun replaced. If the service said that its run never happened, it is a marker.
pub struct Displaced {
    pub record: Record,
    pub expires_at: Millis,
    /// How long its outcome had been unknown when it was read.
    pub unknown_for: Millis,
}

impl Permit {
    pub fn new(
        step: &mut Step,
        id: RecordId,
        record: Record,
        displaced: Option<Box<Displaced>>,
    ) -> Self {
        let life = step.policy().lease + record.ttl;
        let mut permit = Self {
            running: step.shared.seal(&id, &record, life),
            next_renewal: None,
            reservation: None,
            id,
            record,
            displaced,
        };
        permit.schedule_renewal(step);
        permit
    }

    pub fn schedule_renewal(&mut self, step: &Step) {
        self.next_renewal = Some(step.now + step.policy().lease.div_ceil(3));
    }

    pub fn renewal(&self) -> store::Command {
        store::Command::Swap(self.running.clone(), None)
    }

    /// Nothing waits for these writes: if they fail, the next come well within the lease.
    pub fn renew(&mut self, step: &mut Step) {
        step.submit(self.id, self.renewal());
        if let Some((id, write)) = &self.reservation {
            let prior = Prior::new(&write.value, NEVER);
            step.submit(*id, store::Command::Swap(write.clone(), Some(prior)));
        }
        self.schedule_renewal(step);
    }

    /// Undoes a claim whose write failed, and which may have landed or may land yet.
    pub fn withdraw(&self, step: &mut Step, prior: Option<Prior>) {
        let mut write = self.release(step, prior, None);
        write.owned = false;
        step.backlog.push(step.shared, write);
    }

    /// Frees the key or, after a rerun, puts back what was there. Either way under our own token,
    /// so that no earlier write of ours can apply afterwards.
    pub fn release(&self, step: &mut Step, prior: Option<Prior>, status: Option<u16>) -> LastWrite {
        let marker = self.ended(step, State::Released, status, None);
        let displaced = self.displaced.as_ref();
        let (record, life) = match displaced.filter(|displaced| displaced.expires_at > step.now) {
            Some(displaced) => {
                let mut record = displaced.record.clone();
                record.stamp.token = self.record.stamp.token;
                if record.stamp.state == State::Running {
                    record.stamp.state = State::Unknown;
                }
                let life = displaced.expires_at - step.now;
                let details = record.details_mut();
                details.unknown_with_left = life + displaced.unknown_for;
                details.history.clone_from(&marker.details.history);
                (record, life)
            }
            None => (marker, marker_life(self.record.ttl)),
        };
        self.last_write(step, &record, life, prior)
    }

    /// Ends the run as completed, not kept or unknown. `cause` matters only to the last.
    pub fn end(
        &self,
        step: &mut Step,
        state: State,
        response: Option<Response>,
        cause: Cause,
    ) -> LastWrite {
        let status = response.as_ref().map(|response| response.status);
        let cause = (state == State::Unknown).then_some(cause);
        let mut record = self.ended(step, state, status, cause);
        record.response = response;
        let mut life = record.ttl;
        if state == State::Unknown {
            // It is kept as long as the running record would have been.
            life = self.running.expires_in;
            record.details_mut().unknown_with_left = life;
        }
        self.last_write(step, &record, life, None)
    }

    fn last_write(
        &self,
        step: &mut Step,
        record: &Record,
        life: Millis,
        prior: Option<Prior>,
    ) -> LastWrite {
        let write = Write {
            likely_replaces: Some(Arc::clone(&self.running.value)),
            ..step.shared.seal(&self.id, record, life)
        };
        LastWrite {
            id: self.id,
            command: store::Command::Swap(write, prior),
            // By then the running record has expired.
            give_up_at: step.now + self.running.expires_in,
            owned: self.next_renewal.is_some(),
            tally: Tally::of(step.policy()),
            keeps_key: record.stamp.state != State::Released,
            counter: None,
            caller: step.request.caller,
            size: 0,
            size_probe: None,
        }
    }

    /// The record in its last state, with the attempt's end in its history.
    fn ended(
        &self,
        step: &Step,
        state: State,
        status: Option<u16>,
        cause: Option<Cause>,
    ) -> Record {
        let what = match state {
            State::Completed => Happened::Completed,
            State::NotKept => Happened::NotKept,
            State::Released => Happened::Freed,
            _ => Happened::Unknown,
        };
        let mut record = self.record.clone();
        record.stamp.state = state;
        let end = Event {
            status,
            cause,
            ..Event::new(what, step.unix_time(), record.run())
        };
        record.details_mut().history.end_attempt(end);
        record
    }
}
