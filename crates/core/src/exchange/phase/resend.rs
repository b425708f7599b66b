//! The retries of a detached request that are safe.
//!
//! An origin gives each request one attempt, since its route's retry policy may repeat one that has
//! arrived. That also takes away the retry after a failed connection, so the filter makes it.

use std::sync::Arc;

use crate::config::Forward;
use crate::exchange::interface::{HeaderEdits, Purpose};
use crate::exchange::step::Step;
use crate::model::{Callout, Millis, Request};

/// The origin may pick the same host again, so this is more than a route would usually allow.
const MAX_RESENDS: u8 = 7;
/// The first goes at once, and each later one waits this much longer than the one before.
const PAUSE_STEP: Millis = 10;

pub struct Resend {
    to: Arc<Forward>,
    edits: HeaderEdits,
    body: Vec<u8>,
    count: u8,
    /// No resend goes after this. Until then the lease is alive even if no renewal has worked, so the
    /// service cannot have told a lookup that this run did not happen.
    until: Millis,
    /// When the next is due.
    pub due: Option<Millis>,
}

impl Resend {
    pub fn new(step: &Step, to: Arc<Forward>, edits: HeaderEdits, body: Vec<u8>) -> Self {
        Self {
            to,
            edits,
            body,
            count: 0,
            until: step.now + step.policy().lease / 3,
            due: None,
        }
    }

    /// Plans the next resend. False if there have been too many, or it would be too late.
    pub fn schedule(&mut self, step: &Step) -> bool {
        let due = step.now + PAUSE_STEP * Millis::from(self.count);
        self.due = (self.count < MAX_RESENDS && due < self.until).then_some(due);
        self.count += 1;
        self.due.is_some()
    }

    /// `None` if its time has passed, as after a freeze.
    pub fn send(&mut self, step: &mut Step) -> Option<Forwarded> {
        self.due = None;
        (step.now < self.until).then(|| forward(step, &self.to, &self.edits, self.body.clone()))
    }
}

pub struct Forwarded {
    pub serial: u64,
    pub overdue_at: Millis,
}

/// Sends the request to an origin.
pub fn forward(step: &mut Step, to: &Forward, edits: &HeaderEdits, body: Vec<u8>) -> Forwarded {
    let mut headers = step.request.headers.clone();
    edits.remove.iter().for_each(|name| headers.remove(name));
    (edits.add.iter()).for_each(|(name, value)| headers.push(name, value));
    let callout = Callout {
        cluster: Arc::clone(&to.cluster),
        request: Request { headers, body },
        timeout: to.timeout,
    };
    let purpose = Purpose::Forward(step.request.stream);
    Forwarded {
        serial: step.shared.out.call_out(purpose, callout),
        overdue_at: step.now + to.timeout + Callout::GRACE,
    }
}
