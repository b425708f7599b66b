//! What a claim does about a record that is already there: replay it, refuse, wait, ask the service
//! about it, or try to replace it.

use super::Claim;
use super::lookup::{BY_LOOKUP, PastLookup, PendingLookup};
use super::write::Predecessor;
use crate::config::OnConcurrent;
use crate::exchange::interface::{Counter, Report};
use crate::exchange::operation::OpenedResult;
use crate::exchange::step::{Client, Step};
use crate::exchange::transition::Transition;
use crate::exchange::verdict::{StoredResponse, Verdict, judge, key_reused};
use crate::model::fingerprint::{self, SHA256, SHA256_OF_BLAKE3};
use crate::model::redirect::Redirected;
use crate::model::{
    Action, Code, Conclusion, Event, KeyScope, Millis, Problem, Record, Reply, Response, State,
    grpc,
};
use crate::store::{self, Prior};

impl Claim {
    /// A waiter takes any final answer from the leader's result. For anything more it waits until it
    /// leads, so that one request at a time tries for a free key.
    pub fn on_leaders_result(&mut self, step: &mut Step, result: &OpenedResult) -> Transition {
        match result {
            OpenedResult::Record(found, expires_in) => match self.judge(step, found, *expires_in) {
                Verdict::NeedsExpiry
                | Verdict::Free
                | Verdict::Follow(_)
                | Verdict::Ask(_)
                | Verdict::Rerun(_) => Transition::Stay,
                verdict => self.act(step, verdict, found),
            },
            OpenedResult::Written | OpenedResult::Absent => Transition::Stay,
            _ => {
                // The leader may be about to run without the store.
                self.contested = true;
                self.give_up(step, result)
            }
        }
    }

    pub fn on_leaders_lookup(&mut self, lookup: PastLookup) -> Transition {
        self.past_lookup = Some(lookup);
        Transition::Stay
    }

    /// The answer is applied by a swap, which fails if the record has changed or been renewed since.
    pub fn on_lookup_reply(&mut self, step: &mut Step, reply: Reply) -> Transition {
        let Some(lookup) = self.lookup.take() else {
            return Transition::Stay;
        };
        let (conclusion, question) = (lookup.conclude(step, reply), lookup.question);
        self.past_lookup = Some(PastLookup::of(&question, &conclusion));
        match conclusion {
            Conclusion::Completed(response) => {
                let prior = Prior::new(&question.record.stamp_bytes(), question.left);
                let (token, limit) = (step.shared.new_token(), step.policy().max_response_size);
                let note = Event::of_lookup(Action::Resolve, BY_LOOKUP, step.unix_time());
                let change = question.completed(token, response, limit).noted(note);
                let kept = change.record.response.as_ref().map_or(0, Response::size);
                if self.body.capacity() + 2 * kept > step.allowance {
                    step.count(Counter::LookupFailed);
                    let cause = "memory_budget has no room for the reply to a lookup";
                    return Transition::refuse(step.overloaded(cause));
                }
                let write = (step.shared).seal(&self.id, &change.record, change.expires_in);
                self.resolution = Some(change.record.into());
                self.submit(step, store::Command::Swap(write, Some(prior)))
            }
            Conclusion::NotRun => self.try_for_key(step, Predecessor::NotRun(&question)),
            // Its owner, or another proxy, may have settled it meanwhile.
            Conclusion::TooEarly(_) | Conclusion::Doubted(_) | Conclusion::None => {
                self.submit_if_allowed(step, store::Command::Read)
            }
        }
    }

    pub(super) fn judge(
        &mut self,
        step: &mut Step,
        found: &Record,
        expires_in: Option<Millis>,
    ) -> Verdict {
        self.contested = found.stamp.state != State::Released;
        let lapsed = found.stamp.state == State::Running
            && expires_in.is_some_and(|left| !found.lease_is_alive(left));
        if lapsed && step.shared.is_new_lapse(found.stamp.token) {
            let cause = "its owner stopped renewing the lease";
            step.log_unknown(&self.id, &found.details, cause);
            step.count(Counter::LeaseLapsed);
        }
        let may_ask = step.policy().lookup.is_some() && step.client() == Client::Held;
        let unsettled_run = self.past_lookup.and_then(|lookup| lookup.unsettled_run);
        let may_ask = may_ask && found.run() != unsettled_run;
        let (headers, policy) = (&step.request.headers, step.policy());
        let restated = self.restate_for(step, found);
        let ours = restated.as_ref().unwrap_or(&self.record);
        let verdict = judge(found, expires_in, ours, headers, policy, may_ask);
        match (verdict, self.past_lookup) {
            // A request makes only one lookup, and must not rerun what the service could settle. So
            // it is refused, and the next retry asks.
            (Verdict::Ask(_), Some(_)) => Verdict::Refuse(Problem::unknown_for_now(0)),
            (Verdict::Refuse(problem), Some(lookup)) if problem.code == Code::OutcomeUnknown => {
                Verdict::Refuse(Problem::unknown_for_now(lookup.wait))
            }
            (verdict, _) => verdict,
        }
    }

    /// This request's record with a fingerprint by SHA-256 alone, if its own has BLAKE3 inside and
    /// that of `found` does not.
    fn restate_for(&mut self, step: &Step, found: &Record) -> Option<Record> {
        let algorithms = [found, &self.record].map(|record| record.details.fingerprint_algorithm);
        if algorithms != [SHA256, SHA256_OF_BLAKE3] {
            return None;
        }
        let fingerprint = *self.plain_fingerprint.get_or_insert_with(|| {
            let (request, policy) = (&*step.request, step.policy());
            let (rule, ignored) = (policy.fingerprint, &policy.fingerprint_ignore);
            let digest = fingerprint::by_sha256(&request.headers, &self.body, rule, ignored);
            let digest = request.tag_fingerprint(digest);
            match policy.key_scope {
                KeyScope::Global => fingerprint::with_owner_of(digest, &self.record.fingerprint),
                _ => digest,
            }
        });
        Some(Record {
            fingerprint,
            ..self.record.clone()
        })
    }

    pub(super) fn act(&mut self, step: &mut Step, verdict: Verdict, found: &Record) -> Transition {
        match verdict {
            // An observed record has no body, so there is no gRPC message to check.
            Verdict::Replay(stored) if step.request.is_grpc_call() && !found.observed => {
                let summary = Some(stored.response.summary());
                let is_replayable = step.policy().is_native() && step.request.is_replayable();
                match is_replayable
                    .then(|| grpc::as_reply(stored.response))
                    .flatten()
                {
                    Some(response) => Transition::Replay(StoredResponse { response, ..stored }),
                    None => self.refuse(Problem::not_kept(summary)),
                }
            }
            Verdict::Replay(stored) => Transition::Replay(stored),
            Verdict::Follow(hop) => self.follow(step, found, hop),
            Verdict::Refuse(problem) => self.refuse(problem),
            Verdict::InProgress => {
                self.waits_for = Some(found.stamp.token);
                self.in_progress(step)
            }
            Verdict::NeedsExpiry => self.submit_if_allowed(step, store::Command::Read),
            Verdict::Free => self.try_for_key(step, Predecessor::Marker(found)),
            Verdict::Rerun(left) => self.try_for_key(step, Predecessor::Doubtful(found, left)),
            Verdict::Ask(mut question) => {
                let Some(lookup) = step.policy().lookup.clone() else {
                    return self.refuse(Code::OutcomeUnknown);
                };
                if found.details.restored {
                    question
                        .record
                        .details_mut()
                        .take_target_of(&self.record.details);
                }
                self.lookup = Some(PendingLookup::send(step, &self.id, *question, lookup).into());
                Transition::LookupSent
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
        (self.id, self.since, self.operations) = (next, step.shared.out.next_serial(), 0);
        if hop == Redirected::Here {
            let report = Report::Record(step.request.stream, next);
            step.shared.out.reports.push_back(report);
        }
        Transition::Wait
    }

    pub(super) fn in_progress(&mut self, step: &mut Step) -> Transition {
        if step.client() == Client::Watched && step.policy().on_concurrent == OnConcurrent::Wait {
            step.count(Counter::Waited);
            return Transition::Finish;
        }
        if !step.waits_for_key() || step.now >= self.wait_until {
            return self.refuse(Code::InProgress);
        }
        if !std::mem::replace(&mut self.waited, true) {
            step.count(Counter::Waited);
        }
        (self.contested, self.operations) = (true, 0);
        Transition::Wait
    }
}
