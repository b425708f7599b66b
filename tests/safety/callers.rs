//! Requests that carry less than `caller` lists.

use std::time::Instant;

use serde_json::json;

use crate::standard::operation;
use crate::support::{Config, Request, Setup};
use crate::users::{bearing, jwt_authn};

fn with_jwt(config: Config) -> Config {
    config.before_filter(jwt_authn()).settings(json!({
        "caller": [{"jwt_claim": "iss"}, {"jwt_claim": "sub"}],
        "routes": [{
            "match": {"path": "/team/{id}"},
            "caller": [{"jwt_claim": "sub"}, {"header": "X-Team"}],
        }],
    }))
}

#[tokio::test]
async fn an_issuer_alone_is_no_caller_and_other_partial_callers_are_counted() {
    let stack = Setup::MEMORY.start(with_jwt).await;
    let (path, request) = operation("");
    for claims in [
        json!({"client_id": "shop"}),
        json!({"client_id": "billing", "sub": ""}),
    ] {
        let refusal = stack.send(&bearing(&request, claims)).await;
        refusal.assert_problem(403, "caller-missing");
    }
    assert_eq!(stack.upstream.runs(&path), 0);

    let before = stack.envoy.metric("caller_partial").await;
    let from_alice = |prefix| bearing(&operation(prefix).1, json!({"sub": "alice"}));
    for whole in [from_alice(""), from_alice("/team").header("x-team", "a")] {
        stack.send(&whole).await.assert_fresh(201);
    }
    assert_eq!(stack.envoy.metric("caller_partial").await, before);
    stack.send(&from_alice("/team")).await.assert_fresh(201);
    assert_eq!(stack.envoy.metric("caller_partial").await, before + 1);
}

#[tokio::test]
async fn anonymous_requests_are_logged_but_not_each_one() {
    let stack = Setup::MEMORY.start(|config| config).await;
    let lines = || stack.envoy.log().matches("anonymous").count() as u64;
    let known = operation("").1.header("authorization", "Bearer alice");
    stack.send(&known).await.assert_fresh(201);
    stack.envoy.wait_for_log("POST /op-").await;
    assert_eq!(lines(), 0);

    let started = Instant::now();
    stack.send(&operation("").1).await.assert_fresh(201);
    stack.envoy.wait_for_log("anonymous").await;
    let in_one_warning = lines();
    for _ in 0..50 {
        stack.send(&operation("").1).await.assert_fresh(201);
    }
    stack.send(&Request::get("/last")).await;
    stack.envoy.wait_for_log("GET /last").await;
    assert!(lines() <= in_one_warning * (1 + started.elapsed().as_secs()));
}
