//! The whole request is here, and waits to be admitted. Its body is not yet looked at, so that a
//! refusal costs little.

use super::arrival::Arrival;
use crate::exchange::interface::Report;
use crate::exchange::step::Step;
use crate::exchange::transition::Transition;
use crate::model::{Code, Millis, Problem, first_sent};

/// Long enough for a burst to be served. A refusal any sooner would bring an eager client back
/// sooner, and a refusal costs Envoy about a third of what a run does.
const MAX_WAIT: Millis = 5000;
/// The claims ahead of it may each take `store_timeout`, so it waits at least this many of those.
const STORE_TIMEOUTS: Millis = 3;
/// A large body may have others like it ahead, so its wait grows with its size, at this rate.
const BYTES_PER_MILLISECOND: usize = 4 << 10;

pub struct Queued {
    pub deadline: Millis,
    pub body: Vec<u8>,
    arrival: Arrival,
}

impl Queued {
    pub fn new(step: &Step, arrival: Arrival, body: Vec<u8>) -> Self {
        let wait = MAX_WAIT.max(STORE_TIMEOUTS * step.shared.config.store_timeout);
        Self {
            deadline: step.now + wait + (body.len() / BYTES_PER_MILLISECOND) as Millis,
            body,
            arrival,
        }
    }

    pub fn on_turn(&mut self, step: &mut Step) -> Transition {
        let (id, key) = match self.arrival.record_id(step, &self.body) {
            Ok(Some(named)) => named,
            Ok(None) => return Transition::NoKey,
            Err(problem) => return Transition::Refuse(problem),
        };
        let note = Report::Record(step.request.stream, id);
        step.shared.out.reports.push_back(note);
        let name = step.policy().first_sent_header.as_deref();
        let date = name.map(|name| first_sent::read(&step.request.headers, name, step.unix_time()));
        let first_sent = match date.transpose() {
            Ok(date) => date.flatten(),
            Err(cause) => return Transition::refuse(Problem::because(Code::KeyInvalid, cause)),
        };
        let identity = (self.arrival).identity(step, id, &key, &self.body, first_sent);
        Transition::Identified(Box::new(identity))
    }
}
