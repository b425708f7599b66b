//! Records as text for a terminal.

use std::time::Duration;

use idempotency_ops::{EventSummary, Summary};

use crate::output::harmless;

/// One line for each thing that is known.
pub fn record(summary: &Summary) -> String {
    let escaped = |text: &Option<String>| text.as_deref().map(harmless);
    let lines = [
        ("record", Some(summary.record.to_string())),
        ("state", Some(state(summary))),
        ("cause", summary.cause.map(Into::into)),
        ("started", summary.started_at.clone()),
        ("age", summary.age_seconds.map(span)),
        (
            "expires in",
            Some(summary.expires_in_seconds.map_or("never".into(), span)),
        ),
        ("attempt", summary.attempt.map(|number| number.to_string())),
        ("status", summary.status.map(|status| status.to_string())),
        (
            "body",
            summary.body_bytes.map(|size| format!("{size} bytes")),
        ),
        ("request", request(summary)),
        ("route", escaped(&summary.route)),
        ("service", escaped(&summary.service)),
        ("request id", escaped(&summary.request_id)),
        ("label", escaped(&summary.label)),
        ("run", summary.run.clone()),
    ];
    let lines = lines.into_iter().chain(summary.history.iter().map(event));
    let known = lines.filter_map(|(name, value)| Some(format!("{name:<12}{}\n", value?)));
    known.collect()
}

/// One row for each record.
pub fn table(summaries: &[Summary]) -> String {
    let row = |[record, state, status, attempt, age, expiry, request]: [String; 7]| {
        format!(
            "{record:<64}  {state:<10}  {status:<6}  {attempt:<7}  {age:<12}  {expiry:<12}  {request}\n"
        )
    };
    let names = [
        "RECORD",
        "STATE",
        "STATUS",
        "ATTEMPT",
        "AGE",
        "EXPIRES IN",
        "REQUEST",
    ];
    let heading = (!summaries.is_empty()).then(|| names.map(Into::into));
    let cells = summaries.iter().map(|summary| {
        let cells = [
            Some(summary.record.to_string()),
            Some(state(summary)),
            summary.status.map(|status| status.to_string()),
            summary.attempt.map(|attempt| attempt.to_string()),
            summary.age_seconds.map(span),
            summary.expires_in_seconds.map(span),
            request(summary),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    });
    heading.into_iter().chain(cells).map(row).collect()
}

pub fn state(summary: &Summary) -> String {
    let mode = if summary.observed { " (observed)" } else { "" };
    format!("{}{mode}", summary.state.name())
}

fn request(summary: &Summary) -> Option<String> {
    let host = summary.host.as_deref().unwrap_or_default();
    let path = summary.path.as_deref().unwrap_or_default();
    Some(harmless(&format!(
        "{} {host}{path}",
        summary.method.as_ref()?
    )))
}

fn event(event: &EventSummary) -> (&'static str, Option<String>) {
    let parts = [
        Some(event.what.into()),
        event.cause.map(|cause| format!(" ({cause})")),
        event.status.map(|status| format!(" with {status}")),
        event.by.as_ref().map(|by| format!(" by {by}")),
        event.at.as_ref().map(|at| format!(" at {at}")),
        event.reason.as_ref().map(|reason| format!(": {reason}")),
    ];
    let line: String = parts.into_iter().flatten().collect();
    let heading = if event.is_change {
        "changed"
    } else {
        "attempted"
    };
    (heading, Some(harmless(&line)))
}

fn span(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
