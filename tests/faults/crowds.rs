//! Hundreds of requests that become answerable in one turn of Envoy's loop.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;

use crate::held::{Held, with_routes};
use crate::standard::operation;
use crate::support::{Gate, Raw, Reply, Request, Setup, Stack, eventually, noise};

const LARGE: usize = 12 << 20;
/// A VM has 1 GiB.
const MORE_THAN_A_VM_HOLDS: usize = (1 << 30) / LARGE + 5;

async fn start(setup: Setup) -> Stack {
    let settings = json!({"lease": "5m", "max_response_size": LARGE, "memory_budget": "64MiB"});
    setup
        .start(|config| with_routes(config.store_timeout(50.0)).settings(settings))
        .await
}

/// Sends a keyed POST with no body to each path while Envoy is stopped.
async fn send_at_once(stack: &Stack, paths: &[String]) -> Vec<Raw> {
    let mut clients = Vec::new();
    for _ in paths {
        clients.push(Raw::connect(stack.envoy.port).await);
    }
    let connections = "http.public.downstream_cx_active";
    let count = paths.len() as u64;
    stack.envoy.wait_for_stat(connections, count).await;
    stack.envoy.process.pause();
    for (client, path) in clients.iter_mut().zip(paths) {
        let head = format!("POST {path} HTTP/1.1\r\nHost: api.test\r\nIdempotency-Key: {path}");
        client.write(head + "\r\nContent-Length: 0\r\n\r\n").await;
    }
    stack.envoy.process.resume();
    clients
}

async fn waiters_are_all_answered(stack: &Stack) {
    const WAITERS: usize = 800;
    let mut held = Held::start(stack, "/wait").await;
    let waiters = (0..WAITERS).map(|_| held.request.begin(stack.envoy.port));
    let waiters: Vec<_> = waiters.collect();
    stack.envoy.wait_for_metric("waited", WAITERS as u64).await;
    let first = held.finish().await;
    for waiter in waiters {
        waiter.response().await.assert_replay_of(&first);
    }
    assert_eq!(stack.upstream.runs(&held.path), 1);
}

async fn inline_requests_are_all_resumed(stack: &Stack) {
    let paths: Vec<_> = (0..500).map(|_| operation("/inline").0).collect();
    for (mut client, path) in send_at_once(stack, &paths).await.into_iter().zip(&paths) {
        client.response().await.assert_fresh(201);
        assert_eq!(stack.upstream.runs(path), 1);
    }
}

async fn replays_are_all_answered(stack: &Stack, count: usize, size: usize) {
    let (path, _) = operation("");
    let reply = Reply::status(201).body(noise(size));
    stack.upstream.on(&path, reply);
    let first = stack.send(&Request::post(&path).key(&path)).await;
    for mut client in send_at_once(stack, &vec![path; count]).await {
        client.response().await.assert_replay_of(&first);
    }
}

async fn crowds(setup: Setup) {
    let stack = start(setup).await;
    waiters_are_all_answered(&stack).await;
    inline_requests_are_all_resumed(&stack).await;
    replays_are_all_answered(&stack, 500, 100_000).await;
    stack.envoy.wait_until_idle().await;
}

#[tokio::test]
async fn hundreds_are_answered_at_once_from_redis() {
    crowds(Setup::REDIS).await;
}

#[tokio::test]
async fn hundreds_are_answered_at_once_from_the_memory_store() {
    crowds(Setup::MEMORY).await;
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn large_replays_asked_for_together_are_all_delivered() {
    let stack = start(Setup::MEMORY).await;
    // Envoy's loop takes more events in a turn only after it has met a crowd.
    replays_are_all_answered(&stack, 500, 1).await;
    replays_are_all_answered(&stack, MORE_THAN_A_VM_HOLDS, LARGE).await;
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn large_responses_that_end_together_are_all_delivered() {
    let stack = start(Setup::MEMORY).await;
    let (body, gate) = (Bytes::from(noise(LARGE)), Gate::default());
    let reply = Reply::status(201).chunk(body.clone()).wait(&gate);
    stack.upstream.handle(move |_| reply.clone());
    let paths: Vec<_> = (0..MORE_THAN_A_VM_HOLDS).map(|_| operation("").0).collect();
    let clients = send_at_once(&stack, &paths).await;
    eventually("all but the ends to reach Envoy", async || {
        let received = "cluster.idempotency_origin.upstream_cx_rx_bytes_total";
        let sent = (paths.len() * LARGE) as u64;
        (stack.envoy.stat(received).await >= sent).then_some(())
    })
    .await;
    stack.envoy.process.pause();
    gate.open();
    tokio::time::sleep(Duration::from_millis(200)).await;
    stack.envoy.process.resume();
    for mut client in clients {
        assert!(client.response().await.assert_fresh(201).body == body);
    }
}
