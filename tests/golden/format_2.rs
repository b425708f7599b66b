use std::sync::Arc;

use idempotency_core::model::key::Key;
use idempotency_core::model::{
    Action, Details, Event, Format, KeyDigest, Record, RunId, Text, Token,
};

use crate::records;

pub const FOLDER: &str = "format-2";

fn key_digest() -> KeyDigest {
    KeyDigest::of(
        &Key::from_header([&b"order-17"[..]].into_iter())
            .unwrap()
            .unwrap(),
    )
}

/// Each record of format 1 with details, and the state that only format 2 has.
pub fn records() -> Vec<(&'static str, Record)> {
    let change = |action| Event::change(action, 1_700_000_100_456, b"support", b"ticket 812");
    let details = Arc::new(Details {
        run: Some(RunId(*b"fedcba9876543210")),
        key: Some(key_digest()),
        method: Text::new(b"POST"),
        host: Text::new(b"api.test"),
        path: Text::new(&b"/long".repeat(60)),
        route: Text::new(b"pay"),
        request_id: Text::new(b"8d0f"),
        label: Text::new(b"caf\xE9"),
        unknown_with_left: 86_430_000,
        history: [Action::Resolve, Action::Release, Action::Erase]
            .into_iter()
            .map(change)
            .collect(),
        ..Details::default()
    });
    let mut records = records::format_1();
    for (name, record) in &mut records {
        (record.format, record.details) = (Format::Two, Arc::clone(&details));
        if let Some(response) = record.response.as_mut().filter(|_| *name == "completed") {
            response.trailers = [("grpc-status", "0")].into_iter().collect();
        }
    }
    let erased = records[1].1.clone().erased(Token([9; 16]), None);
    let format = Format::Two;
    records.push((
        "erased",
        Record {
            format,
            ..erased.record
        },
    ));
    records
}
