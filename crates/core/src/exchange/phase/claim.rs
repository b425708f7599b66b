//! Winning a key, or learning why not.

use std::sync::Arc;

use super::asking::{Asked, Asking, BY_LOOKUP};
use super::bid::{Bid, Predecessor};
use super::failure::refusal;
use super::redirects::Redirects;
use crate::config::OnConcurrent;
use crate::exchange::interface::{Counter, Report};
use crate::exchange::reservation::Reservation;
use crate::exchange::step::{Call, Client, Step};
use crate::exchange::transition::{Identity, Transition};
use crate::exchange::verdict::{Finding, Stored, Verdict, judge, key_reused};
use crate::model::redirect::Redirected;
use crate::model::{
    Action, Callout, Code, Conclusion, Event, Format, Headers, Millis, Problem, Record, RecordId,
    Reply, Response, RunId, Stamp, State, grpc,
};
use crate::store::{Command, Prior, StoreError};

/// A record that changes under this many calls in a row is busy enough to count as in progress.
const MAX_CALLS: u8 = 8;
/// How often a call is made again because the worker was too busy to hear its reply.
const MAX_REPEATS: u8 = 2;

pub struct Claim {
    pub id: RecordId,
    pub body: Vec<u8>,
    /// Its place among the requests for this record, as a serial number.
    pub since: u64,
    pub wait_until: Millis,
    /// The running record that this request would write.
    pub record: Record,
    /// The latest, once there has been one.
    pub call: Option<Call>,
    bid: Option<Bid>,
    pub reservation: Option<Reservation>,
    redirects: Redirects,
    /// The lookup that is out.
    pub asking: Option<Box<Asking>>,
    pub asked: Option<Asked>,
    /// The record that the service's answer makes, while it is being written.
    resolution: Option<Box<Record>>,
    /// The key may be in use, so `fail_open` does not apply.
    contested: bool,
    /// The Unix time from which an earlier attempt's record may be gone.
    expires_at: Option<Millis>,
    waited: bool,
    calls: u8,
    repeats: u8,
}

impl Claim {
    pub fn new(step: &mut Step, identity: Identity, body: Vec<u8>) -> Self {
        let Identity {
            id,
            fingerprint,
            first_sent,
            mut details,
            reservation,
        } = identity;
        let expires_at = first_sent.map(|date| date + step.policy().ttl);
        if step.policy().sends_ids() && step.client() != Client::Watched {
            details.run = Some(RunId(step.shared.new_token().0));
        }
        let lookup = step.policy().lookup.as_ref();
        let lookup = lookup.map_or(0, |it| it.timeout + Callout::GRACE + step.patience());
        let longest = match waits(step) {
            true => step.policy().max_wait,
            // Only for the calls of those ahead of it.
            false => 3 * step.patience() + lookup,
        };
        let (state, token) = (State::Running, step.shared.new_token());
        Self {
            id,
            body,
            since: step.shared.out.next_serial(),
            wait_until: step.now + longest,
            record: Record {
                format: Format::WRITTEN,
                stamp: Stamp { state, token },
                fingerprint,
                attempt: 1,
                started_at: step.unix_time(),
                ttl: step.policy().ttl
                    + first_sent.map_or(0, |it| it.saturating_sub(step.unix_time())),
                observed: step.client() == Client::Watched,
                response: None,
                details: Arc::new(details),
            },
            call: None,
            bid: None,
            reservation: reservation.map(|reservation| Reservation {
                expires_at,
                ..reservation
            }),
            redirects: Redirects::default(),
            asking: None,
            asked: None,
            resolution: None,
            contested: true,
            expires_at,
            waited: false,
            calls: 0,
            repeats: 0,
        }
    }

    /// No other request on this worker is asking about the record.
    pub fn on_alone(&mut self, step: &mut Step) -> Transition {
        self.contested = false;
        self.on_turn(step)
    }

    pub fn on_turn(&mut self, step: &mut Step) -> Transition {
        match self.waited || self.has_expired(step) || self.redirects.is_astray {
            true => self.call(step, Command::Read),
            false => self.bid(step, Predecessor::None),
        }
    }

    /// The result of its own call.
    pub fn on_found(&mut self, step: &mut Step, finding: &Finding) -> Transition {
        let is_ours = |found: &Record| found.stamp == self.record.stamp;
        if let (Some(record), Finding::Written) = (self.resolution.take(), finding) {
            step.count(Counter::LookupCompleted);
            let verdict = self.judge(step, &record, Some(record.ttl));
            return self.act(step, verdict, &record);
        }
        match (finding, self.bid.take()) {
            (Finding::Written, Some(bid)) => self.win(step, bid),
            // The store got the same call twice.
            (Finding::Record(found, _), Some(bid)) if is_ours(found) => self.win(step, bid),
            (Finding::Record(found, _), None) if is_ours(found) => {
                self.act(step, Verdict::Free, found)
            }
            (Finding::Record(found, expires_in), _) => {
                let verdict = self.judge(step, found, *expires_in);
                self.act(step, verdict, found)
            }
            (Finding::Absent, _) => {
                self.contested = false;
                self.bid(step, Predecessor::None)
            }
            (Finding::Starved, bid)
                if self.repeats < MAX_REPEATS && step.client() != Client::Gone =>
            {
                self.repeat(step, bid)
            }
            (_, bid) => {
                let is_unsure = matches!(
                    finding,
                    Finding::Starved | Finding::Failed(StoreError::MaybeApplied)
                );
                if let Some(bid) = bid.filter(|bid| is_unsure || bid.in_doubt) {
                    bid.permit.withdraw(step, bid.prior);
                }
                self.give_up(step, finding)
            }
        }
    }

    /// Takes any final answer from another request's call. Bids wait for this one's own turn, so
    /// that one waiter at a time tries for a free key.
    pub fn on_overheard(&mut self, step: &mut Step, finding: &Finding) -> Transition {
        match finding {
            Finding::Record(found, expires_in) => match self.judge(step, found, *expires_in) {
                Verdict::NeedsExpiry
                | Verdict::Free
                | Verdict::Follow(_)
                | Verdict::Ask(_)
                | Verdict::Rerun(_) => Transition::Stay,
                verdict => self.act(step, verdict, found),
            },
            Finding::Written | Finding::Absent => Transition::Stay,
            _ => {
                // The request that made the call may be about to run without the store.
                self.contested = true;
                self.give_up(step, finding)
            }
        }
    }

    /// The answer applies only by a swap on the record that was asked about, not renewed since.
    pub fn on_lookup(&mut self, step: &mut Step, reply: Reply) -> Transition {
        let Some(asking) = self.asking.take() else {
            return Transition::Stay;
        };
        let (conclusion, question) = (asking.conclude(step, reply), asking.question);
        self.asked = Some(Asked::of(&question, &conclusion));
        match conclusion {
            Conclusion::Completed(response) => {
                let prior = Prior::new(&question.record.stamp_bytes(), question.left);
                let (token, limit) = (step.shared.new_token(), step.policy().max_response_size);
                let note = Event::of_lookup(Action::Resolve, BY_LOOKUP, step.unix_time());
                let change = question.completed(token, response, limit).noted(note);
                let kept = change.record.response.as_ref().map_or(0, Response::size);
                if self.body.capacity() + 2 * kept > step.room {
                    step.count(Counter::LookupFailed);
                    let cause = "memory_budget has no room for the reply to a lookup";
                    return Transition::refuse(step.overloaded(cause));
                }
                let write = (step.shared).seal(&self.id, &change.record, change.expires_in);
                self.resolution = Some(change.record.into());
                self.send(step, Command::Swap(write, Some(prior)))
            }
            Conclusion::NotRun => self.bid(step, Predecessor::NotRun(&question)),
            // Its owner, or another proxy, may have settled it meanwhile.
            Conclusion::TooEarly(_) | Conclusion::NotItsRun | Conclusion::None => {
                self.call(step, Command::Read)
            }
        }
    }

    /// What the store holds if its call is answered with `Written`.
    pub fn written(&self) -> &Record {
        self.resolution.as_deref().unwrap_or(&self.record)
    }

    /// The memory that it holds. A resolution is held twice: to be replayed, and sealed.
    pub fn size(&self) -> usize {
        let response = self.resolution.as_ref().and_then(|it| it.response.as_ref());
        self.body.capacity() + 2 * response.map_or(0, Response::size)
    }

    pub fn refuse(&self, problem: impl Into<Problem>) -> Transition {
        let mut problem = problem.into();
        problem.record = Some(self.id);
        Transition::refuse(problem)
    }

    fn judge(&mut self, step: &mut Step, found: &Record, expires_in: Option<Millis>) -> Verdict {
        self.contested = found.stamp.state != State::Released;
        let lapsed = found.stamp.state == State::Running
            && expires_in.is_some_and(|left| !found.lease_is_alive(left));
        if lapsed && step.shared.is_new_lapse(found.stamp.token) {
            let cause = "its owner stopped renewing the lease";
            step.log_unknown(&self.id, &found.details, cause);
            step.count(Counter::LeaseLapsed);
        }
        let may_ask = step.policy().lookup.is_some() && step.client() == Client::Held;
        let may_ask = may_ask && found.run() != self.asked.and_then(|it| it.in_vain);
        let verdict = judge(
            found,
            expires_in,
            &self.record,
            &step.party.headers,
            step.policy(),
            may_ask,
        );
        match (verdict, self.asked) {
            // Nothing may run over an outcome that the service could settle. The next retry asks.
            (Verdict::Ask(_), Some(_)) => Verdict::Refuse(Problem::unknown_for_now(0)),
            (Verdict::Refuse(it), Some(asked)) if it.code == Code::OutcomeUnknown => {
                Verdict::Refuse(Problem::unknown_for_now(asked.wait))
            }
            (verdict, _) => verdict,
        }
    }

    fn act(&mut self, step: &mut Step, verdict: Verdict, found: &Record) -> Transition {
        match verdict {
            Verdict::Replay(stored) if step.party.is_call() && !found.observed => {
                let summary = Some(stored.response.summary());
                match grpc::as_reply(stored.response) {
                    Some(response) => Transition::Replay(Stored { response, ..stored }),
                    None => self.refuse(Problem::not_kept(summary)),
                }
            }
            Verdict::Replay(mut stored) => {
                stored.response.trailers = Headers::default();
                Transition::Replay(stored)
            }
            Verdict::Follow(hop) => self.follow(step, found, hop),
            Verdict::Refuse(problem) => self.refuse(problem),
            Verdict::InProgress => self.in_progress(step),
            Verdict::NeedsExpiry => self.call(step, Command::Read),
            Verdict::Free => self.bid(step, Predecessor::Marker(found)),
            Verdict::Rerun(left) => self.bid(step, Predecessor::Doubtful(found, left)),
            Verdict::Ask(question) => {
                let Some(lookup) = step.policy().lookup.clone() else {
                    return self.refuse(Code::OutcomeUnknown);
                };
                self.asking = Some(Asking::send(step, &self.id, *question, lookup).into());
                Transition::Asked
            }
        }
    }

    /// Goes on to the record of the request that follows a redirect.
    fn follow(&mut self, step: &mut Step, found: &Record, hop: Redirected) -> Transition {
        let reservation = self.reservation.as_mut();
        let next = (self.redirects).pass(step, (self.id, found), hop, &self.record, reservation);
        let Some(next) = next else {
            return self.refuse(key_reused(step.policy()));
        };
        (self.id, self.since, self.calls) = (next, step.shared.out.next_serial(), 0);
        if hop == Redirected::Here {
            let report = Report::Record(step.party.stream, next);
            step.shared.out.reports.push_back(report);
        }
        Transition::Wait
    }

    fn has_expired(&self, step: &Step) -> bool {
        self.expires_at.is_some_and(|at| at <= step.unix_time())
    }

    fn win(&self, step: &mut Step, bid: Bid) -> Transition {
        // The earlier record may have gone while this claim was on its way.
        if self.has_expired(step) {
            bid.permit.withdraw(step, bid.prior);
            return self.refuse(Code::RequestExpired);
        }
        bid.won(step)
    }

    fn bid(&mut self, step: &mut Step, predecessor: Predecessor) -> Transition {
        if self.redirects.is_astray {
            return self.refuse(key_reused(step.policy()));
        }
        if self.has_expired(step) {
            return self.refuse(Code::RequestExpired);
        }
        // There would be no room to withdraw it, and only a failing store fills the backlog.
        if step.shared.backlog.is_full() {
            return self.give_up(step, &Finding::Failed(StoreError::NotApplied));
        }
        let bid = Bid::new(step, self.id, self.record.clone(), &predecessor);
        if let Some(reservation) = &mut self.reservation {
            reservation.paired = None;
            if bid.prior.is_none() && step.client() != Client::Gone {
                reservation.send_with_claim(step, &bid.permit);
            }
        }
        let command = bid.command();
        self.bid = Some(bid);
        self.call(step, command)
    }

    fn repeat(&mut self, step: &mut Step, bid: Option<Bid>) -> Transition {
        self.repeats += 1;
        let Some(mut bid) = bid else {
            return self.send(step, Command::Read);
        };
        if let Some(reservation) = &mut self.reservation {
            reservation.paired = None;
        }
        let command = bid.repeat(step);
        self.bid = Some(bid);
        self.send(step, command)
    }

    fn call(&mut self, step: &mut Step, command: Command) -> Transition {
        if step.client() == Client::Gone {
            return Transition::Finish;
        }
        if self.calls >= MAX_CALLS {
            self.bid = None;
            return self.in_progress(step);
        }
        self.calls += 1;
        self.send(step, command)
    }

    fn send(&mut self, step: &mut Step, command: Command) -> Transition {
        self.call = Some(step.call_to_claim(self.id, command));
        Transition::Called
    }

    fn in_progress(&mut self, step: &mut Step) -> Transition {
        if step.client() == Client::Watched && step.policy().on_concurrent == OnConcurrent::Wait {
            step.count(Counter::Waited);
            return Transition::Finish;
        }
        if !waits(step) || step.now >= self.wait_until {
            return self.refuse(Code::InProgress);
        }
        if !std::mem::replace(&mut self.waited, true) {
            step.count(Counter::Waited);
        }
        (self.contested, self.calls) = (true, 0);
        Transition::Wait
    }

    /// The store could not say whether the request may run.
    fn give_up(&self, step: &mut Step, finding: &Finding) -> Transition {
        let may_run = matches!(finding, Finding::Failed(_))
            && step.policy().fail_open
            && !self.contested
            && !self.redirects.is_astray
            && !self.has_expired(step)
            && !step.shared.keys_in_use.contains_key(&self.id)
            && step.client() != Client::Gone;
        if may_run {
            return Transition::FailOpen;
        }
        match refusal(step, &self.id, finding) {
            problem if problem.code == Code::Overloaded => Transition::refuse(problem),
            problem => self.refuse(problem),
        }
    }
}

fn waits(step: &Step) -> bool {
    step.client() == Client::Held && step.policy().on_concurrent == OnConcurrent::Wait
}
