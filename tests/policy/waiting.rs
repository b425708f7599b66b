//! `on_concurrent: "wait"`.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::site::{Site, outcome, under};
use crate::support::{Config, Envoy, Fault, Pending, Request, Response, Setup, Stack};

fn configure(config: Config) -> Config {
    config.patient().settings(json!({
        "on_concurrent": "wait",
        "max_wait": "5m",
        "routes": [
            under("/brief", json!({"max_wait": "500ms"})),
            under("/rerun", json!({"on_unknown_outcome": "rerun", "lease": "2s"})),
            under("/open", json!({"fail_open": true})),
        ],
    }))
}

/// Returns once Envoy holds them all.
async fn line_up(envoy: &Envoy, request: &Request, count: usize) -> Vec<Pending> {
    let waited = envoy.metric("waited").await + count as u64;
    let waiters = (0..count).map(|_| request.begin(envoy.port)).collect();
    envoy.wait_for_metric("waited", waited).await;
    waiters
}

async fn responses(waiters: Vec<Pending>) -> Vec<Response> {
    join_all(waiters.into_iter().map(Pending::response)).await
}

fn assert_one_ran_for_all(responses: &[Response]) {
    let (ran, others): (Vec<_>, Vec<_>) = responses.iter().partition(|it| outcome(it) == "ran");
    assert_eq!(ran.len(), 1, "{responses:?}");
    for other in others {
        other.assert_replay_of(ran[0].assert_fresh(201));
    }
}

/// Holds a first request that will end with `status`, with ten waiters on each Envoy.
async fn wait_behind(stack: &Stack, envoys: &[&Envoy], prefix: &str, status: u16) -> Ended {
    let site = Site::public(stack, prefix);
    let (path, request) = site.operation();
    let (gate, first) = site.hold(&path, &request, status).await;
    let mut waiters = Vec::new();
    for envoy in envoys {
        waiters.extend(line_up(envoy, &request, 10).await);
    }
    assert!(!waiters.iter().any(Pending::is_finished));
    gate.open();
    Ended {
        first: first.response().await,
        waiters: responses(waiters).await,
        runs: stack.upstream.runs(&path),
    }
}

struct Ended {
    first: Response,
    waiters: Vec<Response>,
    runs: usize,
}

async fn waiters_follow_the_first_request(stack: &Stack, envoys: &[&Envoy]) {
    let stored = wait_behind(stack, envoys, "", 201).await;
    for waiter in &stored.waiters {
        waiter.assert_replay_of(&stored.first);
    }
    assert_eq!(stored.runs, 1);

    let released = wait_behind(stack, envoys, "", 500).await;
    assert_one_ran_for_all(&released.waiters);
    assert_eq!((released.first.status, released.runs), (500, 2));

    let unknown = wait_behind(stack, envoys, "", 504).await;
    for waiter in &unknown.waiters {
        waiter.assert_problem(502, "outcome-unknown");
    }
    assert_eq!(unknown.runs, 1);

    let rerun = wait_behind(stack, envoys, "/rerun", 504).await;
    assert_one_ran_for_all(&rerun.waiters);
    assert_eq!(rerun.runs, 2);
}

#[support::tag(slow)]
#[tokio::test]
async fn waiters_on_two_envoys_follow_the_first_request() {
    let stack = Setup::REDIS.start(|it| configure(it).workers(2)).await;
    let other = stack.config.start().await;
    waiters_follow_the_first_request(&stack, &[&stack.envoy, &other]).await;
}

#[support::tag(slow)]
#[tokio::test]
async fn inline_waiters_on_the_memory_store_follow_the_first_request() {
    let setup = Setup::MEMORY.inline();
    let stack = setup.start(|it| configure(it).workers(2)).await;
    waiters_follow_the_first_request(&stack, &[&stack.envoy]).await;
}

#[tokio::test]
async fn one_waiter_takes_over_from_a_killed_envoy_under_rerun() {
    let stack = Setup::REDIS.start(configure).await;
    let other = stack.config.start().await;
    let site = Site::public(&stack, "/rerun");
    let (path, request) = site.operation();
    let _held = site.hold(&path, &request, 201).await;
    let waiters = line_up(&other, &request, 10).await;
    stack.envoy.process.kill();

    assert_one_ran_for_all(&responses(waiters).await);
    let seen = stack.upstream.seen(&path);
    assert_eq!(seen.len(), 2);
    assert_eq!(seen[1].header("idempotency-attempt"), Some("2"));
}

#[tokio::test]
async fn a_changed_request_does_not_wait_and_a_wait_ends_at_max_wait() {
    let stack = Setup::MEMORY.start(configure).await;
    let site = Site::public(&stack, "");
    let (path, request) = site.operation();
    let _held = site.hold(&path, &request, 201).await;
    let _waiter = line_up(&stack.envoy, &request, 1).await;
    let changed = site.outcome(&request.body("changed")).await;
    assert_eq!(changed, "422 key-reused");

    let site = Site::public(&stack, "/brief");
    let (path, request) = site.operation();
    let _held = site.hold(&path, &request, 201).await;
    let start = Instant::now();
    let refused = site.send(&request).await;
    refused.assert_problem(409, "in-progress");
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert!(start.elapsed() >= Duration::from_millis(450));
}

/// Commands that Envoy has sent to Redis.
fn store_calls(stack: &Stack) -> u64 {
    let calls = |name| stack.redis().nodes[0].counter("commandstats", name);
    calls("cmdstat_set") + calls("cmdstat_eval") + calls("cmdstat_evalsha")
}

#[tokio::test]
async fn store_traffic_does_not_grow_with_the_number_of_waiters() {
    const WAITERS: usize = 300;
    let stack = Setup::REDIS.start(configure).await;
    let site = Site::public(&stack, "");
    let (path, request) = site.operation();
    let (gate, first) = site.hold(&path, &request, 201).await;

    let (start, before) = (Instant::now(), store_calls(&stack));
    let waiters = line_up(&stack.envoy, &request, WAITERS).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    gate.open();
    let first = first.response().await;
    for waiter in responses(waiters).await {
        waiter.assert_replay_of(&first);
    }
    // One look every 50 ms serves them all. A slow machine only makes fewer.
    let calls = store_calls(&stack) - before;
    let most = 10 + start.elapsed().as_millis() as u64 / 45;
    assert!((2..=most).contains(&calls), "{calls} calls, over {most}");
}

#[tokio::test]
async fn waiters_that_hang_up_leave_nothing_behind() {
    let stack = Setup::REDIS.start(configure).await;
    let (envoy, site) = (&stack.envoy, Site::public(&stack, ""));
    let (path, request) = site.operation();
    let request = request.body(vec![b'x'; 10_000]);
    let (gate, first) = site.hold(&path, &request, 500).await;
    envoy.wait_for_metric("in_flight", 1).await;
    let held_for_one = envoy.metric("bytes_held").await;

    let waiters = line_up(envoy, &request, 20).await;
    envoy.wait_for_metric("in_flight", 21).await;
    assert!(envoy.metric("bytes_held").await >= 21 * 10_000);
    join_all(waiters.into_iter().map(Pending::hang_up)).await;
    envoy.wait_for_metric("in_flight", 1).await;
    envoy.wait_for_metric("bytes_held", held_for_one).await;

    // The key is released now, so a waiter that lingered would run.
    gate.open();
    assert_eq!(first.response().await.status, 500);
    envoy.wait_until_idle().await;
    let calls = store_calls(&stack);
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(store_calls(&stack), calls);
    assert_eq!(stack.upstream.runs(&path), 1);
}

#[tokio::test]
async fn fail_open_never_runs_a_waiter_whose_key_is_in_use() {
    let stack = Setup::REDIS.start(configure).await;
    let site = Site::public(&stack, "/open");
    let (path, request) = site.operation();
    let _held = site.hold(&path, &request, 201).await;
    let waiters = line_up(&stack.envoy, &request, 5).await;
    stack.redis().fault(Fault::Disconnect);
    for waiter in responses(waiters).await {
        waiter.assert_problem(503, "store-unavailable");
    }
    assert_eq!(stack.upstream.runs(&path), 1);
}
