//! istiod pushes changes to a proxy that is serving.

use std::time::Duration;

use serde_json::json;

use crate::istio::{gateway_with, proxy, redis};
use crate::support::{Gate, Istio, Reply, Request, Upstream, eventually, unique};

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_request_whose_client_left_outlives_an_edit_of_the_wasm_plugin() {
    const LEASE: Duration = Duration::from_secs(3);
    let (upstream, redis, gate) = (Upstream::start(), redis().await, Gate::default());
    let istio = || Istio::read("sidecar").set("lease", json!(LEASE.as_secs()));
    let sidecar = proxy(istio(), &redis, upstream.port, |same| same).await;
    let envoy = &sidecar.envoy;
    upstream.on("/pay", Reply::status(201).wait(&gate).body("paid"));
    let request = Request::post("/pay").key("k").body("{}");
    let client = request.begin(envoy.port);
    upstream.wait_for("/pay", 1).await;
    client.hang_up().await;

    istio()
        .set("require_key", json!(true))
        .served_from(sidecar.resources.path());
    let required = async || (envoy.send(&Request::post("/new")).await.status == 400).then_some(());
    eventually("the new settings", required).await;
    // Only the old plugin can keep the lease alive.
    tokio::time::sleep(2 * LEASE).await;
    envoy
        .send(&request)
        .await
        .assert_problem(409, "in-progress");

    gate.open();
    let retry = request.send_until_settled(envoy.port).await;
    assert!(retry.replayed() && retry.text() == "paid", "{retry:?}");
    assert_eq!(upstream.runs("/pay"), 1);
    crate::assert_protects(envoy, &upstream).await;
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn keyed_requests_follow_an_edit_of_a_virtual_service() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let gateway = proxy(Istio::read("gateway"), &redis, upstream.port, |same| same).await;
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "service", "prefix_rewrite": "/moved/"}});
    gateway_with(route).served_from(gateway.resources.path());
    eventually("a keyed request to take the new route", async || {
        gateway
            .envoy
            .send(&Request::post("/pay").key(unique("k")))
            .await
            .assert_fresh(201);
        (upstream.runs("/moved/pay") == 1).then_some(())
    })
    .await;
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn an_edit_with_a_mistake_never_leaves_requests_unprotected() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let sidecar = proxy(Istio::read("sidecar"), &redis, upstream.port, |same| same).await;
    let mistaken = Istio::read("sidecar").set("tttl", json!("1h"));
    mistaken.served_from(sidecar.resources.path());
    sidecar.envoy.wait_for_log("tttl").await;
    crate::assert_protects(&sidecar.envoy, &upstream).await;
}
