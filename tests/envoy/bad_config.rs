//! Settings that are wrong, and settings that are missing.

use std::iter::{once, repeat};

use serde_json::json;

use crate::standard::operation;
use crate::support::{Config, Envoy, Setup};

#[support::tag(long)]
#[tokio::test]
async fn a_bad_setting_stops_envoy_and_is_named_in_the_log() {
    let cases: &[(&str, &[&str])] = &[
        (r#"{"fail_opne": true}"#, &["fail_opne", "fail_open"]),
        (r#"{"lease": "0s"}"#, &["lease", "zero"]),
        (
            r#"{"store": {"redis": {"cluster": []}}}"#,
            &["store.redis.cluster"],
        ),
        (r#"{"role": "bridge", "ttl": "1h"}"#, &["ttl", "role"]),
        ("ttl: 1h", &["line 1"]),
        (
            r#"{"routes": [{"match": {}}, {"match": {}, "requireKey": true}]}"#,
            &["routes[1].requireKey: unknown setting `requireKey`; did you mean `require_key`?"],
        ),
        (
            r#"{"routes": [{"match": {"paht": "/a"}}]}"#,
            &["routes[0].match.paht: unknown setting `paht`; did you mean `path`?"],
        ),
        (
            r#"{"on_concurrent": "waiting"}"#,
            &["on_concurrent: unknown value `waiting`; did you mean `wait`?"],
        ),
        (
            r#"{"caller": [{"jwt": "sub"}]}"#,
            &["caller[0]: unknown value `jwt`; did you mean `jwt_claim`?"],
        ),
        (
            r#"{"routes": [{"match": {"path": "/orders/*"}}]}"#,
            &["routes[0].match.path: write {name} for one segment"],
        ),
        (
            r#"{"max_wait": 0}"#,
            &["max_wait: expected a duration above zero"],
        ),
        (
            r#"{"methods": ["get"]}"#,
            &["methods: GET requests are never keyed"],
        ),
    ];
    // A reused Envoy only refuses the listener, so one case always starts its own.
    let shipped = Config::shipped("envoy/envoy.yaml");
    let configs = once(shipped.clone().own_process()).chain(repeat(shipped));
    for ((settings, words), config) in cases.iter().zip(configs) {
        let started = config.raw_settings(settings).try_start().await;
        let log = started
            .err()
            .unwrap_or_else(|| panic!("Envoy took {settings}"));
        let mut from_module = log.lines().filter(|line| Envoy::is_modules(line));
        let named = from_module.any(|line| words.iter().all(|word| line.contains(word)));
        assert!(named, "no line names {words:?}:\n{log}");
    }
}

#[support::tag(slow)]
#[tokio::test]
async fn absent_or_empty_settings_give_a_working_filter() {
    let remove = |plugin: &mut serde_json::Value| {
        plugin.as_object_mut().unwrap().remove("configuration");
    };
    let absent = Setup::MEMORY.start(|it| it.edit_plugin(remove)).await;
    let empty = Setup::MEMORY.start(|it| it.raw_settings("")).await;
    for stack in [absent, empty] {
        let (_, request) = operation("");
        let first = stack.send(&request).await;
        stack
            .send(&request)
            .await
            .assert_replay_of(first.assert_fresh(201));
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_misspelt_store_cluster_gives_503_and_is_named_in_the_log() {
    // Waiting out this timeout would fail the test.
    let settings = json!({"store": {"redis": {"cluster": "idempotency_stroe", "topology": "single"}}, "store_timeout": "5m"});
    let stack = Setup::MEMORY
        .start(|config| config.settings(settings))
        .await;
    stack
        .send(&operation("").1)
        .await
        .assert_problem(503, "store-unavailable");
    stack.envoy.wait_for_log("idempotency_stroe").await;
    assert_eq!(stack.upstream.total(), 0);
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_misspelt_forward_cluster_gives_503_and_frees_the_key() {
    let settings = json!({"forward": {"cluster": "idempotency_orign"}});
    let stack = Setup::MEMORY
        .start(|config| config.settings(settings))
        .await;
    let (_, request) = operation("");
    assert_eq!(stack.send(&request).await.status, 503);
    // A record that was left behind would answer this with 422.
    assert_eq!(stack.send(&request.body("changed")).await.status, 503);
    stack.envoy.wait_for_log("idempotency_orign").await;
    assert_eq!(stack.upstream.total(), 0);
}
