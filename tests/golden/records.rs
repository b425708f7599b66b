use std::fs;
use std::sync::Arc;

use idempotency_core::config::Config;
use idempotency_core::model::{Format, Record, RecordId, Response, Stamp, State, Token};
use idempotency_core::seal::{Random, Sealer, SeedableRng};
use serde_json::json;

use crate::{format_2, format_3};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");
const FORMAT_1: &str = "records";
const ID: RecordId = RecordId([7; 32]);
const PROTECTIONS: [(&str, &str); 3] = [
    ("plain", "none"),
    ("signed", "sign"),
    ("encrypted", "encrypt"),
];

/// Every name that a record holds as a number.
const COMMON_NAMES: &str = "content-type content-length content-encoding date server location etag \
    last-modified expires cache-control vary x-request-id x-powered-by \
    x-envoy-upstream-service-time x-envoy-decorator-operation \
    x-content-type-options x-frame-options x-xss-protection referrer-policy \
    content-security-policy strict-transport-security \
    access-control-allow-origin access-control-allow-credentials \
    access-control-expose-headers";

fn sealer(mode: &str) -> Sealer {
    let config = json!({"protection": {"mode": mode, "keys": [{"id": "k", "env": "K"}]}});
    let config = Config::parse(config.to_string().as_bytes()).unwrap();
    Sealer::new(&config, &|_| Some("5a".repeat(32))).unwrap()
}

pub fn format_1() -> Vec<(&'static str, Record)> {
    let record = |state, response| Record {
        format: Format::One,
        stamp: Stamp {
            state,
            token: Token(*b"0123456789abcdef"),
        },
        fingerprint: std::array::from_fn(|index| index as u8),
        attempt: 2,
        started_at: 1_700_000_000_123,
        ttl: 86_400_000,
        observed: false,
        response,
        details: Arc::default(),
    };
    let response = |status, headers: &[(&str, &[u8])], body| {
        Some(Response {
            status,
            headers: headers.iter().copied().collect(),
            body: Arc::new(body),
            ..Response::default()
        })
    };
    let headers: [(&str, &[u8]); 3] =
        [("link", b"<a>, <b>"), ("x-name", b"caf\xE9"), ("link", b"")];
    let common: Vec<_> = COMMON_NAMES
        .split(' ')
        .map(|name| (name, &b"1"[..]))
        .collect();
    vec![
        ("running", record(State::Running, None)),
        (
            "completed",
            record(
                State::Completed,
                response(201, &headers, (0..=255).collect()),
            ),
        ),
        (
            "common-names",
            record(State::Completed, response(200, &common, vec![])),
        ),
        (
            "observed",
            Record {
                observed: true,
                ..record(State::Completed, response(200, &[], vec![]))
            },
        ),
        (
            "not-kept",
            record(
                State::NotKept,
                response(201, &[("location", b"/orders/7")], vec![]),
            ),
        ),
        ("unknown", record(State::Unknown, None)),
        (
            "unknown-answered",
            record(State::Unknown, response(504, &[], vec![])),
        ),
        ("released", record(State::Released, None)),
    ]
}

fn formats() -> [(&'static str, Vec<(&'static str, Record)>); 3] {
    [
        (FORMAT_1, format_1()),
        (format_2::FOLDER, format_2::records()),
        (format_3::FOLDER, format_3::records()),
    ]
}

fn golden(folder: &str, name: &str, protection: &str) -> Vec<u8> {
    fs::read(format!("{ROOT}/{folder}/{name}.{protection}")).unwrap()
}

#[test]
fn every_golden_record_reads_back_whole() {
    for (folder, records) in formats() {
        for (protection, mode) in PROTECTIONS {
            for (name, record) in &records {
                assert_eq!(
                    sealer(mode)
                        .open(&ID, golden(folder, name, protection))
                        .as_ref(),
                    Ok(record),
                    "{folder}/{name}.{protection}"
                );
            }
        }
        assert_eq!(
            fs::read_dir(format!("{ROOT}/{folder}")).unwrap().count(),
            records.len() * PROTECTIONS.len()
        );
    }
}

/// During an upgrade, the old module reads what the new one writes.
#[test]
fn records_are_still_written_as_the_golden_ones() {
    for (protection, mode) in PROTECTIONS {
        for (name, record) in format_3::records() {
            let written = sealer(mode).seal(&ID, &record, &mut Random::from_seed([0; 32]));
            let expected = golden(format_3::FOLDER, name, protection);
            assert_eq!(written, Some(expected), "{name}.{protection}");
        }
    }
}

#[test]
fn a_record_of_an_earlier_format_loses_nothing_when_it_is_written_again() {
    let sealer = sealer("none");
    for (folder, records) in formats() {
        for (name, record) in records {
            let written = sealer.seal(&ID, &record, &mut Random::from_seed([0; 32]));
            let format = Format::Three;
            let read = sealer.open(&ID, written.unwrap());
            assert_eq!(read, Ok(Record { format, ..record }), "{folder}/{name}");
        }
    }
}

#[test]
fn a_change_keeps_what_a_later_version_wrote_and_erasing_does_not() {
    let sealer = sealer("none");
    let found = sealer.open(&ID, golden(format_3::FOLDER, "later-version", "plain"));
    let (found, token) = (found.unwrap(), Token([1; 16]));
    for (change, keeps) in [
        (found.clone().released(token, None), true),
        (found.clone().resolved(token, Response::not_found()), true),
        (found.erased(token, None), false),
    ] {
        let written = sealer.seal(&ID, &change.record, &mut Random::from_seed([0; 32]));
        for text in ["a later field", "in an event"] {
            let place = memchr::memmem::find(written.as_ref().unwrap(), text.as_bytes());
            assert_eq!(place.is_some(), keeps, "{text}");
        }
    }
}

#[test]
fn a_record_is_stored_under_its_namespace_and_id() {
    assert_eq!(
        ID.store_key("shop"),
        format!("shop:{}", "07".repeat(32)).into_bytes()
    );
}

#[test]
fn a_name_with_an_unknown_number_makes_a_record_unreadable() {
    let mut bytes = golden(FORMAT_1, "common-names", "plain");
    // The last name's number, its value's length and text, and the body's length.
    let number = bytes.len() - 4;
    assert_eq!(bytes[number], 23);
    bytes[number] = 24;
    assert!(sealer("none").open(&ID, bytes).is_err());
}
