//! What the service commits, and what it says when it is asked about a run.

use idempotency_core::CallTicket;
use idempotency_core::model::{
    Callout, Millis, OUTCOME_HEADER, PROXY_FLAGS_HEADER, RECORD_HEADER, RUN_HEADER, Reply, Response,
};

use crate::fate::Fate;
use crate::history::{CallKind, CallLog, LookupLog};
use crate::scenario::{MAX_COMMIT_DELAY, MAX_DELAY, Service, chance, pick};
use crate::upstream::SERVICE_TIME;
use crate::world::{Step, World, trace};

/// On the response that a lookup gives, so that its replays can be told from the run's own.
pub const LOOKED_UP_HEADER: &str = "x-looked-up";

pub struct Lookup {
    /// The request that asks, and the place of this among its calls.
    request: usize,
    call: usize,
    ticket: CallTicket,
    run: Vec<u8>,
    fault: Option<&'static str>,
}

impl World {
    /// Decides when a run commits, if ever. Its answer, if it has one, comes after `delay`.
    pub fn plan_commit(&mut self, request: usize, fate: Fate, delay: Millis) {
        let latest = match self.scenario.service {
            Service::Fences => 3 * MAX_DELAY,
            _ => MAX_COMMIT_DELAY,
        };
        let after = match self.news(request, fate, 0) {
            news if news.frees_key() || !fate.reaches_service() => None,
            // Once it has answered 500, it is done with the run.
            news if news.leaves_doubt()
                && matches!(fate, Fate::Answers(500) | Fate::Declares(500, _)) =>
            {
                chance(&mut self.rng, 60).then(|| self.rng.u64(..=delay.min(latest)))
            }
            news if news.leaves_doubt() => {
                chance(&mut self.rng, 60).then(|| self.rng.u64(..=latest))
            }
            _ => Some(self.rng.u64(..=delay.min(latest))),
        };
        self.history.requests[request].commits_at = after.map(|after| self.now + after);
    }

    pub fn send_lookup(&mut self, request: usize, ticket: CallTicket, callout: Callout) {
        let headers = &callout.request.headers;
        let run = headers.get(RUN_HEADER).unwrap().to_vec();
        let id = self.last_asked_about[&request];
        let path = [b"/outcomes/", &run[..]].concat();
        let expected: [(&str, &[u8]); 5] = [
            (":method", b"GET"),
            (":authority", b"shop"),
            (":path", &path),
            (RECORD_HEADER, &id.hex()),
            (RUN_HEADER, &run),
        ];
        assert_eq!(*headers, expected.into_iter().collect());

        let faults = [
            "lost",
            "late call",
            "late reply",
            "plain 404",
            "Envoy's own",
        ];
        let fault =
            (self.upstream_misbehaves() && self.rng.bool()).then(|| pick(&mut self.rng, &faults));
        trace!(self, "request {request} asks the service: {fault:?}");
        self.coverage.reach("lookup", fault.unwrap_or("prompt"));
        let calls = &mut self.history.requests[request].calls;
        calls.push(CallLog::new(self.now, CallKind::Lookup));
        let lookup = Lookup {
            request,
            call: calls.len() - 1,
            ticket,
            run,
            fault,
        };
        let delay = self.latency(fault == Some("late call"));
        self.after(delay, Step::ReachService(Box::new(lookup)));
    }

    pub fn answer_lookup(&mut self, lookup: Lookup) {
        let source = self.runs.get(&lookup.run).copied();
        let log = source.map(|request| &self.history.requests[request]);
        if let Some(log) = log {
            let kind = match log
                .upstream_response
                .as_ref()
                .map(|response| response.status)
            {
                _ if !self.history.has_lookup(log) => "a run made with no lookup",
                _ if !self.history.service_knows(log) => "another service's run",
                Some(500) if log.commits_at.is_some() => "a 500 after a commit",
                Some(500) => "a 500 with no commit",
                _ => "any other run",
            };
            self.coverage.reach("lookup about", kind);
        }
        // Of any other run it says not-run, and can fence nothing.
        let source = source.filter(|_| log.is_some_and(|log| self.history.service_knows(log)));
        let log = source.and(log);
        let committed = log.filter(|log| log.commits_at.is_some_and(|at| at <= self.now));
        let (mut response, outcome) = match committed {
            Some(log) => (log.committed_response(), "completed"),
            None => (Response::not_found(), "not-run"),
        };
        trace!(self, "the service says of {source:?}: {outcome}");
        self.history.lookups.push(LookupLog {
            source,
            asker: lookup.request,
            faulted: lookup.fault.is_some(),
            at: self.now,
            completed: outcome == "completed",
        });
        if outcome == "not-run" && self.scenario.service == Service::Fences {
            self.fence(lookup.run, source);
        }
        if response.headers.get(SERVICE_TIME).is_none() {
            response.headers.push(SERVICE_TIME, "1");
        }
        match lookup.fault {
            Some("lost") => return,
            Some("plain 404") => response.status = 404,
            // A route can add any header to Envoy's own replies.
            Some("Envoy's own") => {
                response.headers.push(PROXY_FLAGS_HEADER, "UC");
                response.headers.push(OUTCOME_HEADER, "not-run");
            }
            _ => response.headers.push(OUTCOME_HEADER, outcome),
        }
        let delay = self.latency(lookup.fault == Some("late reply"));
        let asker = &mut self.history.requests[lookup.request];
        asker.calls[lookup.call].answered_at = Some(self.now + delay);
        let worker = asker.worker;
        self.reply_after(delay, worker, lookup.ticket, Reply::Answered(response));
    }

    /// From now on the run cannot commit, and says so if it was going to answer.
    fn fence(&mut self, run: Vec<u8>, source: Option<usize>) {
        self.fenced.insert(run);
        if let Some(request) = source
            && self.history.requests[request].commits_at.take().is_some()
        {
            self.coverage.reach("lookup", "fences a late commit");
            self.refuse_fenced(request);
        }
    }
}
