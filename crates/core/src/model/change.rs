//! An operator's changes to a record. Each is made under a new token, so that an owner that comes
//! back late is refused.

use super::{Event, Format, Millis, Record, Response, Stamp, State, Token};

/// A record to swap in, and how long it lasts.
pub struct Change {
    pub record: Record,
    pub expires_in: Millis,
}

impl Change {
    /// Adds who made the change, and why, to the record's history.
    pub fn noted(mut self, event: Event) -> Self {
        self.record.details_mut().history.add(event);
        self
    }
}

impl Record {
    /// Frees the key for the next attempt. The record stays as a marker until its old expiry, so
    /// that an owner that comes back cannot write to the key.
    pub fn released(mut self, token: Token, expires_in: Option<Millis>) -> Change {
        let has_run = self.stamp.state != State::Released;
        self.attempt = self.attempt.saturating_add(has_run.into());
        Change {
            expires_in: expires_in.unwrap_or(self.ttl).max(1),
            record: self.changed(State::Released, token, None),
        }
    }

    /// Gives retries this response.
    pub fn resolved(self, token: Token, response: Response) -> Change {
        Change {
            expires_in: self.ttl,
            record: self.changed(State::Completed, token, Some(response)),
        }
    }

    /// Keeps nothing but whether the key may run, and who has changed it.
    pub fn erased(self, token: Token, expires_in: Option<Millis>) -> Change {
        let state = match self.stamp.state {
            State::Released => State::Released,
            _ => State::Erased,
        };
        let mut record = Self {
            attempt: self.attempt,
            observed: self.observed,
            ..Self::blank(state, token, self.ttl)
        };
        record.details_mut().history = self.details.history.changes().cloned().collect();
        Change {
            expires_in: expires_in.unwrap_or(self.ttl).max(1),
            record,
        }
    }

    fn changed(mut self, state: State, token: Token, response: Option<Response>) -> Self {
        let details = self.details_mut();
        details.history.note_lapse();
        (details.from_lookup, details.holder) = (false, None);
        Self {
            format: Format::WRITTEN,
            stamp: Stamp { state, token },
            response,
            ..self
        }
    }
}
