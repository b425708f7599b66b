//! What can become of a request that is sent to the service, and what Envoy makes of each failure.

use idempotency_core::model::{Headers, OUTCOME_HEADER};

use crate::history::{Hop, News};
use crate::scenario::pick;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Answers(u16),
    /// With this `Idempotency-Outcome`.
    Declares(u16, &'static str),
    /// Envoy would not start the callout.
    NoCluster,
    ConnectionRefused,
    /// The same, on a route that would try another connection.
    RefusedAndRetriable,
    /// A reset, on a route that would try again.
    ResetAndRetriable,
    /// Another Envoy, between this one and the service, answers 503 with this reason.
    SecondEnvoy(&'static str),
    /// The service died of the first attempt, and refused the route's second.
    RefusedOnRetry,
    /// Each attempt that a route's twin allowed was refused.
    RefusedEachTime,
    Reset,
    ResetMidResponse,
    Timeout,
    /// The callout's own timeout, which carries no flags.
    CalloutTimeout,
    /// The callout outlasts even its timeout.
    Overdue,
    /// The service redirected it, and the target was down.
    RedirectedToNowhere,
    /// The service redirected it, and the target answered 404.
    RedirectedToNothing,
}

const RESET: &str = "reset reason: connection termination";
const RETRIED: &str = "retried and the latest reset reason: remote connection failure";
const NEVER_CONNECTED: &str = "reset reason: remote connection failure";

impl Fate {
    pub fn name(self) -> &'static str {
        match self {
            Self::Answers(_) => "answers",
            Self::Declares(..) => "declares the outcome",
            Self::NoCluster => "no cluster",
            Self::ConnectionRefused => "connection refused",
            Self::RefusedOnRetry => "refused on retry",
            Self::RefusedEachTime => "refused each time",
            Self::RefusedAndRetriable => "refused, and retriable",
            Self::Reset | Self::ResetAndRetriable => "reset",
            Self::SecondEnvoy(RESET) => "a second Envoy's reset",
            Self::SecondEnvoy(RETRIED) => "a second Envoy's retry",
            Self::SecondEnvoy(_) => "a second Envoy's failed connection",
            Self::ResetMidResponse => "reset mid-response",
            Self::Timeout => "timeout",
            Self::CalloutTimeout => "callout timeout",
            Self::Overdue => "overdue",
            Self::RedirectedToNowhere | Self::RedirectedToNothing => "redirected",
        }
    }

    pub fn reaches_service(self) -> bool {
        self.news(0) != News::NothingSent && self != Self::SecondEnvoy(NEVER_CONNECTED)
    }

    /// A declared outcome counts as the status that means the same.
    pub fn news(self, size: usize) -> News {
        let status = match self {
            Self::Answers(status) => status,
            Self::Overdue | Self::Declares(_, "completed") => 201,
            Self::Declares(_, "not-run") => 409,
            Self::Declares(..) => 502,
            Self::SecondEnvoy(NEVER_CONNECTED) => 503,
            Self::NoCluster
            | Self::ConnectionRefused
            | Self::RefusedAndRetriable
            | Self::RefusedEachTime => {
                return News::NothingSent;
            }
            _ => return News::NoAnswer,
        };
        News::Answered { status, size }
    }

    /// Adds its `Idempotency-Outcome`, if it has one.
    pub fn declare(self, headers: &mut Headers) {
        if let Self::Declares(_, outcome) = self {
            headers.push(OUTCOME_HEADER, outcome);
        }
    }

    /// Envoy's own reply: its status, its flags as text and as bits, and the attempts it made.
    pub fn local_reply(self) -> Option<(u16, &'static str, u64, u64)> {
        match self {
            Self::ConnectionRefused | Self::RedirectedToNowhere => Some((503, "UF", 1 << 5, 1)),
            Self::RefusedOnRetry => Some((503, "UF", 1 << 5, 2)),
            Self::RefusedEachTime => Some((503, "URX,UF", 1 << 15 | 1 << 5, 4)),
            Self::Reset => Some((503, "UC", 1 << 6, 1)),
            Self::RefusedAndRetriable => Some((503, "URX,UF", 1 << 15 | 1 << 5, 1)),
            Self::ResetAndRetriable => Some((503, "URX,UC", 1 << 15 | 1 << 6, 1)),
            Self::Timeout => Some((504, "UT", 1 << 2, 1)),
            _ => None,
        }
    }
}

impl World {
    pub fn draw_fate(&mut self, request: usize) -> Fate {
        use Fate::*;
        if !self.upstream_misbehaves() {
            return Answers(pick(&mut self.rng, &[200, 201, 204, 303, 400]));
        }
        if let Some(status) = self.scenario.usual_failure.filter(|_| self.rng.bool()) {
            return Answers(status);
        }
        let status = pick(
            &mut self.rng,
            &[401, 404, 409, 429, 500, 500, 502, 503, 504, 600],
        );
        let outcome = pick(&mut self.rng, &["completed", "not-run", "unknown", "maybe"]);
        // Whatever is stored of a redirected operation is its redirect.
        let operation = self.history.operations[self.history.requests[request].operation];
        let declared = match (operation.hop, outcome) {
            (Hop::First, "completed") => 200,
            (Hop::First, _) => status,
            _ => pick(&mut self.rng, &[200, status]),
        };
        let fates = [
            Declares(declared, outcome),
            Answers(status),
            Answers(status),
            Answers(status),
            match self.scenario.grpc {
                true => Reset,
                false => SecondEnvoy(pick(&mut self.rng, &[RESET, RETRIED, NEVER_CONNECTED])),
            },
            ConnectionRefused,
            RefusedAndRetriable,
            RefusedAndRetriable,
            ResetAndRetriable,
            // Inline, `send_once` leaves only the retries that are safe.
            match self.streams[request].routed && !operation.observed {
                true => RefusedEachTime,
                false => RefusedOnRetry,
            },
            Reset,
            ResetMidResponse,
            Timeout,
            NoCluster,
            CalloutTimeout,
            Overdue,
            RedirectedToNowhere,
            RedirectedToNothing,
        ];
        let callout_only = if self.streams[request].routed { 5 } else { 0 };
        pick(&mut self.rng, &fates[..fates.len() - callout_only])
    }
}
