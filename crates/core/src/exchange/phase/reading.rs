//! The Reading phase: gathers the request's body, within `max_request_size` and `body_timeout`.
//! The headers are held too, or a duplicate could start to run.

use super::arrival::Arrival;
use crate::exchange::capture::{Buffer, Overflow};
use crate::exchange::outputs::Warning;
use crate::exchange::step::{Client, Delivery, RequestContext, Step};
use crate::exchange::transition::Transition;
use crate::model::grpc::{Messages, UNARY_PAUSE};
use crate::model::{Code, Millis, Problem};

pub struct Reading {
    deadline: Millis,
    /// A gRPC call that is idle between messages until this time counts as a stream.
    unary_until: Option<Millis>,
    pub arrival: Arrival,
    pub body: Buffer,
    /// Its `Content-Length`.
    pub declared: Option<u64>,
    /// An upgrade's stream never ends, so its request is over after this many bytes.
    ends_after: Option<usize>,
}

impl Reading {
    pub fn new(now: Millis, request: &RequestContext, arrival: Arrival, has_body: bool) -> Self {
        let declared = request.headers.number("content-length");
        let length = declared.map_or(0, |length| length.try_into().unwrap_or(usize::MAX));
        Self {
            deadline: now + request.policy.body_timeout,
            unary_until: request.is_grpc_call().then_some(now + UNARY_PAUSE),
            arrival,
            body: Buffer::new(request.policy.max_request_size, declared),
            declared,
            ends_after: match has_body {
                true => request.headers.is_upgrade().then_some(length),
                false => Some(0),
            },
        }
    }

    pub fn on_headers(&mut self, step: &mut Step, has_memory: bool) -> Transition {
        if let Err(problem) = self.arrival.check_headers(step) {
            return Transition::Refuse(problem);
        }
        if (self.declared).is_some_and(|length| length > step.policy().max_request_size as u64) {
            overflow(step, Overflow::Limit)
        } else if !has_memory {
            overflow(step, Overflow::Budget)
        } else {
            self.progress()
        }
    }

    pub fn on_body(&mut self, step: &mut Step, mut chunk: Vec<u8>) -> Transition {
        if let Some(length) = self.ends_after {
            chunk.truncate(length.saturating_sub(self.body.bytes.len()));
        }
        if let Err(cause) = self.body.append(chunk, step.allowance) {
            return overflow(step, cause);
        }
        if step.request.is_grpc_call() {
            self.unary_until = match Messages::of(&self.body.bytes) {
                Messages::Several => return Transition::refuse(Code::CallNotUnary),
                Messages::Unfinished => None,
                Messages::None | Messages::One => Some(step.now + UNARY_PAUSE),
            };
        }
        self.progress()
    }

    pub fn deadline(&self) -> Millis {
        self.unary_until.unwrap_or(Millis::MAX).min(self.deadline)
    }

    pub fn on_timeout(&self, step: &mut Step) -> Transition {
        if step.now < self.deadline {
            return Transition::refuse(Problem::because(Code::CallNotUnary, "It was not run."));
        }
        let (size, is_held) = (self.body.bytes.len(), step.client() == Client::Held);
        let mut cause = "The body did not arrive in time.";
        if is_held && size == 0 {
            let mut expect = "";
            if step.request.headers.get("expect").is_some() {
                cause =
                    "No body arrived. This proxy cannot send 100 Continue, so do not wait for it.";
                expect = " This one has `Expect`, which a held request cannot answer while \
                          `proxy_100_continue` is on.";
            }
            let line = format_args!(
                "no body reached the filter within body_timeout. If every keyed request ends \
                 so, set `allow_on_headers_stop_iteration: true` in the plugin's config, or put \
                 this module with {{\"role\": \"reader\"}} directly before the filter.{expect}"
            );
            step.warn(Warning::NoBody, line);
        } else if is_held && step.request.delivery == Delivery::Inline {
            let line = format_args!(
                "a body stopped after {size} bytes. Behind a reader, an inline body must fit \
                 in the listener's per_connection_buffer_limit_bytes: if large bodies always \
                 end so, raise that limit or set `forward`."
            );
            step.warn(Warning::StalledBody, line);
        }
        Transition::refuse(Problem::because(Code::BodyTimeout, cause))
    }

    fn progress(&self) -> Transition {
        match self.ends_after == Some(self.body.bytes.len()) {
            true => Transition::Received,
            false => Transition::Stay,
        }
    }
}

fn overflow(step: &mut Step, cause: Overflow) -> Transition {
    Transition::refuse(match cause {
        Overflow::Limit => {
            let limit = format!("The limit is {} bytes.", step.policy().max_request_size);
            Problem::because(Code::RequestTooLarge, limit)
        }
        Overflow::Budget => step.overloaded("memory_budget is used up"),
    })
}
