//! What the journal keeps of a run: no body, no path and no credential.

use std::sync::Arc;

use crate::model::fingerprint::Fingerprint;
use crate::model::{
    Details, Holder, KeyDigest, Millis, Record, RecordId, Response, RunId, ShortDigest, State,
    Token,
};

/// Goes with a sealed write, so that the journal need not open it.
#[derive(Clone, Debug, PartialEq)]
pub enum Memo {
    Record(Summary),
    Reservation {
        /// The token of the run that it is for.
        owner: Token,
        /// As in its [`Holder`].
        record: Option<RecordId>,
    },
}

impl Memo {
    /// `None` for a record that holds no request back.
    pub fn of(record: &Record) -> Option<Arc<Self>> {
        let is_kept = !record.observed && record.stamp.state != State::Reserved;
        is_kept.then(|| Self::Record(Summary::of(record)).into())
    }

    pub fn of_reservation(run: &Record, holder: Holder) -> Option<Arc<Self>> {
        let (owner, record) = (run.stamp.token, holder.record);
        (!run.observed).then(|| Self::Reservation { owner, record }.into())
    }
}

/// Enough of a token to know one's own write again.
pub type ShortToken = [u8; 6];

pub fn short(token: Token) -> ShortToken {
    token.0.first_chunk().copied().unwrap_or_default()
}

/// Enough of a record to refuse its retries, and to give a lookup's answer to the right one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub token: ShortToken,
    pub attempt: u32,
    /// `None` if the outcome is not known.
    status: Option<std::num::NonZeroU16>,
    fingerprint: Fingerprint,
    fingerprint_algorithm: u8,
    credentials: Option<ShortDigest>,
    key: Option<KeyDigest>,
    run: Option<RunId>,
}

impl Summary {
    fn of(record: &Record) -> Self {
        let is_known = matches!(record.stamp.state, State::Completed | State::NotKept);
        let response = record.response.as_ref().filter(|_| is_known);
        Self {
            token: short(record.stamp.token),
            attempt: record.attempt,
            status: response.and_then(|response| response.status.try_into().ok()),
            fingerprint: record.fingerprint,
            fingerprint_algorithm: record.details.fingerprint_algorithm,
            credentials: record.details.credentials,
            key: record.details.key,
            run: record.run(),
        }
    }

    /// Whether that is a later attempt, whose claim knew of this run. After a rollback, a lookup can
    /// free an older run's record instead. Only runs with ids can be told apart.
    pub fn led_to(&self, found: &Record) -> bool {
        let events = found.details.history.events();
        found.attempt > self.attempt
            && (self.run.is_none() || events.iter().any(|event| event.run == self.run))
    }

    pub fn is_unknown(&self) -> bool {
        self.status.is_none()
    }

    /// A record whose response was not kept, or whose outcome is unknown.
    pub fn to_record(self, started_at: Millis, ttl: Millis) -> Record {
        let state = self.status.map_or(State::Unknown, |_| State::NotKept);
        Record {
            fingerprint: self.fingerprint,
            attempt: self.attempt,
            started_at,
            response: self.status.map(|status| Response {
                status: status.get(),
                ..Response::default()
            }),
            details: Arc::new(Details {
                fingerprint_algorithm: self.fingerprint_algorithm,
                credentials: self.credentials,
                key: self.key,
                run: self.run,
                ..Details::default()
            }),
            ..Record::blank(state, Token([0; 16]), ttl)
        }
    }
}

pub struct EndedRun {
    pub id: RecordId,
    /// When Redis answered its last write.
    pub at: Millis,
    pub expires_at: Millis,
    pub summary: Summary,
    pub reservation: Option<KeptReservation>,
}

pub struct KeptReservation {
    pub id: RecordId,
    pub token: ShortToken,
    /// It stands for several callers, and so names no record.
    pub is_shared: bool,
}
