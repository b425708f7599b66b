//! Bodies as they arrive.

use std::sync::Arc;

use super::ending::{Ending, state_after};
use super::step::{Client, Step};
use crate::model::grpc::{self, Messages};
use crate::model::other_envoy::{self, LONGEST_REPLY};
use crate::model::{Cause, Headers, Outcome, Responder, Response, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Limit,
    Budget,
}

/// A body being gathered. Its capacity is what is charged, so the budget is real memory.
#[derive(Default)]
pub struct Buffer {
    pub bytes: Vec<u8>,
    limit: usize,
    /// No room is reserved beyond this, which is the declared length when there is one.
    expected: usize,
}

impl Buffer {
    pub fn new(limit: usize, declared: Option<u64>) -> Self {
        let declared = declared.and_then(|length| length.try_into().ok());
        Self {
            bytes: Vec::new(),
            limit,
            expected: declared.unwrap_or(limit).min(limit),
        }
    }

    /// What it must be allowed to hold to take a chunk. Zero if the chunk would pass the limit.
    pub fn room_needed(&self, chunk: &[u8]) -> usize {
        let needed = self.bytes.len().saturating_add(chunk.len());
        if needed > self.limit { 0 } else { needed }
    }

    pub fn append(&mut self, mut chunk: Vec<u8>, room: usize) -> Result<(), Overflow> {
        let (length, capacity) = (self.bytes.len(), self.bytes.capacity());
        let needed = length.saturating_add(chunk.len());
        if needed > self.limit {
            return Err(Overflow::Limit);
        }
        if needed > capacity.max(room) {
            return Err(Overflow::Budget);
        }
        if capacity == 0 {
            chunk.shrink_to_fit();
            self.bytes = chunk;
            return Ok(());
        }
        if needed > capacity {
            let doubled = (capacity * 2).min(self.expected).min(room);
            self.bytes.reserve_exact(doubled.max(needed) - length);
        }
        self.bytes.extend_from_slice(&chunk);
        Ok(())
    }
}

/// The copy of a response that streams through.
#[derive(Default)]
pub enum Capture {
    #[default]
    NotStarted,
    Streaming {
        head: Response,
        responder: Responder,
        body: Body,
        /// Only for a gRPC call: what its status says, which is unknown until there is one.
        call: Option<Outcome>,
        /// A 503 that may be another Envoy's, until it proves too long for that.
        suspect: Option<Box<Response>>,
    },
    Ended(Ending),
    Taken,
}

pub enum Body {
    Copying(Buffer),
    /// An observed body is only measured: it would never be replayed.
    Measuring {
        room: usize,
    },
    Dropped,
}

impl Capture {
    pub fn start(&mut self, step: &Step, mut head: Response, responder: Responder) {
        if !matches!(self, Self::NotStarted) {
            return;
        }
        let limit = step.policy().max_response_size;
        let call = (step.party.is_call())
            .then(|| grpc::outcome(&head.headers).unwrap_or(Outcome::Unknown));
        let is_kept = call.is_some()
            || state_after(step.policy(), responder, Some(&head)) == State::Completed;
        let suspect = (responder == Responder::Service && head.status == 503).then(|| {
            let encodings = head.headers.all("content-encoding");
            Box::new(Response {
                headers: encodings.map(|name| ("content-encoding", name)).collect(),
                ..head.summary()
            })
        });
        let body = match step.client() {
            Client::Watched if is_kept => Body::Measuring { room: limit },
            _ if is_kept && head.size() <= step.room => {
                Body::Copying(Buffer::new(limit, head.headers.number("content-length")))
            }
            _ => Body::Dropped,
        };
        if !matches!(body, Body::Copying(_)) {
            let is_challenge = head.is_payment_challenge();
            head = head.summary();
            // Its status alone would have it stored.
            if is_challenge {
                head.headers.push("payment-required", "");
            }
        }
        *self = Self::Streaming {
            head,
            responder,
            body,
            call,
            suspect,
        };
    }

    pub fn append(&mut self, chunk: Vec<u8>, room: usize) {
        let Self::Streaming {
            head,
            body,
            suspect,
            ..
        } = self
        else {
            return;
        };
        suspect.take_if(|reply| reply.body.len() + chunk.len() > LONGEST_REPLY);
        if let Some(reply) = suspect {
            Arc::make_mut(&mut reply.body).extend_from_slice(&chunk);
        }
        let fits = match body {
            Body::Copying(buffer) => buffer
                .append(chunk, room.saturating_sub(head.size()))
                .is_ok(),
            Body::Measuring { room } => {
                (room.checked_sub(chunk.len()).map(|left| *room = left)).is_some()
            }
            Body::Dropped => false,
        };
        if !fits {
            (*head, *body) = (head.summary(), Body::Dropped);
        }
    }

    /// Only a gRPC call's are replayed, so any other response is whole without them.
    pub fn add_trailers(&mut self, trailers: Headers, declared: Option<Outcome>, room: usize) {
        let fits = self.size() + trailers.size() <= room;
        let Self::Streaming {
            head,
            responder,
            body,
            call,
            ..
        } = self
        else {
            return;
        };
        if let Some(said) = call {
            *said = grpc::outcome(&trailers).unwrap_or(Outcome::Unknown);
        }
        *responder = match (*responder, declared) {
            (Responder::Service, Some(outcome)) => Responder::Declared(outcome),
            (Responder::Declared(one), Some(other)) if one != other => {
                Responder::Declared(Outcome::Unknown)
            }
            (responder, _) => responder,
        };
        if let Body::Copying(_) = body {
            if fits {
                head.trailers = trailers;
            }
            if call.is_some() && !(fits && head.trailers_fit()) {
                (*head, *body) = (head.summary(), Body::Dropped);
            }
        }
    }

    pub fn finish(&mut self) {
        *self = match std::mem::take(self) {
            Self::Streaming {
                mut head,
                responder,
                body,
                call,
                suspect,
            } => {
                let responder = match (responder, call) {
                    _ if suspect.is_some_and(|reply| other_envoy::may_have_sent(&reply)) => {
                        Responder::ProxyMaybeSent
                    }
                    (Responder::Service, Some(outcome)) => Responder::Declared(outcome),
                    _ => responder,
                };
                let whole = !matches!(body, Body::Dropped);
                if let Body::Copying(buffer) = body {
                    head.body = Arc::new(buffer.bytes);
                }
                Self::Ended(Ending::answered(responder, head, whole))
            }
            other => other,
        };
    }

    /// The stream closed. Half a response from the service proves nothing.
    pub fn cut_short(&mut self) {
        *self = Self::Ended(match self {
            Self::Streaming {
                responder: Responder::ProxyNothingSent,
                ..
            } => Ending::unsent(),
            Self::NotStarted => Ending::unanswered(Cause::HangUp),
            Self::Streaming { .. } => Ending::unanswered(Cause::Reset),
            Self::Ended(_) | Self::Taken => return,
        });
    }

    pub fn take_ending(&mut self) -> Option<Ending> {
        match std::mem::replace(self, Self::Taken) {
            Self::Ended(ending) => Some(ending),
            other => {
                *self = other;
                None
            }
        }
    }

    /// How much of a gRPC response is being held.
    pub fn messages(&self) -> Messages {
        match self {
            Self::Streaming {
                head,
                body: Body::Copying(buffer),
                call: Some(_),
                ..
            } if head.headers.is_grpc() => Messages::of(&buffer.bytes),
            _ => Messages::None,
        }
    }

    pub fn wants_body(&self) -> bool {
        matches!(
            self,
            Self::Streaming { body, suspect, .. } if suspect.is_some() || !matches!(body, Body::Dropped)
        )
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Streaming {
                head,
                body: Body::Copying(buffer),
                ..
            } => head.size() + buffer.bytes.capacity(),
            _ => 0,
        }
    }

    /// What it must be allowed to hold to take a chunk.
    pub fn room_needed(&self, chunk: &[u8]) -> usize {
        match self {
            Self::Streaming {
                head,
                body: Body::Copying(buffer),
                ..
            } => head.size() + buffer.room_needed(chunk),
            _ => 0,
        }
    }
}
