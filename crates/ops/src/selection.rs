//! Picking records by what they say of their operation, with no credential at hand.

use idempotency_core::model::{KeyDigest, Millis, Text};

use crate::Entry;

/// A record must meet each condition that is given.
#[derive(Default)]
pub struct Selection {
    pub key: Option<KeyDigest>,
    pub label: Option<Text>,
    pub host: Option<Text>,
    /// This path, or one below it.
    pub path: Option<Text>,
    /// Bounds on when it started, in Unix time.
    pub since: Option<Millis>,
    pub until: Option<Millis>,
}

impl Selection {
    pub(crate) fn includes(&self, entry: &Entry) -> bool {
        let record = entry.record.as_ref().ok();
        let started = record.map(|record| record.started_at).filter(|at| *at > 0);
        let details = entry.details();
        let is_below = |wanted: &Text| {
            let rest = details.path.as_bytes().strip_prefix(wanted.as_bytes());
            rest.is_some_and(|rest| rest.starts_with(b"/")) || details.path == *wanted
        };
        let is_in_time = match started {
            Some(at) => (self.since.unwrap_or(0)..self.until.unwrap_or(Millis::MAX)).contains(&at),
            None => self.since.is_none() && self.until.is_none(),
        };
        self.key.is_none_or(|key| details.key == Some(key))
            && (self.label.as_ref()).is_none_or(|label| details.label == *label)
            && self.host.as_ref().is_none_or(|host| details.host == *host)
            && self.path.as_ref().is_none_or(is_below)
            && is_in_time
    }

    /// Bytes that every included record holds, unless it is encrypted. Redis can look for them.
    pub(crate) fn needle(&self) -> &[u8] {
        let texts = [&self.label, &self.path, &self.host].into_iter().flatten();
        let key = self.key.iter().map(|digest| &digest.0[..]);
        key.chain(texts.map(Text::as_bytes)).next().unwrap_or(&[])
    }
}
