//! `idemctl drain`.

use serde_json::json;

use crate::support::{Config, Fault, Gate, Raw, Reply, Request, Setup, is_listening, wait_until};
use crate::tool::{PLAIN, idemctl};

#[support::tag(slow)]
#[tokio::test]
async fn it_returns_once_the_last_result_is_stored_and_a_kill_then_loses_nothing() {
    let mut stack = Setup::REDIS.start(|config| config.own_process()).await;
    let (request, gate) = (Request::post("/pay").key("k"), Gate::default());
    stack
        .upstream
        .on("/pay", Reply::status(201).wait(&gate).body("paid"));
    let client = request.begin(stack.envoy.port);
    stack.upstream.wait_for("/pay", 1).await;
    let lines = ["Idempotency-Key: late", "Content-Length: 2"];
    let mut late = Raw::post(stack.envoy.port, "/late", &lines).await;
    let line = format!("drain --json --admin 127.0.0.1:{}", stack.envoy.admin_port);
    let drain = |options: &str| idemctl(&format!("{line} {options}"));

    drain("--timeout 0.2 --inbound-only").fails(1, "");
    assert!(is_listening(stack.envoy.port), "it has no direction");
    let hurried = drain("--timeout 0.2").run();
    assert_eq!(
        (hurried.code, hurried.json()),
        (1, json!({"in_flight": 2, "pending_writes": 0}))
    );
    wait_until("the port to close", || !is_listening(stack.envoy.port)).await;
    // It needs a new connection to the origin.
    late.write("{}").await;
    late.response().await.assert_fresh(201);

    stack.redis().fault(Fault::Disconnect);
    gate.open();
    let first = client.response().await;
    assert_eq!(first.assert_fresh(201).header("connection"), Some("close"));
    let hurried = drain("--timeout 1.5").run();
    assert_eq!(
        (hurried.code, hurried.json()),
        (1, json!({"in_flight": 0, "pending_writes": 1}))
    );

    stack.redis().fault(Fault::None);
    drain("").ok();
    stack.envoy.restart().await;
    stack.send(&request).await.assert_replay_of(&first);
}

#[support::tag(slow)]
#[tokio::test]
async fn an_envoy_without_the_filter_is_left_alone() {
    let envoy = Config::shipped(PLAIN).own_process().start().await;
    let line = format!("drain --admin http://127.0.0.1:{}/", envoy.admin_port);
    idemctl(&line).fails(1, "does not run the filter");
    assert!(is_listening(envoy.port));
    idemctl(&line.replace("http:", "https:")).fails(4, "no answer from");
    envoy.process.kill();
    idemctl(&line).fails(4, "no answer from");
}
