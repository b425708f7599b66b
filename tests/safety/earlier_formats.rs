//! The golden records of each released format, as Envoy finds them in Redis after an upgrade.

use idempotency_core::config::Config as Settings;
use idempotency_core::model::RecordId;
use idempotency_core::seal::Sealer;

use crate::support::{Request, Setup, repo_path};

#[tokio::test]
async fn golden_records_of_every_format_are_answered_as_their_state_says() {
    let stack = Setup::REDIS.start(|it| it.patient()).await;
    let request = Request::post("/pay").key("order-17").body("{}");
    stack.send(&request).await.assert_fresh(201);
    let key = stack.redis().keys().remove(0);
    let fingerprint = fingerprint_of(stack.redis().command(&["GET", &key]));
    let plant = |folder: &str, name: &str| {
        let mut record =
            std::fs::read(repo_path(&format!("tests/golden/{folder}/{name}.plain"))).unwrap();
        // The golden fingerprint is that of no request.
        let golden: Vec<u8> = (0..32).collect();
        let at = memchr::memmem::find(&record, &golden).unwrap();
        record[at..at + 32].copy_from_slice(&fingerprint);
        stack
            .redis()
            .command::<()>(&[b"SET", key.as_bytes(), &record, b"EX", b"600"]);
    };

    for folder in ["records", "format-2"] {
        plant(folder, "completed");
        // These formats have no digest of credentials.
        for request in [request.clone(), request.clone().header("x-auth-token", "b")] {
            let replay = stack.send(&request).await;
            assert_eq!((replay.status, replay.replayed()), (201, true), "{folder}");
            assert_eq!(replay.body, (0..=255).collect::<Vec<u8>>());
            assert_eq!(replay.header_lines("x-name"), [b"caf\xE9"]);
        }
        for (name, status, code) in [
            ("not-kept", 410, "response-not-kept"),
            ("unknown", 502, "outcome-unknown"),
        ] {
            plant(folder, name);
            stack.send(&request).await.assert_problem(status, code);
        }
    }
    assert_eq!(stack.upstream.runs("/pay"), 1);
    for folder in ["records", "format-2"] {
        plant(folder, "released");
        let first = stack.send(&request).await;
        stack
            .send(&request)
            .await
            .assert_replay_of(first.assert_fresh(201));
        assert_eq!(stack.redis().command::<Vec<u8>>(&["GET", &key])[0], 3);
    }
}

fn fingerprint_of(stored: Vec<u8>) -> [u8; 32] {
    let sealer = Sealer::new(&Settings::parse(b"{}").unwrap(), &|_| None).unwrap();
    let record = sealer.open(&RecordId([0; 32]), stored).unwrap();
    record.fingerprint
}
