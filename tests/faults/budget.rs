//! `memory_budget` against many times as many bytes, judged by the gauge and by Envoy's own size.

use bytes::Bytes;
use serde_json::json;

use crate::held::when_served;
use crate::standard::operation;
use crate::support::{Gate, Raw, Reply, Request, Setup, Stack, eventually, noise, wait_until};

const MIB: u64 = 1 << 20;
const BUDGET: u64 = 32 * MIB;
const CLIENTS: usize = 500;
const BODY: usize = 1_000_000;

async fn start(setup: Setup) -> Stack {
    let settings = json!({"memory_budget": BUDGET, "body_timeout": "5m", "lease": "5m"});
    setup
        .start(|config| config.own_process().patient().settings(settings))
        .await
}

/// For the moment when the clients, together, have offered some 15 budgets.
async fn assert_full_but_serving(stack: &Stack, size_at_rest: u64) {
    let held = stack.envoy.metric("bytes_held").await;
    assert!((BUDGET / 2..=BUDGET).contains(&held), "{held} bytes held");
    let grown = stack.envoy.process.peak_rss() - size_at_rest;
    println!("Envoy grew by {} MiB", grown / MIB);
    assert!(grown < 5 * BUDGET, "Envoy grew by {} MiB", grown / MIB);
    let unkeyed = Request::post("/unkeyed").body(noise(BODY));
    stack.send(&unkeyed).await.assert_fresh(201);
}

async fn slow_uploads(setup: Setup) {
    let stack = start(setup).await;
    let size_at_rest = stack.envoy.process.rss();
    let body = noise(BODY);
    let (most, last) = body.split_at(BODY - 1);
    let mut uploads = Vec::new();
    for _ in 0..CLIENTS {
        let (path, _) = operation("");
        let lines = [
            &format!("Idempotency-Key: {path}")[..],
            &format!("Content-Length: {BODY}"),
        ];
        uploads.push((Raw::post(stack.envoy.port, &path, &lines).await, path));
    }
    // All are admitted before any has sent a byte, so Content-Length alone cannot save the filter.
    let envoy = &stack.envoy;
    envoy.wait_for_metric("in_flight", CLIENTS as u64).await;
    for piece in most.chunks(BODY / 8) {
        for (upload, _) in &mut uploads {
            // Envoy closes the connections of those that it has refused.
            upload.try_write(piece).await.ok();
        }
    }
    let admitted = eventually("the excess to be refused", async || {
        let reading = envoy.metric("in_flight").await;
        (reading <= BUDGET / BODY as u64).then_some(reading as usize)
    })
    .await;
    assert_full_but_serving(&stack, size_at_rest).await;
    assert_eq!(stack.upstream.total(), 1);

    let mut served = 0;
    for (upload, path) in &mut uploads {
        upload.try_write(last).await.ok();
        match upload.try_response().await {
            Ok(response) if response.status == 201 => {
                assert!(stack.upstream.seen(path)[0].body == body);
                served += 1;
            }
            Ok(response) => drop(response.assert_problem(503, "overloaded")),
            Err(_) => assert_eq!(stack.upstream.runs(path), 0),
        }
    }
    assert!((admitted / 2..=admitted).contains(&served), "{served}");
    assert_eq!(envoy.metric("overloaded").await, (CLIENTS - served) as u64);
    assert_eq!(stack.upstream.total(), 1 + served);
    envoy.wait_until_idle().await;
}

#[support::tag(slow)]
#[tokio::test]
async fn five_hundred_slow_uploads_stay_within_the_budget_detached() {
    slow_uploads(Setup::MEMORY).await;
}

#[support::tag(long)]
#[tokio::test]
async fn five_hundred_slow_uploads_stay_within_the_budget_inline() {
    slow_uploads(Setup::MEMORY.inline()).await;
}

/// Redis stops once every key is claimed, so each response that is kept stays in the filter.
async fn large_responses(setup: Setup) {
    let mut stack = start(setup).await;
    let size_at_rest = stack.envoy.process.rss();
    let body = Bytes::from(noise(BODY));
    let operations: Vec<_> = (0..CLIENTS).map(|_| operation("")).collect();
    let mut groups = Vec::new();
    for group in operations.chunks(20) {
        let gate = Gate::default();
        let reply = Reply::status(201).wait(&gate).body(body.clone());
        let begin = |(path, request): &(String, Request)| {
            stack.upstream.on(path, reply.clone());
            request.begin(stack.envoy.port)
        };
        groups.push((gate, group.iter().map(begin).collect::<Vec<_>>()));
    }
    wait_until("every request", || stack.upstream.total() == CLIENTS).await;

    stack.redis().stop();
    // Group by group, or Envoy's own buffers for bytes in transit would hide the filter's.
    for (gate, clients) in groups {
        gate.open();
        for client in clients {
            assert!(client.response().await.assert_fresh(201).body == body);
        }
    }
    assert_full_but_serving(&stack, size_at_rest).await;

    stack.redis.as_mut().unwrap().restart().await;
    stack.envoy.wait_until_idle().await;
    let mut kept = 0;
    for (_, request) in &operations {
        let retry = when_served(&stack.envoy, request).await;
        if retry.replayed() {
            assert!(retry.body == body);
            kept += 1;
        } else {
            retry.assert_problem(410, "response-not-kept");
        }
    }
    assert!((1..=BUDGET / BODY as u64).contains(&kept), "{kept} kept");
    assert_eq!(stack.upstream.total(), CLIENTS + 1);
}

#[support::tag(long)]
#[tokio::test]
async fn five_hundred_large_responses_stay_within_the_budget_detached() {
    large_responses(Setup::REDIS).await;
}

#[support::tag(long)]
#[tokio::test]
async fn five_hundred_large_responses_stay_within_the_budget_inline() {
    large_responses(Setup::REDIS.inline()).await;
}
