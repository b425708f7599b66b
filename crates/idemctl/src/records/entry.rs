//! A stored record, and what an operator is shown of it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use idempotency_core::model::{self, Details, Millis, Record, RecordId, STAMP_LEN, Text};
use idempotency_core::seal::{Sealer, Unreadable};
use idempotency_core::store::NEVER;
use serde::{Serialize, Serializer};

use super::history::{ShownChange, ShownEvent};
use crate::output::harmless;

pub struct Entry {
    pub id: RecordId,
    /// The start of the stored value, even if that is not a stamp.
    pub stamp: Vec<u8>,
    pub expires_in: Millis,
    pub record: Result<Record, Unreadable>,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Running,
    Completed,
    NotKept,
    Unknown,
    Released,
    Erased,
    Unreadable,
    /// No operation's record, so it is never listed.
    #[value(skip)]
    Reserved,
}

impl State {
    /// What the stamp of such a record may say. `None` if anything.
    pub fn letters(self) -> Option<Vec<u8>> {
        use model::State::*;
        let stored: &[_] = match self {
            Self::Running => &[Running],
            Self::Completed => &[Completed],
            Self::NotKept => &[NotKept],
            Self::Unknown => &[Running, Unknown],
            Self::Released => &[Released],
            Self::Erased => &[Erased],
            Self::Reserved => &[Reserved],
            Self::Unreadable => return None,
        };
        Some(stored.iter().map(|it| *it as u8).collect())
    }
}

#[derive(Serialize)]
pub struct Summary {
    #[serde(serialize_with = "as_text")]
    pub record: RecordId,
    pub state: State,
    pub observed: bool,
    pub started_at: Option<String>,
    pub age_seconds: Option<u64>,
    pub expires_in_seconds: Option<u64>,
    pub attempt: Option<u32>,
    pub status: Option<u16>,
    pub body_bytes: Option<usize>,
    /// Why it is unreadable.
    pub cause: Option<&'static str>,
    pub run: Option<String>,
    pub method: Option<String>,
    pub host: Option<String>,
    pub path: Option<String>,
    pub route: Option<String>,
    pub service: Option<String>,
    pub request_id: Option<String>,
    pub label: Option<String>,
    pub changes: Vec<ShownChange>,
    pub history: Vec<ShownEvent>,
}

pub fn as_text<S: Serializer>(id: &RecordId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(id)
}

impl Entry {
    pub fn open(sealer: &Sealer, id: RecordId, value: Vec<u8>, expires_in: Millis) -> Self {
        let stamp = value.iter().copied().take(STAMP_LEN).collect();
        Self {
            id,
            stamp,
            expires_in,
            record: sealer.open(&id, value),
        }
    }

    /// `None` for a key that never expires.
    pub fn time_left(&self) -> Option<Millis> {
        Some(self.expires_in).filter(|left| *left < NEVER)
    }

    /// The state as a retry would find it.
    pub fn state(&self) -> State {
        let Ok(record) = &self.record else {
            return State::Unreadable;
        };
        match record.stamp.state {
            model::State::Running if record.lease_is_alive(self.expires_in) => State::Running,
            model::State::Running | model::State::Unknown => State::Unknown,
            model::State::Completed => State::Completed,
            model::State::NotKept => State::NotKept,
            model::State::Released => State::Released,
            model::State::Erased => State::Erased,
            model::State::Reserved => State::Reserved,
        }
    }

    /// Empty if the record cannot be read.
    pub fn details(&self) -> Arc<Details> {
        let record = self.record.as_ref();
        (record.map(|record| Arc::clone(&record.details))).unwrap_or_default()
    }

    pub fn summary(&self) -> Summary {
        let record = self.record.as_ref().ok();
        let response = record.and_then(|record| record.response.as_ref());
        let details = self.details();
        let mut history = details.history.clone();
        if self.state() == State::Unknown {
            history.note_lapse();
        }
        let started = record.and_then(|record| time(record.started_at));
        let age = |time| {
            SystemTime::now()
                .duration_since(time)
                .unwrap_or_default()
                .as_secs()
        };
        let observed = record.is_some_and(|record| record.observed);
        let has_body = self.state() == State::Completed && !observed;
        Summary {
            record: self.id,
            state: self.state(),
            observed,
            started_at: started.map(date),
            age_seconds: started.map(age),
            expires_in_seconds: self.time_left().map(|left| left / 1000),
            attempt: record.map(|record| record.attempt),
            status: response.map(|response| response.status),
            body_bytes: response
                .filter(|_| has_body)
                .map(|response| response.body.len()),
            cause: self
                .record
                .as_ref()
                .err()
                .map(|unreadable| unreadable.cause()),
            run: details.run.map(|run| run.to_string()),
            method: text(&details.method),
            host: text(&details.host),
            path: text(&details.path),
            route: text(&details.route),
            service: text(&details.service),
            request_id: text(&details.request_id),
            label: text(&details.label),
            changes: history.changes().map(ShownChange::of).collect(),
            history: history.events().iter().map(ShownEvent::of).collect(),
        }
    }
}

pub fn text(stored: &Text) -> Option<String> {
    Some(String::from_utf8_lossy(stored.as_bytes()).into_owned()).filter(|it| !it.is_empty())
}

/// An erased record has no time, and humantime cannot print a year past 9999.
pub fn time(unix: Millis) -> Option<SystemTime> {
    (1..1 << 47)
        .contains(&unix)
        .then(|| UNIX_EPOCH + Duration::from_millis(unix))
}

pub fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

impl Summary {
    pub fn request(&self) -> Option<String> {
        let [host, path] = [&self.host, &self.path].map(|it| it.as_deref().unwrap_or_default());
        Some(harmless(&format!("{} {host}{path}", self.method.as_ref()?)))
    }

    pub fn state_text(&self) -> String {
        let name =
            clap::ValueEnum::to_possible_value(&self.state).unwrap_or_else(|| "reserved".into());
        format!(
            "{}{}",
            name.get_name(),
            if self.observed { " (observed)" } else { "" }
        )
    }
}

pub fn span(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lines = [
            ("record", Some(self.record.to_string())),
            ("state", Some(self.state_text())),
            ("cause", self.cause.map(Into::into)),
            ("started", self.started_at.clone()),
            ("age", self.age_seconds.map(span)),
            (
                "expires in",
                Some(self.expires_in_seconds.map_or("never".into(), span)),
            ),
            ("attempt", self.attempt.map(|attempt| attempt.to_string())),
            ("status", self.status.map(|status| status.to_string())),
            ("body", self.body_bytes.map(|size| format!("{size} bytes"))),
            ("request", self.request()),
            ("route", self.route.as_deref().map(harmless)),
            ("service", self.service.as_deref().map(harmless)),
            ("request id", self.request_id.as_deref().map(harmless)),
            ("label", self.label.as_deref().map(harmless)),
            ("run", self.run.clone()),
        ];
        let history = self.history.iter();
        let history = history.map(|event| (event.heading(), Some(harmless(&event.line()))));
        let mut known =
            (lines.into_iter().chain(history)).filter_map(|(name, value)| Some((name, value?)));
        known.try_for_each(|(name, value)| writeln!(out, "{name:<12}{value}"))
    }
}
