//! Formats 1 and 2, which are read for ever. Their fields have no numbers, so the order of the
//! fields in these structs must never change.

use std::sync::Arc;

use serde::Deserialize;
use serde_bytes::Bytes;

use super::lines::{StoredLines, read_lines};
use crate::model::{
    Action, Details, Event, Format, KeyDigest, Record, Response, RunId, Stamp, Text,
};

/// Format 2 starts with these.
#[derive(Deserialize)]
struct StoredDetails<'a> {
    run: Option<[u8; 16]>,
    key: Option<[u8; 16]>,
    #[serde(borrow)]
    texts: [&'a Bytes; 6],
    unknown_with_left: u64,
    changes: Vec<StoredChange<'a>>,
}

#[derive(Deserialize)]
struct StoredChange<'a> {
    action: u8,
    #[serde(borrow)]
    by: &'a Bytes,
    at: u64,
    reason: &'a Bytes,
}

/// What follows the fingerprint.
#[derive(Deserialize)]
struct Payload<'a> {
    attempt: u32,
    started_at: u64,
    ttl: u64,
    observed: bool,
    #[serde(borrow)]
    response: Option<StoredResponse<'a>>,
}

#[derive(Deserialize)]
struct StoredResponse<'a> {
    status: u16,
    #[serde(borrow)]
    headers: StoredLines<'a>,
    body: &'a Bytes,
}

pub fn decode(format: Format, stamp: Stamp, bytes: &[u8]) -> Option<Record> {
    let (details, rest) = match format {
        Format::One => (Details::default(), bytes),
        _ => {
            let (stored, rest) = postcard::take_from_bytes(bytes).ok()?;
            (details(stored)?, rest)
        }
    };
    let (fingerprint, rest) = rest.split_first_chunk()?;
    let (payload, rest): (Payload, _) = postcard::take_from_bytes(rest).ok()?;
    let (trailers, rest): (StoredLines, _) = match format {
        Format::One => (Vec::new(), rest),
        _ => postcard::take_from_bytes(rest).ok()?,
    };
    let response = match payload.response {
        Some(stored) => Some(Response {
            status: stored.status,
            headers: read_lines(stored.headers)?,
            body: Arc::new(stored.body.to_vec()),
            trailers: read_lines(trailers)?,
        }),
        None if trailers.is_empty() => None,
        None => return None,
    };
    rest.is_empty().then(|| Record {
        format,
        stamp,
        fingerprint: *fingerprint,
        attempt: payload.attempt,
        started_at: payload.started_at,
        ttl: payload.ttl,
        observed: payload.observed,
        response,
        details: Arc::new(details),
    })
}

fn details(stored: StoredDetails) -> Option<Details> {
    let change = |change: &StoredChange| {
        let actions = [Action::Resolve, Action::Release, Action::Erase];
        let action = *actions.get(usize::from(change.action))?;
        Some(Event::change(action, change.at, change.by, change.reason))
    };
    let [method, host, path, route, request_id, label] = stored.texts.map(|text| Text::new(text));
    Some(Details {
        run: stored.run.map(RunId),
        key: stored.key.map(KeyDigest),
        method,
        host,
        path,
        route,
        request_id,
        label,
        unknown_with_left: stored.unknown_with_left,
        history: stored.changes.iter().map(change).collect::<Option<_>>()?,
        ..Details::default()
    })
}
