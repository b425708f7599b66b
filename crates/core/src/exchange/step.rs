//! What a phase can reach while its exchange takes one step.

use std::fmt;
use std::sync::Arc;

use super::interface::{Command, Counter, Report, Tally};
use super::outputs::Warning;
use super::pace::Moment;
use super::shared::Shared;
use crate::config::{Forward, Policy};
use crate::model::caller::CallerId;
use crate::model::{Code, Details, Headers, Millis, Problem, RecordId, Response, StreamId, grpc};
use crate::store::{self, Ticket};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// It waits for the filter's answer.
    Held,
    /// In observe mode. Its request has gone on by itself, and the filter only keeps count.
    Watched,
    /// It has been answered, or has left.
    Gone,
}

/// The parts of an exchange that outlast its phases.
pub struct Party {
    pub stream: StreamId,
    pub client: Client,
    pub caller: CallerId,
    pub policy: Arc<Policy>,
    pub headers: Headers,
    pub path: Path,
}

impl Party {
    /// Whether it is a gRPC call that the policy protects.
    pub fn is_call(&self) -> bool {
        self.policy.grpc && self.headers.is_grpc()
    }
}

/// How a request reaches the service.
#[derive(Clone, PartialEq)]
pub enum Path {
    Detached(Arc<Forward>),
    Inline,
    /// Inline, while the host hides the client's leaving.
    Guarded,
    /// Inline, although the policy has an origin: the listener has no route for the request, and
    /// the origin must not find it one.
    Unrouted,
}

/// A store command whose result is awaited.
#[derive(Clone, Copy)]
pub struct Call {
    pub ticket: Ticket,
    pub deadline: Millis,
    pub made: Moment,
}

pub struct Step<'a> {
    pub now: Millis,
    pub party: &'a mut Party,
    pub shared: &'a mut Shared,
    /// The most that this exchange may hold in bodies after the step.
    pub room: usize,
}

impl Step<'_> {
    pub fn policy(&self) -> &Policy {
        &self.party.policy
    }

    pub fn client(&self) -> Client {
        self.party.client
    }

    pub fn command(&mut self, command: Command) {
        self.shared.out.commands.push_back(command);
    }

    pub fn patience(&self) -> Millis {
        self.shared.pace.patience(self.now)
    }

    pub fn call(&mut self, record: RecordId, command: store::Command) -> Call {
        self.call_within(self.patience(), record, command)
    }

    /// The most that it may take to hear of a claim, so that the run still has most of its lease.
    pub fn longest_claim(&self) -> Millis {
        (self.policy().lease / 3).max(self.shared.config.store_timeout)
    }

    /// A call that decides whether the request may run.
    pub fn call_to_claim(&mut self, record: RecordId, command: store::Command) -> Call {
        self.call_within(self.patience().min(self.longest_claim()), record, command)
    }

    fn call_within(&mut self, span: Millis, record: RecordId, command: store::Command) -> Call {
        let (stream, deadline) = (Some(self.party.stream), self.now + span);
        Call {
            ticket: self
                .shared
                .out
                .call_store(stream, record, command, deadline),
            deadline,
            made: self.shared.pace.moment(self.now),
        }
    }

    pub fn count(&mut self, counter: Counter) {
        self.shared
            .out
            .count(counter, Tally::of(&self.party.policy));
    }

    /// For the access log.
    pub fn note(&mut self, outcome: Counter) {
        let (stream, observed) = match self.client() {
            Client::Gone => return,
            client => (self.party.stream, client == Client::Watched),
        };
        let note = Report::Outcome {
            stream,
            outcome,
            observed,
        };
        self.shared.out.reports.push_back(note);
    }

    pub fn conclude(&mut self, outcome: Counter) {
        self.count(outcome);
        self.note(outcome);
    }

    pub fn reply(&mut self, response: Response) {
        self.answer(Command::Reply(self.party.stream, response));
    }

    /// With the route's response headers.
    pub fn reply_locally(&mut self, response: Response) {
        self.answer(Command::LocalReply(self.party.stream, response));
    }

    fn answer(&mut self, command: Command) {
        if self.client() == Client::Held {
            self.command(command);
            self.party.client = Client::Gone;
        }
    }

    pub fn refuse(&mut self, problem: &Problem) {
        // The key is in use on some other listener. This one would have answered 404.
        if self.party.path == Path::Unrouted
            && matches!(problem.code, Code::KeyReused | Code::CallerMismatch)
        {
            self.note(Counter::Unrouted);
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
        match self.party.headers.is_grpc() {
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

    pub fn warn(&mut self, kind: Warning, message: impl fmt::Display) {
        self.shared.out.warn(self.now, kind, message);
    }

    pub fn unix_time(&self) -> Millis {
        self.now.wrapping_add(self.shared.unix_offset)
    }

    pub fn log_unknown(&mut self, id: &RecordId, run: &Details, cause: &str) {
        let [method, path, request_id] =
            [&run.method, &run.path, &run.request_id].map(|it| it.as_bytes().escape_ascii());
        if self.client() != Client::Watched {
            self.shared.out.log(format!(
                "outcome unknown for record {id}: {cause}; method=\"{method}\" path=\"{path}\" \
                 request_id=\"{request_id}\""
            ));
        }
    }
}
