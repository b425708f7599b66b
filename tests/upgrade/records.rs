//! The built module acts on the released one's records, in each format, state and protection.

use futures_util::future::join_all;
use serde_json::json;

use crate::fleet::{Fleet, operation};
use crate::support::{Envoy, Gate, Pending, Reply, Upstream, noise, wait_until};

const MAX_RESPONSE_SIZE: usize = 4096;
const SECRET: &str = "4242-4242-4242-4242";

async fn fleet(protection: Option<&str>, format: u8) -> Fleet {
    let keys = json!([{"id": "a", "env": "RECORD_KEY"}]);
    let settings = json!({
        "send_ids": format == 2,
        "protection": protection.map(|mode| json!({"mode": mode, "keys": keys})),
        "max_response_size": MAX_RESPONSE_SIZE,
        "routes": [{"match": {"path": "/rerun/{id}"}, "on_unknown_outcome": "rerun"}],
    });
    Fleet::start(|config| {
        config
            .env("RECORD_KEY", &"a1".repeat(32))
            .settings(settings)
    })
    .await
}

async fn assert_every_state_is_read(protection: Option<&str>) {
    for format in [1, 2] {
        let fleet = fleet(protection, format).await;
        let (service, redis) = (&fleet.stack.upstream, fleet.stack.redis());
        let [first, other] = fleet.envoys();
        a_running_key_is_refused_and_then_replayed(service, first, other).await;
        let record: Vec<u8> = redis.command(&["GET", &redis.keys()[0]]);
        let shows_secret = memchr::memmem::find(&record, SECRET.as_bytes()).is_some();
        assert_eq!(
            (record[0], shows_secret),
            (format, protection != Some("encrypt"))
        );

        an_unknown_outcome_is_never_run_again(service, first, other).await;
        an_unknown_outcome_is_taken_over_under_rerun(service, first, other).await;
        a_released_key_runs_once_more(service, first, other).await;
        a_response_that_was_not_kept_is_not_run_again(service, first, other).await;
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn plain_records_are_read_in_every_state() {
    assert_every_state_is_read(None).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn signed_records_are_read_in_every_state() {
    assert_every_state_is_read(Some("sign")).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn encrypted_records_are_read_in_every_state() {
    assert_every_state_is_read(Some("encrypt")).await;
}

/// The release hashed a long body by SHA-256, and today's module does by BLAKE3.
#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_long_bodys_record_still_matches_its_retry_and_no_other_request() {
    let fleet = fleet(None, 2).await;
    let ([released, built], (path, request)) = (fleet.envoys(), operation(""));
    let [request, changed] = [b'a', b'b'].map(|byte| request.clone().body(vec![byte; 100_000]));
    let first = released.send(&request).await;
    built
        .send(&request)
        .await
        .assert_replay_of(first.assert_fresh(201));
    built.send(&changed).await.assert_problem(422, "key-reused");
    assert_eq!(fleet.stack.upstream.runs(&path), 1);
}

async fn a_running_key_is_refused_and_then_replayed(
    service: &Upstream,
    first: &Envoy,
    other: &Envoy,
) {
    let ((path, request), gate) = (operation(""), Gate::default());
    let changed = request.clone().body("changed");
    let reply = Reply::status(201)
        .header("location", "/orders/7")
        .header("x-note", b"caf\xe9")
        .wait(&gate)
        .body([SECRET.as_bytes(), &noise(1000)].concat());
    service.on(&path, reply);
    let running = request.begin(first.port);
    service.wait_for(&path, 1).await;
    let retry = other.send(&request).await;
    retry.assert_problem(409, "in-progress");
    other.send(&changed).await.assert_problem(422, "key-reused");

    gate.open();
    let response = running.response().await;
    let retry = other.send(&request).await;
    retry.assert_replay_of(response.assert_fresh(201));
    other.send(&changed).await.assert_problem(422, "key-reused");
    assert_eq!(service.runs(&path), 1);
}

async fn an_unknown_outcome_is_never_run_again(service: &Upstream, first: &Envoy, other: &Envoy) {
    for (reply, status) in [(Reply::status(201).reset(), 503), (Reply::status(504), 504)] {
        let (path, request) = operation("");
        service.once(&path, reply);
        first.send(&request).await.assert_fresh(status);
        let retry = request.send_until_settled(other.port).await;
        retry.assert_problem(502, "outcome-unknown");
        assert_eq!(service.runs(&path), 1);
    }
}

async fn an_unknown_outcome_is_taken_over_under_rerun(
    service: &Upstream,
    first: &Envoy,
    other: &Envoy,
) {
    let (path, request) = operation("/rerun");
    service.once(&path, Reply::status(201).reset());
    first.send(&request).await.assert_fresh(503);
    let rerun = request.send_until_settled(other.port).await;
    let retry = other.send(&request).await;
    retry.assert_replay_of(rerun.assert_fresh(201));
    let runs = service.seen(&path);
    let attempts = runs.iter().map(|run| run.header("idempotency-attempt"));
    assert_eq!(attempts.collect::<Vec<_>>(), [None, Some("2")]);
}

async fn a_released_key_runs_once_more(service: &Upstream, first: &Envoy, other: &Envoy) {
    let (path, request) = operation("");
    service.once(&path, Reply::status(429));
    first.send(&request).await.assert_fresh(429);
    let second = request.send_until_settled(other.port).await;
    let retry = other.send(&request).await;
    retry.assert_replay_of(second.assert_fresh(201));
    assert_eq!(service.runs(&path), 2);
}

async fn a_response_that_was_not_kept_is_not_run_again(
    service: &Upstream,
    first: &Envoy,
    other: &Envoy,
) {
    let (path, request) = operation("");
    service.once(&path, Reply::status(201).body(noise(MAX_RESPONSE_SIZE + 1)));
    first.send(&request).await.assert_fresh(201);
    let retry = request.send_until_settled(other.port).await;
    retry.assert_problem(410, "response-not-kept");
    assert_eq!(service.runs(&path), 1);
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn copies_that_race_across_both_modules_run_once() {
    const COPIES: usize = 20;
    let fleet = fleet(None, 2).await;
    let service = &fleet.stack.upstream;
    let [released, built] = fleet.envoys();
    // Each module in turn gets the first copy, and so usually the key.
    for (first, other) in [(released, built), (built, released)].repeat(5) {
        let ((path, request), gate) = (operation(""), Gate::default());
        service.on(&path, Reply::status(201).wait(&gate).body(path.clone()));
        let ports = [first.port, other.port].repeat(COPIES / 2);
        let copies: Vec<_> = ports.into_iter().map(|port| request.begin(port)).collect();
        wait_until("every copy to be answered or to run", || {
            let answered = copies.iter().filter(|copy| copy.is_finished()).count();
            answered + service.runs(&path) >= COPIES
        })
        .await;
        gate.open();

        let responses = join_all(copies.into_iter().map(Pending::response)).await;
        let (ran, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|it| it.status == 201);
        assert_eq!((ran.len(), service.runs(&path)), (1, 1));
        for response in refused {
            let code = response.code().unwrap();
            assert!(
                ["in-progress", "record-unreadable"].contains(&&*code),
                "{code}"
            );
        }
        built.send(&request).await.assert_replay_of(ran[0]);
    }
}
