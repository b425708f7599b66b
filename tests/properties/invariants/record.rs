use std::sync::LazyLock;

use idempotency_core::config::Config;
use idempotency_core::model::{Format, Record, RecordId};
use idempotency_core::seal::{Random, Sealer, SeedableRng};

pub const ID: RecordId = RecordId([7; 32]);

/// Plain, signing and encrypting.
pub static SEALERS: LazyLock<[Sealer; 3]> = LazyLock::new(|| {
    ["none", "sign", "encrypt"].map(|mode| {
        let text =
            format!(r#"{{"protection":{{"mode":"{mode}","keys":[{{"id":"k","env":"K"}}]}}}}"#);
        Sealer::new(&Config::parse(text.as_bytes()).unwrap(), &|_| {
            Some("5a".repeat(32))
        })
        .unwrap()
    })
});

pub fn seal(sealer: &Sealer, record: &Record) -> Vec<u8> {
    sealer
        .seal(&ID, record, &mut Random::from_seed([0; 32]))
        .unwrap()
}

/// Whatever opens is no larger than its bytes, and survives being sealed again in every mode.
pub fn check(data: &[u8]) {
    let Ok(mut record) = SEALERS[0].open(&ID, data.to_vec()) else {
        assert!(
            SEALERS
                .iter()
                .all(|sealer| sealer.open(&ID, data.to_vec()).is_err())
        );
        return;
    };
    if let Some(response) = &mut record.response {
        assert!(response.body.len() + 2 * response.headers.iter().len() < data.len());
        response.headers = response.replayable_headers().collect();
        response.trailers = response.storable_trailers().collect();
    }
    record.format = Format::WRITTEN;
    for sealer in &*SEALERS {
        assert_eq!(
            sealer.open(&ID, seal(sealer, &record)).as_ref(),
            Ok(&record)
        );
    }
}
