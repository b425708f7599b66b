//! Takes a request to the service, and brings back the response or the failure that is its fate.

use std::sync::Arc;

use idempotency_core::model::{
    ATTEMPT_HEADER, Callout, Headers, PROXY_ATTEMPTS_HEADER, PROXY_FLAGS_HEADER,
    PROXY_REDIRECTS_HEADER, RUN_HEADER, Reply, Response,
};
use idempotency_core::{CallTicket, SMALL_CHUNK};

use crate::dialect::DROPPED;
use crate::fate::Fate;
use crate::history::{Hop, News, Sent};
use crate::scenario::{CALM_FROM, FORWARD_TIMEOUT, MAX_RESPONSE, chance, pick};
use crate::streaming::Streamed;
use crate::world::{Step, World, trace};

/// The callout client adds it to every reply that it did not make itself.
pub const SERVICE_TIME: &str = "x-envoy-upstream-service-time";

const FENCED: Fate = Fate::Declares(409, "not-run");

/// A response on its way back.
pub struct Delivery {
    pub fate: Fate,
    pub response: Response,
    pub streamed: Streamed,
    /// `None` for an inline request.
    callout: Option<CallTicket>,
}

impl World {
    /// The operation counts as run at once, as soon as any byte could have reached the service.
    pub fn send_upstream(
        &mut self,
        request: usize,
        headers: &Headers,
        callout: Option<CallTicket>,
    ) {
        let (attempt, run) = (
            headers.number(ATTEMPT_HEADER).unwrap_or(1),
            headers.get(RUN_HEADER),
        );
        let was_fenced = run.is_some_and(|run| self.fenced.contains(run))
            && self.history.service_knows(&self.history.requests[request]);
        self.history.requests[request].was_fenced = was_fenced;
        let fate = match was_fenced {
            true => FENCED,
            false => self.draw_fate(request),
        };
        if let Some(run) = run {
            let earlier = self.runs.insert(run.into(), request);
            assert_eq!(earlier.unwrap_or(request), request, "two runs have one id");
        }
        trace!(
            self,
            "request {request} GOES UPSTREAM as attempt {attempt}: {fate:?}"
        );
        self.coverage.reach("upstream", fate.name());
        let (response, from_service) = match (fate, fate.local_reply()) {
            (_, Some((status, ..))) => (
                Response {
                    status,
                    ..Response::default()
                },
                false,
            ),
            (Fate::CalloutTimeout, _) => (
                Response {
                    status: 504,
                    ..Response::default()
                },
                false,
            ),
            (Fate::SecondEnvoy(reason), _) => (second_envoys_reply(reason), true),
            (Fate::RedirectedToNothing, _) => (self.service_response(request, 404), true),
            (Fate::Answers(status) | Fate::Declares(status, _), _) => {
                (self.service_response(request, status), true)
            }
            _ => (self.service_response(request, 201), true),
        };
        let is_failure = self.news(request, fate, 0).leaves_doubt();
        let kept = match from_service && !is_failure {
            true => response.clone(),
            false => self.service_response(request, 201),
        };
        let log = &mut self.history.requests[request];
        if !log.sent.is_empty() {
            self.coverage.reach("upstream", "resent by the filter");
        }
        (log.service_response, log.news) = (kept, None);
        log.sent.push(Sent {
            at: self.now,
            attempt,
            may_be_resent: fate == Fate::RefusedAndRetriable,
            after_writes: self.history.writes.len(),
        });
        log.ran |= fate.reaches_service();
        log.upstream_response = from_service.then(|| response.clone());
        self.streams[request].delivery = Some(Delivery {
            fate,
            response,
            streamed: Streamed::default(),
            callout,
        });

        let most = pick(&mut self.rng, &[5, 60, 300, FORWARD_TIMEOUT - 100]);
        let delay = match fate {
            Fate::NoCluster => return self.continue_response(request),
            Fate::RefusedAndRetriable => self.rng.u64(..most.min(60)),
            Fate::Timeout | Fate::CalloutTimeout => FORWARD_TIMEOUT,
            Fate::Overdue => FORWARD_TIMEOUT + self.rng.u64(..3 * Callout::GRACE),
            _ => self.rng.u64(..most),
        };
        self.plan_commit(request, fate, delay);
        self.after(delay, Step::Upstream(request));
    }

    /// Changes the answer of a run that can no longer commit, if it was to be a success.
    pub fn refuse_fenced(&mut self, request: usize) {
        let refusal = self.service_response(request, 409);
        let fate = self.streams[request]
            .delivery
            .as_ref()
            .map(|delivery| delivery.fate);
        if fate.is_some_and(|fate| !self.news(request, fate, 0).leaves_doubt())
            && let Some(delivery) = &mut self.streams[request].delivery
        {
            self.history.requests[request].upstream_response = Some(refusal.clone());
            (delivery.fate, delivery.response) = (FENCED, refusal);
        }
    }

    /// What its proxy learns. With a lookup, any 5xx counts as a 502.
    pub fn news(&self, request: usize, fate: Fate, size: usize) -> News {
        let asks = self.history.has_lookup(&self.history.requests[request]) && !self.scenario.grpc;
        match fate.news(size) {
            News::Answered {
                status: 500..600,
                size,
            } if asks => News::Answered { status: 502, size },
            news => news,
        }
    }

    /// No two runs give the same response.
    fn service_response(&mut self, request: usize, mut status: u16) -> Response {
        let log = &self.history.requests[request];
        let mut location = "/receipt".into();
        if self.history.operations[log.operation].hop == Hop::First && status <= 400 {
            let next = self.history.operations[log.operation + 1];
            (status, location) = (308, self.scenario.path(next, log.payload));
        }
        location += &format!("#{request}");
        let run = request.to_string();
        let mut body = format!("run of request {run} ").into_bytes();
        let oversized = pick(&mut self.rng, &[MAX_RESPONSE + 1, 2 * SMALL_CHUNK + 2]);
        let sizes = [30, 30, 30, 30, MAX_RESPONSE, oversized];
        body.resize(
            if status == 204 {
                0
            } else {
                pick(&mut self.rng, &sizes)
            },
            b'.',
        );
        let lines: [(&str, &[u8]); 7] = [
            ("location", location.as_bytes()),
            (DROPPED, b"1"),
            ("link", b"<a>, <\xE9>"),
            ("set-cookie", b"session=1"),
            ("x-run", run.as_bytes()),
            ("link", b"<b>"),
            (SERVICE_TIME, b"1"),
        ];
        let mut headers: Headers = lines.into_iter().collect();
        if self.rng.bool() {
            headers.push("content-length", body.len().to_string());
        }
        let mut response = Response {
            status,
            headers,
            body: Arc::new(body),
            ..Response::default()
        };
        self.scenario.translate(&mut response);
        response
    }

    pub fn continue_response(&mut self, request: usize) {
        if !self.streams[request].routed {
            self.end_callout(request);
        } else if self.history.requests[request].closed_at.is_none() {
            self.stream_response(request);
        }
    }

    fn end_callout(&mut self, request: usize) {
        let delivery = self.streams[request].delivery.take().unwrap();
        let (fate, mut response) = (delivery.fate, delivery.response);
        self.tell(request, fate, &response);
        let worker = self.history.requests[request].worker;
        let headers = &mut response.headers;
        fate.declare(headers);
        if let Some((_, flags, _, attempts)) = fate.local_reply() {
            headers.push(SERVICE_TIME, "1");
            if self.history.workers[worker].settings.origin_marks {
                headers.push(PROXY_FLAGS_HEADER, flags);
                headers.push(PROXY_ATTEMPTS_HEADER, attempts.to_string());
            }
        }
        if matches!(fate, Fate::RedirectedToNowhere | Fate::RedirectedToNothing) {
            headers.push(PROXY_REDIRECTS_HEADER, "1");
        }
        let reply = match fate {
            Fate::NoCluster => Reply::NotSent("no cluster"),
            Fate::ResetMidResponse => Reply::Broken,
            _ => Reply::Answered(response),
        };
        let ticket = delivery.callout.unwrap();
        self.drive(worker, |filter, now| filter.on_reply(now, ticket, reply));
    }

    /// The origin refuses the check, with its marks if it has them.
    pub fn check_origin(&mut self, worker: usize, ticket: CallTicket) {
        let is_lost = self.upstream_misbehaves() && chance(&mut self.rng, 20);
        let log = &mut self.history.workers[worker];
        let mut headers = Headers::from_iter([(SERVICE_TIME, "1")]);
        let result = match log.settings.origin_marks {
            _ if is_lost => "lost",
            true => "marked",
            false => "unmarked",
        };
        if log.settings.origin_marks {
            headers.push(PROXY_FLAGS_HEADER, "-");
        }
        log.origin_checks.push((self.now, result == "marked"));
        trace!(self, "proxy {worker} checks its origin: {result}");
        self.coverage.reach("origin check", result);
        if !is_lost {
            let response = Response {
                status: 403,
                headers,
                ..Response::default()
            };
            let delay = self.latency(false);
            self.reply_after(delay, worker, ticket, Reply::Answered(response));
        }
    }

    pub fn upstream_misbehaves(&mut self) -> bool {
        self.now < CALM_FROM && chance(&mut self.rng, self.scenario.upstream_fault_percent)
    }

    pub fn tell(&mut self, request: usize, fate: Fate, response: &Response) {
        let news = self.news(request, fate, response.body.len());
        trace!(self, "request {request} gets news of its run: {news:?}");
        self.history.requests[request].news = Some((self.now, news));
    }
}

fn second_envoys_reply(reason: &str) -> Response {
    let text = format!("upstream connect error or disconnect/reset before headers. {reason}");
    Response {
        status: 503,
        headers: Headers::from_iter([(SERVICE_TIME, "1")]),
        body: Arc::new(text.into()),
        ..Response::default()
    }
}
