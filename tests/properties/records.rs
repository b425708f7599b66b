//! Records and their sealing.

use std::sync::Arc;

use idempotency_core::model::{
    Action, Details, Event, Format, Record, RecordId, Response, RunId, Stamp, State, Text, Token,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::invariants::record::{ID, SEALERS, check, seal};
use crate::{bytes, damaged, seeded};

fn details() -> impl Strategy<Value = Arc<Details>> {
    let note = (bytes(300), any::<u64>())
        .prop_map(|(reason, at)| Event::change(Action::Release, at, b"", &reason));
    let parts = (any::<Option<[u8; 16]>>(), bytes(300), vec(note, 0..3));
    parts.prop_map(|(run, path, notes)| {
        Arc::new(Details {
            run: run.map(RunId),
            path: Text::new(&path),
            history: notes.into_iter().collect(),
            ..Details::default()
        })
    })
}

fn record() -> impl Strategy<Value = Record> {
    use State::*;
    let response = (
        200..600u16,
        vec(("x-[a-z]{1,5}", bytes(20)), 0..4),
        bytes(200),
    )
        .prop_map(|(status, headers, body)| Response {
            status,
            headers: headers.into_iter().collect(),
            body: Arc::new(body),
            ..Response::default()
        });
    let state = select(&[Running, Completed, NotKept, Unknown, Released][..]);
    (
        state,
        response,
        details(),
        any::<([u8; 16], [u8; 32], u32, u64, u64, bool, bool)>(),
    )
        .prop_map(
            |(
                state,
                response,
                details,
                (token, fingerprint, attempt, started_at, ttl, observed, answered),
            )| {
                let answered =
                    matches!(state, Completed | NotKept) || (state == Unknown && answered);
                Record {
                    format: Format::WRITTEN,
                    stamp: Stamp {
                        state,
                        token: Token(token),
                    },
                    fingerprint,
                    attempt,
                    started_at,
                    ttl,
                    observed,
                    response: answered.then_some(response),
                    details,
                }
            },
        )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_record_reads_back_whole_and_no_prefix_of_it_reads(record in record(), mode in 0..3usize, end: Index) {
        let (sealer, bytes) = (&SEALERS[mode], seal(&SEALERS[mode], &record));
        prop_assert!(sealer.open(&ID, bytes[..end.index(bytes.len())].into()).is_err());
        prop_assert!(sealer.open(&ID, [&bytes[..], b"\0"].concat()).is_err());
        prop_assert_eq!(sealer.open(&ID, bytes), Ok(record));
    }

    #[test]
    fn a_protected_record_cannot_be_altered_or_moved(record in record(), mode in 1..3usize, place: Index, flip in 1..=255u8) {
        let (sealer, mut bytes) = (&SEALERS[mode], seal(&SEALERS[mode], &record));
        prop_assert!(sealer.open(&RecordId([8; 32]), bytes.clone()).is_err());
        *place.get_mut(&mut bytes) ^= flip;
        prop_assert!(sealer.open(&ID, bytes).is_err());
    }

    #[test]
    fn damaged_records_are_read_safely(data in damaged((record(), 0..3usize).prop_map(|(record, mode)| seal(&SEALERS[mode], &record)))) {
        check(&data);
    }
}
