use idempotency_core::model::{
    Cause, Details, Event, Format, Happened, Holder, Record, RecordId, RunId, State, Text, Token,
};

use crate::format_2;

pub const FOLDER: &str = "format-3";

/// Each record of format 2 with the new fields, the reservations, and one from a later version.
pub fn records() -> Vec<(&'static str, Record)> {
    let mut records = format_2::records();
    for (_, record) in &mut records {
        record.format = Format::Three;
        if record.stamp.state != State::Erased {
            add_fields(record.details_mut());
        }
    }
    let mut attempts = records[0].1.clone();
    attempts.details_mut().history = every_kind_of_attempt().collect();
    records.push(("attempts", attempts));

    let holder = Holder {
        record: Some(RecordId([3; 32])),
        named_by: Some([4; 16]),
        subject: Some([5; 16]),
    };
    let shared = holder.shared_with(&holder).unwrap();
    for (name, holder) in [("reservation", holder), ("shared-reservation", shared)] {
        records.push((name, holder.to_record(Token([9; 16]), 86_400_000)));
    }
    records.push(("later-version", from_a_later_version(records[1].1.clone())));
    records
}

fn add_fields(details: &mut Details) {
    details.scheme = Text::new(b"https");
    details.service = Text::new(b"payments");
    details.credentials = Some(*b"the credentials!");
    details.body_checksum = Some(0x0102_0300);
    (details.had_lookup, details.from_lookup) = (true, true);
    for cause in [Cause::Redirect, Cause::HangUp] {
        details.history.add(attempt(Happened::Unknown, Some(cause)));
    }
}

fn attempt(what: Happened, cause: Option<Cause>) -> Event {
    Event {
        status: Some(500),
        cause,
        ..Event::new(what, 1_700_000_200_789, Some(RunId(*b"0a1b2c3d4e5f6a7b")))
    }
}

fn every_kind_of_attempt() -> impl Iterator<Item = Event> {
    let causes = [
        Cause::Timeout,
        Cause::Reset,
        Cause::Status,
        Cause::LapsedLease,
    ];
    let unknown = causes.map(|cause| attempt(Happened::Unknown, Some(cause)));
    let others = [
        Happened::Freed,
        Happened::NotKept,
        Happened::Completed,
        Happened::Running,
    ];
    (unknown.into_iter()).chain(others.map(|what| attempt(what, None)))
}

fn from_a_later_version(mut record: Record) -> Record {
    let details = record.details_mut();
    details.fingerprint_algorithm = 1;
    details.later_fields = vec![(100, b"a later field".into()), (300, vec![0])];
    details.history.add(Event {
        later_fields: vec![(50, b"in an event".into())],
        ..attempt(Happened::Other(40), Some(Cause::Other(41)))
    });
    record
}
