//! A *step* is the handling of one input by one exchange. [`Step`] is all that a phase can reach
//! meanwhile: its request, the store, its client and the log.

use std::fmt;
use std::sync::Arc;

use super::backlog::Backlog;
use super::interface::{Command, Counter, Report, Tally};
use super::operation::{AwaitedOperation, OpenedResult};
use super::outputs::Warning;
use super::shared::Shared;
use crate::config::{Forward, OnConcurrent, Policy};
use crate::model::caller::CallerId;
use crate::model::fingerprint::{self, Fingerprint};
use crate::model::{Code, Details, Headers, Millis, Problem, RecordId, Response, StreamId, grpc};
use crate::store;

/// Whether the client still needs an answer from the filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// It waits for the filter's answer.
    Held,
    /// In observe mode. Its request has gone on by itself, and the filter only keeps count.
    Watched,
    /// It has been answered, or has left.
    Gone,
}

/// What is known of a request in every phase.
pub struct RequestContext {
    pub stream: StreamId,
    pub client: Client,
    pub caller: CallerId,
    pub policy: Arc<Policy>,
    pub headers: Headers,
    pub delivery: Delivery,
    /// A gRPC call whose client sends a stream. Only its first message is read.
    pub is_streaming_call: bool,
    /// What the budget counts for the proxy's copy of its body.
    pub bytes_in_proxy: usize,
}

impl RequestContext {
    /// Whether it is a gRPC call that the policy protects.
    pub fn is_grpc_call(&self) -> bool {
        self.policy.grpc && self.headers.is_grpc()
    }

    /// Whether a response to it could be replayed, if its size and status allow.
    pub fn is_replayable(&self) -> bool {
        !self.is_grpc_call() || (self.policy.replays_calls() && !self.is_streaming_call)
    }

    /// Makes it differ from that of a request which must not share its response.
    pub fn tag_fingerprint(&self, mut digest: Fingerprint) -> Fingerprint {
        if self.delivery == Delivery::Unrouted {
            digest = fingerprint::without_route(&digest);
        }
        if self.is_grpc_call() {
            digest = fingerprint::of_grpc_call(&digest);
        }
        digest
    }

    /// How much of its body the proxy keeps too, to send it later.
    pub fn proxys_share(&self, bytes: usize) -> usize {
        match self.client == Client::Held && !self.is_detached() {
            true => bytes,
            false => 0,
        }
    }

    pub fn is_detached(&self) -> bool {
        matches!(self.delivery, Delivery::Detached(_))
    }
}

/// How a request reaches the service.
#[derive(Clone, PartialEq)]
pub enum Delivery {
    /// By a callout to an origin, which goes on if the client leaves.
    Detached(Arc<Forward>),
    /// On the client's own stream.
    Inline,
    /// Inline, while the host hides the client's leaving.
    Guarded,
    /// Inline, although the policy has an origin: the listener has no route for the request, and
    /// the origin must not find it one.
    Unrouted,
}

pub struct Step<'a> {
    pub now: Millis,
    pub request: &'a mut RequestContext,
    pub shared: &'a mut Shared,
    pub backlog: &'a mut Backlog,
    /// The most bytes of bodies that this exchange may hold after the step.
    pub allowance: usize,
}

impl Step<'_> {
    pub fn policy(&self) -> &Policy {
        &self.request.policy
    }

    pub fn client(&self) -> Client {
        self.request.client
    }

    /// Whether the request waits for a key that is in use, and is not refused at once.
    pub fn waits_for_key(&self) -> bool {
        self.client() == Client::Held && self.policy().on_concurrent == OnConcurrent::Wait
    }

    pub fn command(&mut self, command: Command) {
        self.shared.out.commands.push_back(command);
    }

    pub fn store_timeout(&self) -> Millis {
        self.shared.loop_monitor.store_timeout(self.now)
    }

    /// The longest wait for a claim's result that still leaves the run most of its lease.
    pub fn longest_claim(&self) -> Millis {
        (self.policy().lease / 3).max(self.shared.config.store_timeout)
    }

    pub fn submit(&mut self, record: RecordId, command: store::Command) -> AwaitedOperation {
        self.submit_within(self.store_timeout(), record, command)
    }

    /// For an operation that decides whether the request may run.
    pub fn submit_for_claim(
        &mut self,
        record: RecordId,
        command: store::Command,
    ) -> AwaitedOperation {
        let timeout = self.store_timeout().min(self.longest_claim());
        self.submit_within(timeout, record, command)
    }

    fn submit_within(
        &mut self,
        timeout: Millis,
        record: RecordId,
        command: store::Command,
    ) -> AwaitedOperation {
        let (stream, deadline) = (Some(self.request.stream), self.now + timeout);
        AwaitedOperation {
            ticket: self.shared.out.submit(stream, record, command, deadline),
            record,
            deadline,
            submitted: self.shared.loop_monitor.moment(self.now),
        }
    }

    pub fn count(&mut self, counter: Counter) {
        let tally = Tally::of(self.policy());
        self.shared.out.count(counter, tally);
    }

    /// Gives the outcome to the access log.
    pub fn note_outcome(&mut self, outcome: Counter) {
        let (stream, observed) = match self.client() {
            Client::Gone => return,
            client => (self.request.stream, client == Client::Watched),
        };
        let note = Report::Outcome {
            stream,
            outcome,
            observed,
        };
        self.shared.out.reports.push_back(note);
    }

    /// Counts the outcome, and gives it to the access log.
    pub fn conclude(&mut self, outcome: Counter) {
        self.count(outcome);
        self.note_outcome(outcome);
    }

    pub fn reply(&mut self, response: Response) {
        self.answer(Command::Reply(self.request.stream, response));
    }

    /// With the route's response headers.
    pub fn reply_locally(&mut self, response: Response) {
        self.answer(Command::LocalReply(self.request.stream, response));
    }

    fn answer(&mut self, command: Command) {
        if self.client() == Client::Held {
            self.command(command);
            self.request.client = Client::Gone;
        }
    }

    pub fn refuse(&mut self, problem: &Problem) {
        // The key was used on another listener. This one has no route for the request, so it answers
        // 404, as it would without the filter.
        if self.request.delivery == Delivery::Unrouted
            && matches!(problem.code, Code::KeyReused | Code::CallerMismatch)
        {
            self.note_outcome(Counter::Unrouted);
            return self.reply(Response::not_found());
        }
        if self.client() != Client::Gone {
            self.conclude(Counter::Refused(problem.code));
        }
        if self.client() == Client::Held {
            self.reply_locally(self.render(problem));
        }
    }

    pub fn render(&self, problem: &Problem) -> Response {
        let response = problem.to_response(self.shared.config.docs_url.as_deref());
        match self.request.headers.is_grpc() {
            true => grpc::refusal(problem, &response),
            false => response,
        }
    }

    /// Logs the cause, which the client is not told.
    pub fn overloaded(&mut self, cause: &str) -> Problem {
        let line = format_args!("refusing keyed requests as overloaded: {cause}");
        self.warn(Warning::Overloaded, line);
        Code::Overloaded.into()
    }

    /// The refusal for a request whose operation on `id` did not say whether it may run.
    pub fn store_problem(&mut self, id: &RecordId, failure: &OpenedResult) -> Problem {
        match failure {
            OpenedResult::Unreadable(cause) => {
                let line = format_args!("record {id} is unreadable: {}", cause.cause());
                self.warn(Warning::Unreadable, line);
                Code::RecordUnreadable.into()
            }
            OpenedResult::Full => self
                .overloaded("the memory store is full; raise store.memory.max_size or lower ttl"),
            OpenedResult::Evicting { .. } => {
                self.count(Counter::StoreEvicting);
                self.overloaded(
                    "Redis may evict and is past 90% of maxmemory, or has evicted keys in the last 10 minutes, \
                     and an evicted record would run again; raise maxmemory, and set maxmemory-policy \
                     noeviction. store.redis.accept_eviction takes the risk",
                )
            }
            OpenedResult::WorkerTooBusy => {
                self.overloaded("the worker is too busy to read the store's replies")
            }
            _ => Code::StoreUnavailable.into(),
        }
    }

    pub fn warn(&mut self, kind: Warning, message: impl fmt::Display) {
        self.shared.out.warn(self.now, kind, message);
    }

    pub fn unix_time(&self) -> Millis {
        self.now.wrapping_add(self.shared.unix_offset)
    }

    pub fn log_unknown(&mut self, id: &RecordId, run: &Details, cause: &str) {
        let [method, path, request_id] =
            [&run.method, &run.path, &run.request_id].map(|text| text.as_bytes().escape_ascii());
        if self.client() != Client::Watched {
            self.shared.out.log(format!(
                "outcome unknown for record {id}: {cause}; method=\"{method}\" path=\"{path}\" \
                 request_id=\"{request_id}\""
            ));
        }
    }
}
