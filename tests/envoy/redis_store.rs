//! What the filter keeps in Redis, and what it does without Redis.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::standard::{self, SHORT_TTL, operation};
use crate::support::{Fault, Gate, Raw, Redis, Reply, Request, Setup, Stack, eventually, noise};

const DAY_MS: i64 = 24 * 60 * 60 * 1000;

/// The id of the record that `request` has made, from the problem that a changed copy gets.
async fn record_id(stack: &Stack, request: &Request) -> String {
    let refusal = stack.send(&request.clone().body("changed")).await;
    refusal.assert_problem(422, "key-reused")["record"]
        .as_str()
        .unwrap()
        .into()
}

pub async fn a_record_is_one_expiring_key_without_secrets(setup: Setup) {
    let stack = standard::stack(setup).await;
    let (path, _) = operation("");
    let request = Request::post(&path)
        .key("SECRET-key")
        .header("authorization", "SECRET-token")
        .body("SECRET-body");
    let gate = Gate::default();
    stack.upstream.on(
        &path,
        Reply::status(201)
            .header("set-cookie", "id=SECRET")
            .wait(&gate)
            .body("paid"),
    );
    let first = request.begin(stack.envoy.port);
    stack.upstream.wait_for(&path, 1).await;
    let key = format!("idempotency:{}", record_id(&stack, &request).await);

    let assert_stored = |longest_life_ms: i64| {
        let life: i64 = stack.redis().command(&["PTTL", &key]);
        assert!(
            (DAY_MS - 60_000..=longest_life_ms).contains(&life),
            "{life}"
        );
        let record: Vec<u8> = stack.redis().command(&["GET", &key]);
        assert!(!String::from_utf8_lossy(&record).contains("SECRET"));
    };
    assert_stored(DAY_MS + 30_000);
    gate.open();
    first.response().await.assert_fresh(201);
    assert_stored(DAY_MS);
    assert!(!stack.envoy.log().contains("SECRET"));

    for key in stack.redis().keys() {
        let id = key
            .strip_prefix("idempotency:")
            .and_then(|id| hex::decode(id).ok());
        assert_eq!(id.map(|id| id.len()), Some(32), "{key}");
    }
}

pub async fn a_release_expires_with_the_ttl_and_an_unknown_outcome_a_lease_later(setup: Setup) {
    let stack = standard::stack(setup).await;
    let ttl_ms = SHORT_TTL.as_millis() as i64;
    // An unknown record expires a ttl after its lease would have.
    for (status, lives_ms) in [(500, 0..=ttl_ms), (504, ttl_ms + 1..=ttl_ms + 30_000)] {
        let (path, request) = operation("/short-ttl");
        let gate = Gate::default();
        stack.upstream.on(&path, Reply::status(status).wait(&gate));
        let first = request.begin(stack.envoy.port);
        stack.upstream.wait_for(&path, 1).await;
        let key = format!("idempotency:{}", record_id(&stack, &request).await);
        gate.open();
        first.response().await.assert_fresh(status);

        const GONE: i64 = -2;
        let life: i64 = stack.redis().command(&["PTTL", &key]);
        let life = if life == GONE { 0 } else { life };
        assert!(lives_ms.contains(&life), "{status}: {life}");
    }
}

pub async fn an_unreadable_record_is_never_taken_for_absent(setup: Setup) {
    let stack = standard::stack(setup).await;
    let (path, request) = operation("");
    stack.send(&request).await.assert_fresh(201);
    let key = format!("idempotency:{}", record_id(&stack, &request).await);
    let record: Vec<u8> = stack.redis().command(&["GET", &key]);

    for damaged in [b"", &b"not a record"[..], &record[..10], &[0xFF; 200]] {
        stack
            .redis()
            .command::<()>(&[b"SET", key.as_bytes(), damaged, b"KEEPTTL"]);
        let retry = stack.send(&request).await;
        retry.assert_problem(503, "record-unreadable");
        assert!(retry.header("retry-after").is_some());
        assert_eq!(stack.redis().command::<Vec<u8>>(&["GET", &key]), damaged);
    }
    assert_eq!(stack.upstream.runs(&path), 1);
}

/// One stack for three stages, since none can share it with another test.
pub async fn only_keyed_requests_depend_on_the_store(setup: Setup) {
    let routes = json!([{"match": {"path": "/open/{id}"}, "fail_open": true}]);
    let mut stack = setup
        .start(|config| {
            config
                .store_timeout(5.0)
                .settings(json!({"routes": routes}))
        })
        .await;
    unkeyed_requests_never_touch_the_store(&stack).await;
    fail_open_changes_nothing_while_the_store_answers(&stack).await;

    stack.redis().stop();
    let (path, request) = operation("");
    let (open_path, open) = operation("/open");
    let unkeyed = Request::post("/unkeyed");
    let mut responses =
        join_all([&request, &open, &unkeyed].map(|request| stack.send(request))).await;
    // A worker refuses a duplicate only while it runs the key.
    responses.push(stack.send(&open).await);
    responses[0].assert_problem(503, "store-unavailable");
    assert!(responses[0].header("retry-after").is_some());
    assert_eq!(stack.upstream.runs(&path), 0);
    for response in &responses[1..] {
        response.assert_fresh(201);
    }
    let bodies: Vec<_> = stack
        .upstream
        .seen(&open_path)
        .into_iter()
        .map(|seen| seen.body)
        .collect();
    assert_eq!(bodies, [r#"{"amount":2000}"#; 2]);
    assert_eq!(stack.envoy.metric("failed_open").await, 2);

    stack.redis.as_mut().unwrap().restart().await;
    let served =
        async || Some(stack.send(&request).await).filter(|response| response.status != 503);
    let first = eventually("the store to be used again", served).await;
    stack
        .send(&request)
        .await
        .assert_replay_of(first.assert_fresh(201));
    assert_eq!(stack.upstream.runs(&path), 1);
}

async fn unkeyed_requests_never_touch_the_store(stack: &Stack) {
    let piece = noise(1_000_000);
    let mut upload = Raw::post(stack.envoy.port, "/upload", &["Content-Length: 50000000"]).await;
    upload.write(&piece).await;
    stack.upstream.wait_for("/upload", 1).await;
    for _ in 1..50 {
        upload.write(&piece).await;
    }
    upload.response().await.assert_fresh(201);
    assert!(stack.upstream.seen("/upload")[0].body == piece.repeat(50));
    stack
        .send(&Request::get("/read").key("k"))
        .await
        .assert_fresh(201);
    assert!(!was_used(stack.redis()));

    stack.send(&operation("").1).await.assert_fresh(201);
    assert!(was_used(stack.redis()));
}

fn was_used(redis: &Redis) -> bool {
    redis.nodes.iter().any(|node| {
        let stats: String = node.command(&["INFO", "commandstats"]);
        ["cmdstat_set", "cmdstat_get", "cmdstat_eval"]
            .iter()
            .any(|name| stats.contains(name))
    })
}

async fn fail_open_changes_nothing_while_the_store_answers(stack: &Stack) {
    let (path, request) = operation("/open");
    let first = stack.send(&request).await;
    stack.send(&request).await.assert_replay_of(&first);

    let key = format!("idempotency:{}", record_id(stack, &request).await);
    stack.redis().command::<()>(&["SET", &key, "damaged"]);
    stack
        .send(&request)
        .await
        .assert_problem(503, "record-unreadable");
    // Redis answers the claim with an error here, but it is not down, and the key is taken.
    stack.redis().command::<()>(&["DEL", &key]);
    stack
        .redis()
        .command::<()>(&["LPUSH", &key, "another program's"]);
    stack
        .send(&request)
        .await
        .assert_problem(503, "record-unreadable");
    assert_eq!(stack.upstream.runs(&path), 1);
}

#[tokio::test]
async fn namespace_separates_services_and_store_timeout_bounds_the_wait() {
    let stack = Setup::REDIS.start(|config| config.patient()).await;
    let settings = json!({"namespace": "billing", "store_timeout": "3s"});
    let billing = stack.config.clone().settings(settings).start().await;

    let (_, request) = operation("");
    let first = stack.send(&request).await;
    let other = billing.send(&request).await;
    assert_ne!(first.assert_fresh(201).body, other.assert_fresh(201).body);
    stack.send(&request).await.assert_replay_of(&first);
    billing.send(&request).await.assert_replay_of(&other);
    let keys = stack.redis().keys();
    let namespaces: Vec<_> = keys
        .iter()
        .map(|key| key.split(':').next().unwrap())
        .collect();
    assert_eq!(namespaces, ["billing", "idempotency"]);

    stack
        .redis()
        .fault(Fault::DelayReplies(Duration::from_secs(5)));
    let started = Instant::now();
    let impatient = async { (billing.send(&request).await, started.elapsed()) };
    let (replay, (refusal, waited)) = tokio::join!(stack.send(&request), impatient);
    replay.assert_replay_of(&first);
    refusal.assert_problem(503, "store-unavailable");
    assert!(waited > Duration::from_secs(2), "gave up after {waited:?}");
}
