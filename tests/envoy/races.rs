//! Many copies of one request at once.

use std::time::Duration;

use futures_util::future::join_all;

use crate::standard::operation;
use crate::support::{Envoy, Fault, Gate, Pending, Reply, Response, Setup, Upstream, wait_until};

const COPIES: usize = 50;

pub async fn fifty_copies_across_two_envoys_run_once(setup: Setup) {
    let stack = setup.start(|config| config.patient().workers(2)).await;
    let second = stack.config.start().await;
    let envoys = [&stack.envoy, &second];
    race(&stack.upstream, &envoys).await;

    // A quick store hides a filter that lets the headers go before its claim is answered.
    stack
        .redis()
        .fault(Fault::DelayReplies(Duration::from_millis(50)));
    race(&stack.upstream, &envoys).await;

    // Different keys share batches, and each must get its own reply, from whichever shard.
    let requests: Vec<_> = (0..COPIES).map(|_| operation("").1).collect();
    let firsts = join_all(requests.iter().map(|request| stack.send(request))).await;
    let retries = join_all(requests.iter().map(|request| second.send(request))).await;
    for (first, retry) in firsts.iter().zip(retries) {
        retry.assert_replay_of(first.assert_fresh(201));
    }
    assert!(
        stack
            .redis()
            .nodes
            .iter()
            .all(|node| !node.keys().is_empty())
    );
}

#[support::tag(slow)]
#[tokio::test]
async fn fifty_copies_across_the_workers_of_one_envoy_run_once() {
    for setup in [Setup::MEMORY, Setup::MEMORY.inline()] {
        let stack = setup.start(|config| config.workers(2)).await;
        race(&stack.upstream, &[&stack.envoy]).await;
    }
}

async fn race(upstream: &Upstream, envoys: &[&Envoy]) {
    for _ in 0..3 {
        race_against_a_held_request(upstream, envoys).await;
        race_against_a_quick_request(upstream, envoys).await;
    }
    for envoy in envoys {
        for worker in 0..2 {
            let stat = format!(
                "listener.127.0.0.1_{}.worker_{worker}.downstream_cx_total",
                envoy.port
            );
            assert!(envoy.stat(&stat).await > 1, "worker {worker} took no part");
        }
    }
}

async fn race_against_a_held_request(upstream: &Upstream, envoys: &[&Envoy]) {
    let (path, request) = operation("");
    let changed = request.clone().body("changed");
    let gate = Gate::default();
    upstream.on(&path, Reply::status(201).wait(&gate).body(path.clone()));
    let ports = envoys.iter().map(|envoy| envoy.port).cycle().take(COPIES);
    let copies: Vec<_> = ports.map(|port| request.begin(port)).collect();

    let answered = || copies.iter().filter(|copy| copy.is_finished()).count();
    wait_until("every copy to be answered or to run", || {
        answered() + upstream.runs(&path) >= COPIES
    })
    .await;
    for envoy in envoys {
        envoy.send(&changed).await.assert_problem(422, "key-reused");
    }
    gate.open();

    let responses = join_all(copies.into_iter().map(Pending::response)).await;
    assert_eq!(upstream.runs(&path), 1);
    let first = the_one_that_ran(&responses);
    assert_eq!(
        responses
            .iter()
            .filter(|response| response.status == 409)
            .count(),
        COPIES - 1
    );
    for envoy in envoys {
        envoy.send(&request).await.assert_replay_of(first);
        envoy.send(&changed).await.assert_problem(422, "key-reused");
    }
}

/// Here the first request completes while others are still claiming.
async fn race_against_a_quick_request(upstream: &Upstream, envoys: &[&Envoy]) {
    let (path, request) = operation("");
    let responses = join_all(
        envoys
            .iter()
            .cycle()
            .take(COPIES)
            .map(|envoy| envoy.send(&request)),
    )
    .await;
    assert_eq!(upstream.runs(&path), 1);
    the_one_that_ran(&responses);
}

/// Asserts that every other response is its replay or `in-progress`.
fn the_one_that_ran(responses: &[Response]) -> &Response {
    let (fresh, others): (Vec<_>, Vec<_>) = responses
        .iter()
        .partition(|response| response.status == 201 && !response.replayed());
    assert_eq!(fresh.len(), 1, "{responses:?}");
    for other in others {
        if other.replayed() {
            other.assert_replay_of(fresh[0]);
        } else {
            other.assert_problem(409, "in-progress");
        }
    }
    fresh[0]
}
