//! A route that lets the client name a cluster does not lead to Redis.

use serde_json::json;

use crate::standard::operation;
use crate::support::{Request, Setup, eventually};

#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn a_clients_commands_do_not_pass_the_bridge() {
    let by_header = json!({"cluster_header": "x-cluster"});
    let mirroring = json!({"cluster": "service", "request_mirror_policies": [by_header]});
    let stack = Setup::REDIS
        .start(|config| {
            config
                .patient()
                .route(json!({"match": {"prefix": "/routed"}, "route": by_header}))
                .route(json!({"match": {"prefix": "/mirrored"}, "route": mirroring}))
        })
        .await;
    let (envoy, calls) = (&stack.envoy, "cluster.idempotency_store.upstream_rq");

    for path in ["/routed", "/mirrored"] {
        let commands = Request::post(path)
            .header("x-cluster", "idempotency_store")
            .header("idempotency-node", "seed.invalid:1")
            .header("idempotency-commands", "1")
            .body("*3\r\n$3\r\nSET\r\n$8\r\nintruder\r\n$1\r\n1\r\n");
        for request in [commands.clone(), commands.key(path)] {
            let before = envoy.stat(&format!("{calls}_total")).await;
            stack.send(&request).await;
            // A mirrored copy may still be on its way.
            eventually("the request to reach the bridge", async || {
                (envoy.stat(&format!("{calls}_total")).await > before).then_some(())
            })
            .await;
            envoy.wait_for_stat(&format!("{calls}_active"), 0).await;
            let written: bool = stack.redis().command(&["EXISTS", "intruder"]);
            assert!(!written, "{request:?}");
        }
    }

    let (_, request) = operation("");
    let first = stack.send(&request).await;
    let retry = stack.send(&request).await;
    retry.assert_replay_of(first.assert_fresh(201));
}
