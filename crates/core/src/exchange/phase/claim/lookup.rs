//! A *lookup* asks the service what became of a run whose outcome is unknown. This sends one, and
//! decides whether to believe its reply.

use std::sync::Arc;

use crate::config::Lookup;
use crate::exchange::interface::{Counter, Purpose};
use crate::exchange::outputs::Warning;
use crate::exchange::step::Step;
use crate::model::{
    Asked, Callout, Conclusion, Doubt, Headers, Millis, Question, RecordId, Reply, Request,
    Responder, RunId,
};

/// Who made a change, in a record's history.
pub const BY_LOOKUP: &str = "lookup";

pub struct PendingLookup {
    pub serial: u64,
    pub deadline: Millis,
    pub question: Question,
    /// The memory that is set aside for as much of its reply as has come, if the host says.
    pub reserved: usize,
    lookup: Arc<Lookup>,
}

/// What a request remembers of the one lookup that is made for it.
#[derive(Clone, Copy)]
pub struct PastLookup {
    /// The run whose outcome the lookup left open, if it did.
    pub unsettled_run: Option<RunId>,
    /// How long until it is worth asking again.
    pub wait: Millis,
}

impl PastLookup {
    pub fn of(question: &Question, conclusion: &Conclusion) -> Self {
        let (unsettled_run, wait) = match *conclusion {
            Conclusion::TooEarly(wait) => (Some(question.run), wait),
            Conclusion::Doubted(_) | Conclusion::None => (Some(question.run), 0),
            Conclusion::Completed(_) | Conclusion::NotRun => (None, 0),
        };
        Self {
            unsettled_run,
            wait,
        }
    }
}

impl PendingLookup {
    /// No header of the retry is sent. The `Host` is the one that the earlier run had.
    pub fn send(step: &mut Step, id: &RecordId, question: Question, lookup: Arc<Lookup>) -> Self {
        let host = Some(question.record.details.host.as_bytes());
        let host = host.filter(|host| !host.is_empty()).unwrap_or(b"localhost");
        let own = question.headers(id, &lookup.path);
        let fixed = [(&b":method"[..], &b"GET"[..]), (b":authority", host)];
        let mut headers: Headers = fixed.into_iter().chain(own.iter()).collect();
        let variable = lookup.token_env.as_ref();
        if let Some(bearer) = variable.and_then(|name| step.shared.bearers.get(name)) {
            headers.push("authorization", bearer);
        }
        let callout = Callout {
            cluster: Arc::clone(&lookup.cluster),
            request: Request {
                headers,
                body: Vec::new(),
            },
            timeout: lookup.timeout,
        };
        let purpose = Purpose::Lookup(step.request.stream);
        Self {
            serial: step.shared.out.call_out(purpose, callout),
            deadline: step.now + lookup.timeout + Callout::GRACE,
            question,
            reserved: 0,
            lookup,
        }
    }

    pub fn conclude(&self, step: &mut Step, reply: Reply) -> Conclusion {
        let cause = match reply {
            // If the worker was frozen, the key may have run again since the service answered.
            Reply::Answered(_) if self.deadline <= step.now => "its reply came too late".into(),
            Reply::Answered(mut reply) => {
                let status = reply.status;
                let outcome = match Responder::of_callout(&mut reply.headers) {
                    Responder::Declared(outcome) => Some(outcome),
                    _ => None,
                };
                let run = &self.question.record.details;
                let asked = Asked {
                    not_run_after: self.lookup.not_run_after,
                    got_the_run: self.lookup.answers_for(&run.service),
                    always_kept_ids: false,
                };
                match self.question.conclude(outcome, reply, &asked) {
                    Conclusion::Doubted(Doubt::Restored) => {
                        "its not-run is not believed of a record that the store had lost".into()
                    }
                    Conclusion::Doubted(Doubt::RanWithNoLookup) => {
                        "its not-run is not believed of a run that was made with no lookup".into()
                    }
                    Conclusion::Doubted(Doubt::OtherService) => format!(
                        "its not-run is not believed of a run in cluster \"{}\"; if that is the \
                         same service, list it in lookup.services",
                        run.service.as_bytes().escape_ascii()
                    ),
                    Conclusion::None => {
                        format!("it got {status}, with no completed or not-run from the service")
                    }
                    early @ Conclusion::TooEarly(_) => {
                        step.count(Counter::LookupFailed);
                        return early;
                    }
                    settled => return settled,
                }
            }
            Reply::Broken => "it was reset, or timed out".into(),
            Reply::NotSent(cause) => cause.into(),
        };
        let line = format_args!(
            "a lookup in cluster {:?} failed: {cause}",
            self.lookup.cluster
        );
        step.warn(Warning::LookupFailed, line);
        step.count(Counter::LookupFailed);
        Conclusion::None
    }
}
