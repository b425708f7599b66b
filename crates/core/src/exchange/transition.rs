//! What a phase says has happened. `protocol` decides what follows.

use super::ending::Ending;
use super::permit::Permit;
use super::reservation::Reservation;
use super::verdict::Stored;
use crate::model::fingerprint::Fingerprint;
use crate::model::{Details, Millis, Problem, RecordId};

/// Which operation a request is.
pub struct Identity {
    pub id: RecordId,
    pub fingerprint: Fingerprint,
    /// Unix time, if the client said.
    pub first_sent: Option<Millis>,
    pub details: Details,
    /// Only for a random key.
    pub reservation: Option<Reservation>,
}

pub enum Transition {
    Stay,
    /// The whole request is here.
    Received,
    Identified(Box<Identity>),
    /// The body was read, and has no key.
    NoKey,
    /// A store call is out, which will say whether the request may run.
    Called,
    /// Another request holds the key, or is asking the store about it.
    Wait,
    /// The service is being asked about an earlier run.
    Asked,
    Won(Box<Permit>),
    /// Its random key is reserved for it too.
    Reserved,
    /// The key is reserved for another record, so it gives its own back, and gets this answer.
    Yield(Box<Problem>),
    /// The store failed, and the policy lets the request run without it.
    FailOpen,
    Replay(Stored),
    Ended(Ending),
    /// The answer counts only if the origin is known to mark its own.
    Unverified,
    /// The record's last write is on its way.
    Written,
    Refuse(Box<Problem>),
    Finish,
}

impl Transition {
    pub fn refuse(problem: impl Into<Problem>) -> Self {
        Self::Refuse(Box::new(problem.into()))
    }
}
