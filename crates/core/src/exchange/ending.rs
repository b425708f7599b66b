//! How a run ended, and which state its record gets for that. Only proof that the operation did not
//! run frees its key.

use crate::config::Policy;
use crate::model::{
    Cause, OriginMarks, Outcome, Reply, Responder, Response, State, Text, other_envoy,
};

pub struct Ending {
    pub responder: Responder,
    pub response: Option<Response>,
    /// False if the body passed a limit and was not copied.
    pub whole: bool,
    /// Why its outcome is unknown, if it is.
    pub cause: Cause,
    /// The cluster that it was sent to, if an origin said.
    pub service: Option<Text>,
    /// No connection was made, and the route's retry policy would try another.
    pub wants_resend: bool,
}

impl Ending {
    pub fn answered(responder: Responder, response: Response, whole: bool) -> Self {
        let cause = match (responder, response.status) {
            (Responder::Service | Responder::Declared(_), _) => Cause::Status,
            (Responder::RedirectTarget, _) => Cause::Redirect,
            (_, 408 | 504) => Cause::Timeout,
            _ => Cause::Reset,
        };
        Self {
            responder,
            response: Some(response),
            whole,
            ..Self::unanswered(cause)
        }
    }

    /// The request may have been sent, and no whole response came.
    pub fn unanswered(cause: Cause) -> Self {
        Self {
            responder: Responder::ProxyMaybeSent,
            response: None,
            whole: false,
            cause,
            service: None,
            wants_resend: false,
        }
    }

    pub fn unsent() -> Self {
        Self {
            responder: Responder::ProxyNothingSent,
            ..Self::unanswered(Cause::Reset)
        }
    }

    pub fn of_callout(reply: Reply) -> Self {
        let mut response = match reply {
            Reply::Answered(response) => response,
            Reply::Broken => return Self::unanswered(Cause::Reset),
            Reply::NotSent(_) => return Self::unsent(),
        };
        let marks = OriginMarks::of(&response.headers);
        let responder = match Responder::of_callout(&mut response.headers) {
            Responder::Service if other_envoy::may_have_sent(&response) => {
                Responder::ProxyMaybeSent
            }
            responder => responder,
        };
        if let Some((name, value)) = responder.advice(&response) {
            response.headers.push(name, value);
        }
        Self {
            service: marks.cluster,
            wants_resend: marks.wanted_retry && responder == Responder::ProxyNothingSent,
            ..Self::answered(responder, response, true)
        }
    }
}

/// The record's state after this response, size limits aside.
pub fn state_after(policy: &Policy, responder: Responder, response: Option<&Response>) -> State {
    let status = response.map_or(0, |response| response.status);
    let by_status = match status {
        // The connection now speaks another protocol, which no replay can.
        101 => State::NotKept,
        ..200 | 600.. => State::Unknown,
        _ if policy.unknown_statuses.contains(status) => State::Unknown,
        _ if response.is_some_and(|response| policy.skips(response)) => State::Released,
        _ if policy.store_statuses.contains(status) => State::Completed,
        _ => State::Released,
    };
    match (responder, by_status) {
        (Responder::ProxyNothingSent, _) => State::Released,
        (Responder::ProxyMaybeSent | Responder::ProxyRetried, _) => State::Unknown,
        (Responder::Declared(Outcome::Completed), _) if status >= 200 => State::Completed,
        (Responder::Declared(Outcome::Completed), state) => state,
        (Responder::Declared(Outcome::NotRun), _) => State::Released,
        (Responder::Declared(Outcome::Unknown), _) => State::Unknown,
        (Responder::RedirectTarget, State::Released) => State::Unknown,
        (Responder::Service | Responder::RedirectTarget, state) => state,
    }
}
