//! What an operator is shown of a record's attempts and changes.

use idempotency_core::model::{Cause, Event, Happened};
use serde::Serialize;

use super::entry::{date, text, time};

#[derive(Serialize)]
pub struct ShownEvent {
    what: &'static str,
    at: Option<String>,
    run: Option<String>,
    status: Option<u16>,
    /// Why an attempt's outcome is unknown.
    cause: Option<&'static str>,
    by: Option<String>,
    reason: Option<String>,
    #[serde(skip)]
    is_change: bool,
}

#[derive(Serialize)]
pub struct ShownChange {
    action: &'static str,
    by: Option<String>,
    at: Option<String>,
    reason: Option<String>,
}

impl ShownEvent {
    pub fn of(event: &Event) -> Self {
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

    pub fn heading(&self) -> &'static str {
        if self.is_change {
            "changed"
        } else {
            "attempted"
        }
    }

    pub fn line(&self) -> String {
        let parts = [
            self.cause.map(|cause| format!(" ({cause})")),
            self.status.map(|status| format!(" with {status}")),
            self.by.as_ref().map(|by| format!(" by {by}")),
            self.at.as_ref().map(|at| format!(" at {at}")),
            self.reason.as_ref().map(|reason| format!(": {reason}")),
        ];
        (parts.into_iter().flatten()).fold(self.what.into(), |line, part| line + &part)
    }
}

impl ShownChange {
    pub fn of(event: &Event) -> Self {
        let shown = ShownEvent::of(event);
        Self {
            action: shown.what,
            by: shown.by,
            at: shown.at,
            reason: shown.reason,
        }
    }
}
