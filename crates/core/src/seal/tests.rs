use std::sync::Arc;

use super::*;
use crate::model::{Response, State, Token};

const ID: RecordId = RecordId([7; 32]);

fn sealer(mode: &str, key_ids: &[&str]) -> Sealer {
    let keys: Vec<_> = key_ids
        .iter()
        .map(|id| serde_json::json!({"id": id, "env": id}))
        .collect();
    let config = serde_json::json!({"protection": {"mode": mode, "keys": keys}}).to_string();
    Sealer::new(&Config::parse(config.as_bytes()).unwrap(), &|name| {
        Some(name.repeat(64))
    })
    .unwrap()
}

fn record() -> Record {
    Record {
        fingerprint: [2; 32],
        started_at: 1_700_000_000_000,
        response: Some(Response {
            status: 201,
            headers: [("link", &b"\xE9"[..])].into_iter().collect(),
            body: Arc::new(b"card 4242".to_vec()),
            ..Response::default()
        }),
        ..Record::blank(State::Completed, Token([1; 16]), 86_400_000)
    }
}

fn sealed(sealer: &Sealer) -> Vec<u8> {
    sealer
        .seal(&ID, &record(), &mut Random::from_seed([0; 32]))
        .unwrap()
}

#[test]
fn only_encryption_hides_the_body_and_every_mode_reads_back() {
    for mode in ["none", "sign", "encrypt"] {
        let sealer = sealer(mode, &["a"]);
        let bytes = sealed(&sealer);
        assert_eq!(
            memchr::memmem::find(&bytes, b"4242").is_none(),
            mode == "encrypt"
        );
        assert_eq!(sealer.open(&ID, bytes), Ok(record()));
    }
}

#[test]
fn a_protected_record_cannot_be_altered_cut_or_moved() {
    for mode in ["sign", "encrypt"] {
        let sealer = sealer(mode, &["a"]);
        let bytes = sealed(&sealer);
        for at in 0..bytes.len() {
            assert!(sealer.open(&ID, bytes[..at].to_vec()).is_err());
            for bit in 0..8 {
                let mut altered = bytes.clone();
                altered[at] ^= 1 << bit;
                assert!(
                    sealer.open(&ID, altered).is_err(),
                    "{mode}: byte {at}, bit {bit}"
                );
            }
        }
        assert_eq!(
            sealer.open(&RecordId([8; 32]), bytes),
            Err(Unreadable::Altered)
        );
    }
}

#[test]
fn any_listed_key_reads_and_no_other() {
    let bytes = sealed(&sealer("encrypt", &["a"]));
    assert_eq!(
        sealer("none", &["b", "a"]).open(&ID, bytes.clone()),
        Ok(record())
    );
    assert_eq!(
        sealer("encrypt", &["b"]).open(&ID, bytes),
        Err(Unreadable::UnknownKey)
    );
    let plain = sealed(&sealer("none", &[]));
    assert_eq!(
        sealer("sign", &["a"]).open(&ID, plain),
        Err(Unreadable::Unprotected)
    );
}
