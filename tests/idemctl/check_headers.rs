//! The key's and the caller's headers must reach the filter as the client sent them.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::add_settings::add_with;
use crate::check::{assert_finds, findings_in, http_filter, shipped};
use crate::support::{Config, Request, Upstream};

const KEY: &[&str] = &["error key-header-changed"];
const CALLER: &[&str] = &["error caller-header-changed"];

fn keyed_by(header: &str) -> Config {
    shipped().settings(json!({"header": header}))
}

fn called_by(header: &str) -> Config {
    shipped().settings(json!({"caller": [{"header": header}]}))
}

fn with(config: Config, setting: &str, value: Value) -> Config {
    config.edit_http(|manager| manager[setting] = value.clone())
}

pub fn early(config: Config, mutations: Value) -> Config {
    let extension = json!([{"typed_config": {"mutations": mutations}}]);
    with(config, "early_header_mutation_extensions", extension)
}

pub fn set(header: &str, value: &str) -> Value {
    let header = json!({"key": header, "value": value});
    json!({"append": {"header": header, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}})
}

#[tokio::test]
async fn add_keeps_a_key_in_x_request_id_from_being_replaced_or_marked_as_traced() {
    let input = plain_with(|manager| {
        manager["use_remote_address"] = true.into();
        manager["tracing"] = json!({"random_sampling": {"value": 100}});
    });
    let added = add_with("--memory", json!({"header": "X-Request-ID"}), &input);
    let upstream = Upstream::start();
    let config = Config::from_yaml(&added.out).upstream(upstream.port);
    let id = "3f2b8c1e-7a44-4d0b-9c55-0e6a1d2f9b77";
    let request = |path| Request::post(path).header("x-request-id", id);
    let seen = |path| upstream.seen(path)[0].header("x-request-id") == Some(id);

    let envoy = config.start().await;
    let first = envoy.send(&request("/kept")).await;
    let retry = envoy.send(&request("/kept")).await;
    retry.assert_replay_of(first.assert_fresh(201));
    assert!(seen("/kept"));

    for (setting, path) in [
        ("preserve_external_request_id", "/replaced"),
        ("request_id_extension", "/traced"),
    ] {
        let without = with(config.clone(), setting, Value::Null);
        assert_finds(without.clone().settings(json!({"caller": []})), KEY);
        without.start().await.send(&request(path)).await;
        assert!(!seen(path), "{setting} was not needed");
    }
}

#[tokio::test]
async fn envoy_does_not_make_up_a_key_that_is_required() {
    let settings = json!({"header": "X-Request-ID", "require_key": true});
    let preserved = with(shipped(), "preserve_external_request_id", true.into());
    assert_finds(preserved.settings(settings.clone()), KEY);
    let added = add_with("--memory", settings, &plain_with(|_| {}));
    let upstream = Upstream::start();
    let config = Config::from_yaml(&added.out).upstream(upstream.port);
    let refused = config.start().await.send(&Request::post("/pay")).await;
    refused.assert_problem(400, "key-missing");
}

#[test]
fn a_key_header_that_envoy_changes_is_an_error() {
    let underscores = json!({"headers_with_underscores_action": "DROP_HEADER"});
    let internal = |table: &mut Value| table["internal_only_headers"] = json!(["Idempotency-Key"]);
    let removal = json!({"remove": "Idempotency-Key"});
    let mutator = |config| http_filter("header_mutation", "HeaderMutation", config);
    let by_pattern = |matcher| json!([{"remove_on_match": {"key_matcher": matcher}}]);
    let on_route = json!({"header_mutation": {"mutations": {"request_mutations": [removal]}}});
    for config in [
        keyed_by("X-Request-ID"),
        keyed_by("X-Envoy-Original-Path"),
        keyed_by("X-Forwarded-For"),
        keyed_by("Keep-Alive"),
        keyed_by("X-Edge-Key").edit(|root| root["header_prefix"] = "x-edge".into()),
        with(
            keyed_by("my_key"),
            "common_http_protocol_options",
            underscores,
        ),
        shipped().edit_routes(internal),
        early(shipped(), json!([removal])),
        early(shipped(), by_pattern(json!({"prefix": "idem"}))),
        early(
            shipped(),
            by_pattern(json!({"safe_regex": {"regex": ".*-key"}})),
        ),
        early(shipped(), json!([set("idempotency-key", "%UNIQUE_ID%")])),
        early(
            shipped(),
            json!([set("idempotency-key", "%REQ(x-request-id)%")]),
        ),
        shipped().before_filter(mutator(
            json!({"mutations": {"request_mutations": [removal]}}),
        )),
        (shipped().before_filter(mutator(json!({}))))
            .edit_routes(|table| table["typed_per_filter_config"] = on_route.clone()),
    ] {
        assert_finds(config, KEY);
    }
    let traced = with(keyed_by("traceparent"), "tracing", json!({}));
    assert_finds(traced, &[KEY[0], "warning keyed-differs"]);
    for config in [
        keyed_by("my_key"),
        keyed_by("traceparent"),
        keyed_by("X-Request-ID").settings(json!({"mode": "off"})),
        with(keyed_by("X-Request-ID"), "use_remote_address", false.into()),
        early(
            shipped(),
            by_pattern(json!({"safe_regex": {"regex": "x-.*"}})),
        ),
        early(
            shipped(),
            json!([set("idempotency-key", "%REQ(x-old-key)%")]),
        ),
    ] {
        assert_finds(config, &[]);
    }
    assert_eq!(findings_in("{header: Connection, caller: []}"), KEY);
}

#[test]
fn a_caller_header_may_be_removed_only_for_a_filter_to_set() {
    let internal = |table: &mut Value| table["internal_only_headers"] = json!(["x-user"]);
    for (config, expected) in [
        (
            called_by("X-User").edit_routes(internal),
            &["warning keyed-differs"][..],
        ),
        (
            early(called_by("X-User"), json!([{"remove": "x-user"}])),
            &[],
        ),
    ] {
        assert_finds(config.clone(), CALLER);
        let authorizer = http_filter("ext_authz", "ExtAuthz", json!({}));
        assert_finds(config.before_filter(authorizer), expected);
    }
    assert_finds(called_by("X-Request-ID"), CALLER);
    let certificate = called_by("X-Forwarded-Client-Cert");
    assert_finds(certificate.clone(), CALLER);
    let details = "forward_client_cert_details";
    assert_finds(with(certificate, details, "SANITIZE_SET".into()), &[]);
}
