//! A request on its way to the service, and the lease that it holds meanwhile.

use super::resend::{Resend, Sent, forward};
use crate::exchange::ending::Ending;
use crate::exchange::interface::{Command, Counter, HeaderEdits, Tally};
use crate::exchange::outputs::Warning;
use crate::exchange::permit::Permit;
use crate::exchange::step::{Client, Path, Step};
use crate::exchange::transition::Transition;
use crate::model::grpc::{Messages, UNARY_PAUSE};
use crate::model::{
    ATTEMPT_HEADER, Cause, Code, ID_HEADERS, Millis, Problem, RECORD_HEADER, RUN_HEADER, RecordId,
    Reply, RunId, STRIPPED_REQUEST_HEADERS,
};
use crate::store::{Answer, StoreResult, Ticket};

pub struct Run {
    /// `None` for a request that runs unprotected.
    pub permit: Option<Box<Permit>>,
    /// Of its callout, if it has one. Every renewal's is higher.
    pub serial: u64,
    /// Envoy keeps a detached request's body until the callout ends, and so does a resend.
    pub size: usize,
    resend: Option<Box<Resend>>,
    overdue_at: Option<Millis>,
    /// `None` unless the host guards it.
    pub guarded_until: Option<Millis>,
    /// When a guarded gRPC response that has had its message, and no end, counts as a stream.
    unary_until: Option<Millis>,
}

impl Run {
    pub fn keyed(
        step: &mut Step,
        body: Vec<u8>,
        ids: Option<(RecordId, RunId)>,
        permit: Option<Box<Permit>>,
    ) -> Self {
        let mut add = Vec::new();
        if let Some(permit) = permit.as_ref().filter(|it| it.record.attempt > 1) {
            add.push((ATTEMPT_HEADER, permit.record.attempt.to_string()));
        }
        // A callout's own router would take the header, so an origin has to add it.
        if step.policy().send_once && !matches!(step.party.path, Path::Detached(_)) {
            add.push(("x-envoy-max-retries", "0".into()));
        }
        if let Some((record, run)) = ids {
            add.extend([
                (RECORD_HEADER, record.to_string()),
                (RUN_HEADER, run.to_string()),
            ]);
        }
        Self::send(step, body, permit, &STRIPPED_REQUEST_HEADERS, add)
    }

    pub fn unkeyed(step: &mut Step, body: Vec<u8>) -> Self {
        Self::send(step, body, None, &["expect"], Vec::new())
    }

    fn send(
        step: &mut Step,
        body: Vec<u8>,
        permit: Option<Box<Permit>>,
        strip: &[&'static str],
        add: Vec<(&'static str, String)>,
    ) -> Self {
        let (stream, headers) = (step.party.stream, &step.party.headers);
        let is_present = |name: &&str| headers.get(name).is_some();
        let ids = ID_HEADERS.iter().filter(|_| step.shared.sends_ids);
        // The service would give up with its client, and the retry would find no result.
        let outlives_deadline = step.party.path == Path::Guarded && permit.is_some();
        let deadline = ["grpc-timeout"]
            .iter()
            .filter(|_| outlives_deadline && step.party.is_call());
        let edits = HeaderEdits {
            remove: strip
                .iter()
                .chain(ids)
                .chain(deadline)
                .copied()
                .filter(is_present)
                .collect(),
            add,
        };
        let serial = step.shared.out.next_serial();
        let mut run = Self {
            permit,
            serial,
            size: 0,
            resend: None,
            overdue_at: None,
            guarded_until: None,
            unary_until: None,
        };
        match step.party.path.clone() {
            _ if step.client() == Client::Watched => {}
            Path::Inline | Path::Unrouted => step.command(Command::Resume(stream, edits)),
            Path::Guarded => {
                let until = step.now + step.policy().guard_timeout;
                run.guarded_until = run.permit.as_ref().map(|_| until);
                step.command(Command::Resume(stream, edits));
            }
            Path::Detached(to) => {
                run.size = body.capacity();
                let has_room = run.size + body.len() <= step.room;
                let copy = has_room.then(|| body.clone());
                run.note_sent(forward(step, &to, &edits, body));
                if let Some(copy) = copy {
                    run.size += copy.len();
                    run.resend = Some(Resend::new(step, to, edits, copy).into());
                }
            }
        }
        run
    }

    /// An unprotected inline request needs nothing more from the filter.
    pub fn on_start(&self) -> Transition {
        match self.permit.is_none() && self.overdue_at.is_none() {
            true => Transition::Finish,
            false => Transition::Stay,
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        let renewal = self.permit.as_ref().and_then(|it| it.next_renewal);
        [
            renewal,
            self.overdue_at,
            self.guarded_until,
            self.unary_until,
            self.resend.as_ref().and_then(|resend| resend.due),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn on_reply(&mut self, step: &mut Step, reply: Reply) -> Transition {
        if let (Reply::NotSent(cause), Path::Detached(to)) = (&reply, step.party.path.clone()) {
            let line = format_args!("cannot forward to cluster {:?}: {cause}", to.cluster);
            step.warn(Warning::CannotForward, line);
        }
        let ending = Ending::of_callout(reply);
        let is_wanted = ending.wants_resend && step.client() == Client::Held;
        if is_wanted && (self.resend.as_mut()).is_some_and(|resend| resend.schedule(step)) {
            // No reply is awaited until it has been sent again.
            (self.serial, self.overdue_at) = (step.shared.out.next_serial(), None);
            return self.on_clock(step);
        }
        Transition::Ended(ending)
    }

    fn note_sent(&mut self, sent: Sent) {
        (self.serial, self.overdue_at) = (sent.serial, Some(sent.overdue_at));
    }

    /// A stream may never end, so its client is not left waiting behind the guard.
    pub fn on_messages(&mut self, step: &mut Step, messages: Messages) -> Transition {
        let is_held = self.guarded_until.is_some() && step.client() == Client::Held;
        self.unary_until = (messages == Messages::One && is_held)
            .then(|| self.unary_until.unwrap_or(step.now + UNARY_PAUSE));
        let is_late = self.unary_until.is_some_and(|at| at <= step.now);
        if !is_held || !(is_late || messages == Messages::Several) {
            return Transition::Stay;
        }
        let cause = "The service answered with a stream, which was cut off.";
        let error = step.render(&Problem::because(Code::CallNotUnary, cause));
        step.conclude(Counter::Refused(Code::CallNotUnary));
        step.command(Command::Abort(step.party.stream, error));
        step.party.client = Client::Gone;
        Transition::Ended(Ending::unanswered(Cause::Reset))
    }

    pub fn on_clock(&mut self, step: &mut Step) -> Transition {
        if self.overdue_at.is_some_and(|at| at <= step.now) {
            return Transition::Ended(Ending::unanswered(Cause::Timeout));
        }
        if let Some(resend) = &mut self.resend
            && resend.due.is_some_and(|at| at <= step.now)
        {
            match resend.send(step) {
                Some(sent) => self.note_sent(sent),
                None => return Transition::Ended(Ending::unsent()),
            }
        }
        if self.guarded_until.take_if(|at| *at <= step.now).is_some() {
            step.command(Command::ResumeResponse(step.party.stream));
        }
        if let Some(permit) = &mut self.permit
            && permit.next_renewal.is_some_and(|at| at <= step.now)
        {
            permit.renew(step);
        }
        Transition::Stay
    }

    pub fn on_renewed(
        &mut self,
        step: &mut Step,
        ticket: Ticket,
        result: &StoreResult,
    ) -> Transition {
        if ticket.serial > self.serial
            && *result == Ok(Answer::Refused)
            && let Some(permit) = &mut self.permit
            && permit.next_renewal.take().is_some()
        {
            step.shared
                .out
                .report_lost_lease(&permit.id, Tally::of(&step.party.policy));
        }
        Transition::Stay
    }
}
