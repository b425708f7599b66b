//! Without the mapper in the origin's `local_reply_config`, Envoy's 503 for a reset looks like the service's own.

use serde_json::{Value, json};

use crate::common::{assert_unknown_after_one_run, with_dead_cluster};
use crate::standard::operation;
use crate::support::{Config, Reply, Setup, Stack};

fn edit_origin(config: Config, edit: impl FnOnce(&mut Value)) -> Config {
    config.edit_listener("idempotency_origin", |listener| {
        edit(&mut listener["filter_chains"][0]["filters"][0]["typed_config"]);
    })
}

fn without_mapper(config: Config) -> Config {
    edit_origin(config, |manager| {
        // Envoy's usual text would show that it is no reply of the service's.
        let format = json!({"text_format_source": {"inline_string": "try again"}});
        manager["local_reply_config"] = json!({"body_format": format});
    })
}

async fn assert_a_reset_is_unknown(stack: &Stack) {
    let (path, request) = operation("");
    stack.upstream.on(&path, Reply::status(201).reset());
    stack.send(&request).await;
    assert_unknown_after_one_run(stack, &path, &request).await;
}

async fn assert_frees_the_key(stack: &Stack, prefix: &str, status: u16) {
    let (path, request) = operation(prefix);
    stack.upstream.once(&path, Reply::status(status));
    stack.send(&request).await.assert_fresh(status);
    stack.send(&request).await.assert_fresh(201);
}

#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn an_origin_without_its_mapper_frees_no_key_but_a_service_without_an_origin_does() {
    let direct = json!({"match": {"path": "/direct/{id}"}, "forward": {"cluster": "service"}});
    let stack = Setup::MEMORY
        .start(|config| without_mapper(config).settings(json!({"routes": [direct]})))
        .await;
    assert_frees_the_key(&stack, "/direct", 500).await;
    assert_a_reset_is_unknown(&stack).await;
    stack.envoy.wait_for_log("local_reply_config").await;
    assert_frees_the_key(&stack, "/direct", 500).await;
}

#[support::tag(slow, wasm_only, each_envoy)]
#[tokio::test]
async fn a_services_503_frees_the_key_until_a_reload_removes_the_mapper() {
    let mut stack = Setup::MEMORY
        .start(|config| config.reloadable().args(&["--drain-time-s", "1"]))
        .await;
    assert_frees_the_key(&stack, "", 503).await;
    assert_eq!(stack.upstream.total(), 2, "the service saw a probe");
    assert!(!stack.envoy.log().contains("local_reply_config"));

    stack.envoy.reload(without_mapper).await;
    // Until then, a pooled connection still has the mapper.
    let pooled = "cluster.idempotency_origin.upstream_cx_active";
    stack.envoy.wait_for_stat(pooled, 0).await;
    assert_a_reset_is_unknown(&stack).await;
    stack.envoy.wait_for_log("local_reply_config").await;
}

/// A failed connection may be the second attempt, after one that ran.
#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn a_mapper_that_does_not_count_attempts_proves_nothing() {
    let flags_only = |manager: &mut Value| {
        let marks = &mut manager["local_reply_config"]["mappers"][0]["headers_to_add"];
        let marks = marks.as_array_mut().unwrap();
        marks.retain(|mark| mark["header"]["key"] == "idempotency-proxy-flags");
    };
    let stack = Setup::MEMORY
        .start(|config| edit_origin(with_dead_cluster(config), flags_only))
        .await;
    assert_a_reset_is_unknown(&stack).await;

    let (_, request) = operation("/down");
    stack.send(&request).await;
    let retry = request.send_until_settled(stack.envoy.port).await;
    retry.assert_problem(502, "outcome-unknown");
}
