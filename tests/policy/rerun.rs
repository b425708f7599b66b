//! The `rerun` policies, and what the service is told about a second run.

use serde_json::json;

use crate::site::{Site, under};
use crate::support::{Config, Reply, Setup, Stack};

fn configure(config: Config) -> Config {
    config.patient().settings(json!({
        "on_unknown_outcome": "rerun",
        "on_oversized_response": "rerun",
        "max_response_size": 100,
        "routes": [
            under("/inline", json!({"forward": null})),
            under("/short-lease", json!({"lease": "2s"})),
            {"match": {"host": "strict.test"}, "on_unknown_outcome": "refuse", "fingerprint_ignore": ["host"]},
            under("/any-host", json!({"fingerprint_ignore": ["host"]})),
        ],
    }))
}

/// Each run's `Idempotency-Attempt`, or "-".
fn attempts(stack: &Stack, path: &str) -> Vec<String> {
    let runs = stack.upstream.seen(path);
    let attempts = runs.iter().map(|run| {
        assert!(run.headers.get_all("idempotency-attempt").iter().count() <= 1);
        run.header("idempotency-attempt").unwrap_or("-").into()
    });
    attempts.collect()
}

#[tokio::test]
async fn each_run_after_an_unknown_outcome_is_numbered_whatever_the_client_says() {
    let stack = Setup::REDIS.shared(configure).await;
    for prefix in ["", "/inline"] {
        let site = Site::public(&stack, prefix);
        let (path, request) = site.operation();
        let request = request.header("idempotency-attempt", "9");
        stack.upstream.once(&path, Reply::status(201).reset());
        stack.upstream.once(&path, Reply::status(504));
        for status in [503, 504] {
            assert_eq!(request.send_until_settled(site.port).await.status, status);
        }
        let third = request.send_until_settled(site.port).await;
        let replay = site.send(&request).await;
        replay.assert_replay_of(third.assert_fresh(201));
        assert_eq!(attempts(&stack, &path), ["-", "2", "3"], "{prefix}");
    }
}

#[tokio::test]
async fn releasing_a_rerun_restores_the_unknown_record() {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, "/any-host");
    let (path, request) = site.operation();
    for status in [504, 500] {
        stack.upstream.once(&path, Reply::status(status));
        site.send(&request).await.assert_fresh(status);
    }
    let strict = request.clone().host("strict.test");
    assert_eq!(site.outcome(&strict).await, "502 outcome-unknown");
    let changed = request.clone().body("changed");
    assert_eq!(site.outcome(&changed).await, "422 key-reused");
    site.send(&request).await.assert_fresh(201);
    assert_eq!(attempts(&stack, &path), ["-", "2", "2"]);
}

#[tokio::test]
async fn a_run_after_a_plain_release_is_a_first_run() {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, "");
    let (path, request) = site.operation();
    site.after_reply(&path, &request, Reply::status(500)).await;
    assert_eq!(attempts(&stack, &path), ["-", "-"]);
}

#[tokio::test]
async fn a_rerun_after_an_oversized_response_holds_the_key_like_any_run() {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, "");
    let (path, request) = site.operation();
    let large = Reply::status(201).body(vec![b'x'; 101]);
    stack.upstream.once(&path, large);
    assert_eq!(site.send(&request).await.body.len(), 101);
    let (gate, second) = site.hold(&path, &request, 201).await;
    assert_eq!(site.outcome(&request).await, "409 in-progress");
    gate.open();
    let second = second.response().await;
    site.send(&request).await.assert_replay_of(&second);
    assert_eq!(attempts(&stack, &path), ["-", "2"]);
}

#[tokio::test]
async fn a_stalled_owner_cannot_touch_its_successors_record() {
    let stack = Setup::REDIS.start(configure).await;
    let successor = stack.config.start().await;
    let site = Site::public(&stack, "/short-lease");
    let (path, request) = site.operation();
    let (gate, stalled) = site.hold(&path, &request, 201).await;
    stack.envoy.process.pause();
    let second = request.send_until_settled(successor.port).await;
    let key = &stack.redis().keys()[0];
    let record: Vec<u8> = stack.redis().command(&["GET", key]);

    stack.envoy.process.resume();
    gate.open();
    assert_eq!(stalled.response().await.text(), "first");
    stack.envoy.wait_for_metric("lease_lost", 1).await;
    assert_eq!(stack.redis().command::<Vec<u8>>(&["GET", key]), record);
    site.send(&request).await.assert_replay_of(&second);
    assert_eq!(attempts(&stack, &path), ["-", "2"]);
}
