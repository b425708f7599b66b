//! A store, or a part of one, that stops or hangs.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::held::{Held, MODES, when_served, with_routes};
use crate::standard::operation;
use crate::support::{Envoy, Fault, Request, Setup, is_native, replace_file};

#[tokio::test]
async fn a_response_is_delivered_while_redis_is_down_and_stored_when_it_returns() {
    let mut stack = Setup::REDIS
        .start(|config| with_routes(config.store_timeout(5.0)))
        .await;
    let mut requests = Held::in_each_mode(&stack).await;
    stack.redis().stop();
    for held in &mut requests {
        held.finish().await;
        let retry = stack.send(&held.request).await;
        retry.assert_problem(503, "store-unavailable");
    }

    // It comes back empty, so only the retried write can stand between a retry and a second run.
    stack.redis.as_mut().unwrap().restart().await;
    stack.envoy.wait_until_idle().await;
    for held in &requests {
        held.assert_stored(&stack).await;
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_held_response_is_let_go_when_the_store_loses_its_endpoints() {
    let dir = TempDir::new().unwrap();
    let publish = |endpoints: &Value| {
        let assignment = json!({"resources": [{
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": "idempotency_store",
            "endpoints": endpoints,
        }]});
        replace_file(dir.path(), "endpoints.json", &assignment)
    };
    let mut endpoints = Value::Null;
    let discovered = |cluster: &mut Value| {
        endpoints = cluster["load_assignment"].take()["endpoints"].take();
        let file = publish(&endpoints);
        cluster["type"] = json!("EDS");
        cluster["eds_cluster_config"] =
            json!({"eds_config": {"path_config_source": {"path": file}}});
    };
    // The tunnel outwaits the test, so only the filter's own deadline can end a call.
    let stack = Setup::REDIS
        .start(|config| {
            with_routes(config.store_timeout(600.0).reloadable())
                .settings(json!({"store_timeout": "3s"}))
                .edit_cluster("idempotency_store", discovered)
        })
        .await;

    let mut requests = Held::in_each_mode(&stack).await;
    stack.redis().fault(Fault::Blackhole);
    // One at a time, so that each result is a store call of its own.
    let calls = "cluster.idempotency_store.upstream_rq_active";
    for (count, held) in (1..).zip(&requests) {
        held.gate.open();
        stack.envoy.wait_for_stat(calls, count).await;
    }
    publish(&json!([]));
    let members = "cluster.idempotency_store.membership_total";
    stack.envoy.wait_for_stat(members, 0).await;
    for held in &mut requests {
        held.finish().await;
    }
    let refusal = stack.send(&operation("").1).await;
    refusal.assert_problem(503, "store-unavailable");

    stack.redis().fault(Fault::None);
    publish(&endpoints);
    for held in &requests {
        held.assert_stored(&stack).await;
    }
}

#[tokio::test]
async fn a_silent_shard_fails_only_its_own_keys() {
    meet_a_silent_shard(60, Duration::ZERO).await;
}

/// Sent as they came, the silent keys' commands would use up the callouts.
#[tokio::test]
async fn a_silent_shard_fails_only_its_own_keys_under_steady_traffic() {
    meet_a_silent_shard(300, Duration::from_millis(10)).await;
}

async fn meet_a_silent_shard(requests: u32, interval: Duration) {
    let stack = Setup::CLUSTER
        .start(|config| config.store_timeout(5.0))
        .await;
    let operations: Vec<_> = (0..requests).map(|_| operation("")).collect();
    let send_twice = async |(number, (path, request)): (u32, &(String, Request))| {
        sleep(interval * number).await;
        let response = stack.send(request).await;
        if response.status == 201 {
            stack.send(request).await.assert_replay_of(&response);
            return None;
        }
        response.assert_problem(503, "store-unavailable");
        assert_eq!(stack.upstream.runs(path), 0);
        Some(request.clone())
    };
    let shard = &stack.redis().nodes[0];

    shard.fault(Fault::Blackhole);
    let refused = join_all((0..).zip(&operations).map(send_twice)).await;
    let refused: Vec<_> = refused.into_iter().flatten().collect();

    shard.fault(Fault::None);
    for request in &refused {
        when_served(&stack.envoy, request).await.assert_fresh(201);
    }
    assert!(!refused.is_empty());
    assert_eq!(refused.len(), shard.keys().len());
    assert_eq!(stack.upstream.total(), operations.len());
}

#[tokio::test]
async fn a_hanging_store_piles_up_no_calls_floods_no_log_and_is_used_again() {
    const WAVES: usize = 4;
    const WAVE: usize = 250;
    // Anonymous requests have a warning of their own.
    let one_caller = |config| with_routes(config).settings(json!({"caller": []}));
    let stack = Setup::REDIS.start(one_caller).await;
    let (envoy, redis) = (&stack.envoy, &stack.redis().nodes[0]);
    let requests: Vec<_> = (0..WAVES * WAVE)
        .map(|index| operation(MODES[index % 2]).1)
        .collect();

    let started = Instant::now();
    redis.process.pause();
    for wave in requests.chunks(WAVE) {
        let refusals = join_all(wave.iter().map(|request| stack.send(request)));
        let unkeyed = Request::post("/unkeyed");
        let (refusals, unkeyed) = tokio::join!(refusals, stack.send(&unkeyed));
        unkeyed.assert_fresh(201);
        for refusal in refusals {
            refusal.assert_problem(503, "store-unavailable");
        }
        let calls = "cluster.idempotency_store.upstream_rq_active";
        let calls = match is_native() {
            true => connections_to(redis.public_port()),
            false => envoy.stat(calls).await,
        };
        assert!(calls <= 64);
    }
    envoy.wait_for_metric("in_flight", 0).await;
    assert_eq!(envoy.metric("bytes_held").await, 0);
    assert!(envoy.metric("pending_writes").await <= requests.len() as u64);
    assert_eq!(stack.upstream.total(), WAVES);

    envoy.wait_for_log("store call").await;
    let log = envoy.log();
    let warnings = log.lines().filter(|line| line.contains("][warning]["));
    let warnings = warnings.filter(|line| Envoy::is_modules(line)).count();
    assert!(
        (1..=1 + started.elapsed().as_secs() / 5).contains(&(warnings as u64)),
        "{warnings} warnings"
    );

    redis.process.resume();
    envoy.wait_until_idle().await;
    for request in requests.iter().step_by(10) {
        when_served(envoy, request).await.assert_fresh(201);
    }
}

/// The established ones, on loopback.
fn connections_to(port: u16) -> u64 {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.matches(&format!(" 0100007F:{port:04X} 01 ")).count() as u64
}
