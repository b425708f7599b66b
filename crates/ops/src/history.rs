//! What an operator is shown of a record's attempts and changes.

use idempotency_core::model::{Cause, Event, Happened};
use serde::Serialize;

use crate::summary::{date, text, time};

#[derive(Clone, Serialize)]
pub struct EventSummary {
    pub what: &'static str,
    pub at: Option<String>,
    pub run: Option<String>,
    pub status: Option<u16>,
    /// Why an attempt's outcome is unknown.
    pub cause: Option<&'static str>,
    pub by: Option<String>,
    pub reason: Option<String>,
    #[serde(skip)]
    pub is_change: bool,
}

#[derive(Clone, Serialize)]
pub struct ChangeSummary {
    pub action: &'static str,
    pub by: Option<String>,
    pub at: Option<String>,
    pub reason: Option<String>,
}

impl EventSummary {
    pub(crate) fn of(event: &Event) -> Self {
        Self {
            what: event.what.name(),
            at: time(event.at).map(date),
            run: event.run.map(|run| run.to_string()),
            status: event.status,
            cause: event.cause.map(Cause::name),
            by: text(&event.by),
            reason: text(&event.reason),
            is_change: matches!(event.what, Happened::Changed(_)),
        }
    }
}

impl ChangeSummary {
    pub(crate) fn of(event: &Event) -> Self {
        let shown = EventSummary::of(event);
        Self {
            action: shown.what,
            by: shown.by,
            at: shown.at,
            reason: shown.reason,
        }
    }
}
