//! Single store calls that are lost, late or refused.

use std::time::Duration;

use tokio::time::sleep;

use crate::held::{Held, LEASE, MODES, when_served, with_routes, with_short_lease};
use crate::standard::operation;
use crate::support::{Config, Fault, Setup, Stack, wait_until};

async fn impatient() -> Stack {
    let edit = |config: Config| with_routes(config.store_timeout(1.5));
    Setup::REDIS.start(edit).await
}

/// Leaves the worker ready to claim at once, and Redis empty and logging each command.
async fn connect(stack: &Stack) {
    when_served(&stack.envoy, &operation("").1).await;
    stack.redis().delete_records();
    let log_all = [
        "CONFIG",
        "SET",
        "slowlog-log-slower-than",
        "0",
        "slowlog-max-len",
        "100000",
    ];
    stack.redis().command::<()>(&log_all);
}

fn claims_landed(stack: &Stack) -> usize {
    let log: redis::Value = stack.redis().command(&["SLOWLOG", "GET", "-1"]);
    format!("{log:?}").matches(r#""NX""#).count()
}

#[tokio::test]
async fn a_claim_whose_reply_is_lost_does_not_block_its_key() {
    let stack = impatient().await;
    for mode in MODES {
        let (path, request) = operation(mode);
        connect(&stack).await;
        stack
            .redis()
            .fault(Fault::FromNextClaim(&Fault::DropReplies));
        let refusal = stack.send(&request).await;
        refusal.assert_problem(503, "store-unavailable");
        assert_eq!(stack.redis().keys().len(), 1);
        assert_eq!(stack.upstream.runs(&path), 0);

        stack.redis().fault(Fault::None);
        when_served(&stack.envoy, &request).await.assert_fresh(201);
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[tokio::test]
async fn a_claim_that_lands_after_its_release_does_not_take_the_key() {
    let stack = impatient().await;
    let (path, request) = operation("");
    let redis = stack.redis();
    connect(&stack).await;
    const LATE: Fault = Fault::DelayRequests(Duration::from_secs(10));
    redis.fault(Fault::FromNextClaim(&LATE));
    let refusal = stack.send(&request).await;
    refusal.assert_problem(503, "store-unavailable");

    // The release is tried again on a new connection, and overtakes the claim.
    redis.fault(Fault::None);
    stack.envoy.wait_until_idle().await;
    assert_eq!(claims_landed(&stack), 0);
    let key = redis.keys().remove(0);
    let marker: Vec<u8> = redis.command(&["GET", &key]);
    wait_until("the claim to land", || claims_landed(&stack) == 1).await;
    assert_eq!(redis.command::<Vec<u8>>(&["GET", &key]), marker);

    when_served(&stack.envoy, &request).await.assert_fresh(201);
    assert_eq!(stack.upstream.runs(&path), 1);
}

#[tokio::test]
async fn script_flush_costs_neither_a_lease_nor_a_response() {
    let stack = Setup::REDIS.start(with_short_lease).await;
    let redis = &stack.redis().nodes[0];
    let misses = || redis.counter("errorstats", "errorstat_NOSCRIPT");
    let requests = Held::in_each_mode(&stack).await;
    for _ in 0..4 {
        let before = misses();
        redis.command::<()>(&["SCRIPT", "FLUSH"]);
        wait_until("a renewal to miss its script", || misses() > before).await;
        sleep(LEASE / 4).await;
    }
    for mut held in requests {
        held.assert_in_progress(&stack.envoy).await;
        redis.command::<()>(&["SCRIPT", "FLUSH"]);
        let first = held.finish().await;
        stack.send(&held.request).await.assert_replay_of(&first);
    }
}

#[tokio::test]
async fn a_redis_out_of_memory_refuses_requests_and_loses_no_response() {
    let stack = Setup::REDIS
        .start(|config| with_routes(config.patient()))
        .await;
    let (_, completed) = operation("");
    let first = stack.send(&completed).await;
    let mut running = Held::in_each_mode(&stack).await;
    let limit = |bytes| {
        let redis = stack.redis();
        redis.command::<()>(&["CONFIG", "SET", "maxmemory", bytes]);
    };

    limit("1");
    let (path, fresh) = operation("");
    for request in [&fresh, &completed] {
        let refusal = stack.send(request).await;
        refusal.assert_problem(503, "store-unavailable");
    }
    assert_eq!(stack.upstream.runs(&path), 0);
    stack.envoy.wait_for_log("OOM").await;
    for held in &mut running {
        held.finish().await;
    }
    stack.envoy.wait_for_metric("pending_writes", 2).await;

    limit("0");
    for held in &running {
        held.assert_stored(&stack).await;
    }
    stack.send(&completed).await.assert_replay_of(&first);
    stack.send(&fresh).await.assert_fresh(201);
}
