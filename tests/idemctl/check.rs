//! `idemctl check`: each trap is set in a shipped config, which passes without it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Config, repo_path};
use crate::tool::{PLAIN, idemctl};

/// With the one setting that a user has to choose.
pub fn shipped() -> Config {
    Config::shipped("envoy/redis.yaml").settings(json!({"caller": [{"cookie": "session"}]}))
}

/// Each finding as `severity code`.
#[track_caller]
pub fn findings_in(text: &str) -> Vec<String> {
    let ran = idemctl("check - --json").input(text).run();
    let report = ran.json();
    let mut found = Vec::new();
    for finding in report["findings"].as_array().unwrap() {
        let text = |field: &str| finding[field].as_str().unwrap();
        assert!(!text("fix").is_empty());
        found.push(format!("{} {}", text("severity"), text("code")));
    }
    let failed = found.iter().any(|finding| finding.starts_with("error"));
    assert_eq!((ran.code, &report["ok"]), (failed.into(), &json!(!failed)));
    found.dedup();
    found
}

#[track_caller]
pub fn assert_finds(config: Config, expected: &[&str]) {
    assert_eq!(findings_in(&config.bootstrap.to_string()), expected);
}

pub fn http_filter(kind: &str, message: &str, mut config: Value) -> Value {
    config["@type"] =
        format!("type.googleapis.com/envoy.extensions.filters.http.{kind}.v3.{message}").into();
    json!({"name": kind, "typed_config": config})
}

fn in_matcher(filter: Value) -> Value {
    let wrapper = "type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher";
    json!({"name": "wrapped", "typed_config": {"@type": wrapper, "extension_config": filter}})
}

fn after_filter(filter: Value) -> Config {
    shipped().edit_http(|manager| {
        let filters = manager["http_filters"].as_array_mut().unwrap();
        filters.insert(filters.len() - 1, filter.clone());
    })
}

fn reader() -> Value {
    let settings = json!({"value": {"role": "reader"}});
    http_filter(
        "wasm",
        "Wasm",
        json!({"config": {"name": "idempotency", "configuration": settings}}),
    )
}

pub fn with_action(field: &str, value: Value) -> Config {
    shipped()
        .edit_routes(|table| table["virtual_hosts"][0]["routes"][0]["route"][field] = value.clone())
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files_under(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn every_shipped_config_lacks_at_most_a_caller() {
    let mut checked = 0;
    for path in files_under(&repo_path("envoy")) {
        let text = std::fs::read_to_string(&path).unwrap();
        let is_data = path
            .extension()
            .is_some_and(|end| end == "yaml" || end == "json");
        let loads_module = ["static_resources:", "kind: WasmPlugin"]
            .iter()
            .any(|m| text.contains(m));
        if is_data
            && !path.ends_with("filters/trace.yaml")
            && (loads_module || path.parent().unwrap().ends_with("policies"))
        {
            let report = idemctl("check").args(&[path.to_str().unwrap()]).json();
            let findings = report["findings"].as_array().unwrap();
            let codes: Vec<_> = findings.iter().map(|finding| &finding["code"]).collect();
            let lacks_caller = !text.contains("\"caller\"") && !text.contains("caller:");
            let expected = Vec::from_iter(lacks_caller.then_some("caller-unset"));
            assert_eq!(codes, expected, "{}", path.display());
            checked += 1;
        }
    }
    assert!(checked >= 6, "only {checked} configs were found");
}

#[test]
fn settings_are_validated_alone_or_in_place() {
    assert_eq!(
        findings_in(r#"{"store_statuses": ["2xx", 409], "caller": []}"#),
        ["error ineffective-setting"]
    );
    assert_eq!(findings_in("ttl: 1h\nmode: 'off'"), [""; 0]);
    let text = idemctl("check -").input(r#"{"leese": "1s"}"#).run().out;
    assert!(
        text.contains("leese") && text.contains("lease") && text.contains("fix: "),
        "{text}"
    );
    assert_finds(
        shipped().settings(json!({"ttl": 0})),
        &["error invalid-setting"],
    );
    let as_struct =
        json!({"@type": "type.googleapis.com/google.protobuf.Struct", "value": {"ttl": 0}});
    let config = shipped().edit_plugin(|plugin| plugin["configuration"] = as_struct.clone());
    assert_finds(config, &["error invalid-setting"]);
    assert_finds(Config::shipped(PLAIN), &["error no-filter"]);
}

#[test]
fn protection_keys_must_reach_the_vm_but_are_not_needed_to_check() {
    let protection = json!({"mode": "sign", "keys": [{"id": "1", "env": "RECORD_KEY"}]});
    let config = shipped().settings(json!({"protection": protection}));
    assert_finds(config.clone(), &["error variable-not-passed"]);
    assert_finds(config.env("RECORD_KEY", "unused"), &[]);
}

#[test]
fn the_filter_needs_the_flag_or_a_reader_even_inside_a_matcher() {
    let config = shipped().edit_plugin(|p| p["allow_on_headers_stop_iteration"] = false.into());
    assert_finds(config.clone().before_filter(reader()), &[]);
    let wrapped = config.clone().edit_http(|manager| {
        manager["http_filters"][0] = in_matcher(manager["http_filters"][0].take());
    });
    for config in [config, wrapped] {
        assert_finds(config, &["error no-flag-no-reader"]);
    }
}

#[test]
fn authentication_and_rate_limits_must_come_first() {
    for (kind, message) in [
        ("ext_authz", "ExtAuthz"),
        ("local_ratelimit", "LocalRateLimit"),
    ] {
        let filter = http_filter(kind, message, json!({}));
        assert_finds(shipped().before_filter(filter.clone()), &[]);
        assert_finds(after_filter(filter.clone()), &["error gate-after-filter"]);
        assert_finds(
            after_filter(in_matcher(filter)),
            &["error gate-after-filter"],
        );
    }
    assert_finds(
        after_filter(http_filter("lua", "Lua", json!({}))),
        &["warning filter-skipped"],
    );
    let transcoder = http_filter("grpc_json_transcoder", "GrpcJsonTranscoder", json!({}));
    assert_finds(
        shipped().before_filter(transcoder),
        &["warning grpc-bypass"],
    );
}

#[test]
fn jwt_authn_must_leave_an_identity() {
    const STRIPPED: &[&str] = &["error jwt-strips-identity"];
    let claims = json!({"payload_in_metadata": "payload"});
    for (provider, caller, expected) in [
        (json!({}), Value::Null, STRIPPED),
        (
            json!({"payload_in_metadata": "claims"}),
            Value::Null,
            STRIPPED,
        ),
        (
            json!({"forward": true}),
            Value::Null,
            &["warning jwt-identity-unused"],
        ),
        (
            json!({"forward": true}),
            json!([{"jwt_claim": "sub"}]),
            STRIPPED,
        ),
        (
            claims.clone(),
            json!([{"header": "Authorization"}]),
            STRIPPED,
        ),
        (claims, Value::Null, &[]),
        (json!({}), json!([{"header": "x-tenant"}]), &[]),
    ] {
        let jwt = http_filter(
            "jwt_authn",
            "JwtAuthentication",
            json!({"providers": {"p": provider}}),
        );
        assert_finds(
            shipped()
                .before_filter(jwt)
                .settings(json!({"caller": caller})),
            expected,
        );
    }
}

#[test]
fn a_token_beside_authorization_must_not_become_the_caller_unasked() {
    let check = |providers: Value, caller: Value, expected| {
        let jwt = http_filter(
            "jwt_authn",
            "JwtAuthentication",
            json!({"providers": providers}),
        );
        let config = shipped().before_filter(jwt);
        assert_finds(config.settings(json!({"caller": caller})), expected);
    };
    let from = |place: &str, names| json!({"payload_in_metadata": "payload", place: names});
    let users = from("from_headers", json!([{"name": "Authorization"}]));
    let subject = json!([{"jwt_claim": "sub"}]);
    check(json!({"users": users}), Value::Null, &[]);
    for side in [
        from("from_headers", json!([{"name": "x-service"}])),
        from("from_params", json!(["token"])),
        from("from_cookies", json!(["token"])),
    ] {
        check(
            json!({"p": side}),
            Value::Null,
            &["error jwt-merges-callers"],
        );
        check(json!({"p": side}), subject.clone(), &[]);
        check(
            json!({"p": side, "users": users}),
            subject.clone(),
            &["warning jwt-merges-callers"],
        );
    }
}

#[test]
fn retries_that_can_repeat_a_request_are_found() {
    let retries = |on: &str| with_action("retry_policy", json!({"retry_on": on}));
    assert_finds(
        retries("connect-failure, refused-stream,reset-before-request"),
        &[],
    );
    assert_finds(retries("connect-failure,5xx"), &["error unsafe-retry"]);
    assert_finds(
        retries("reset").settings(json!({"forward": null})),
        &["error unsafe-retry"],
    );
    assert_finds(retries("reset").settings(json!({"mode": "off"})), &[]);
    let hedged = with_action("hedge_policy", json!({"hedge_on_per_try_timeout": true}));
    assert_finds(hedged, &["error unsafe-retry"]);
    let inherited = shipped()
        .edit_routes(|t| t["virtual_hosts"][0]["retry_policy"] = json!({"retry_on": "5xx"}));
    assert_finds(inherited, &["error unsafe-retry"]);
    let get = json!([{"name": ":method", "string_match": {"exact": "GET"}}]);
    let action = json!({"cluster": "service", "retry_policy": {"retry_on": "5xx"}});
    assert_finds(
        shipped().route(json!({"match": {"prefix": "/", "headers": get}, "route": action})),
        &[],
    );
}

#[test]
fn a_route_is_judged_by_the_policies_that_can_apply_to_it() {
    let route = |timeout| json!({"match": {"prefix": "/slow/"}, "route": {"cluster": "service", "timeout": timeout}});
    let policy = |path, timeout| {
        let forward = json!({"cluster": "idempotency_origin", "timeout": timeout});
        json!({"routes": [{"match": {"path": path}, "forward": forward}]})
    };
    const SHORT: &[&str] = &["warning keyed-differs"];
    for (own, path, forward, expected) in [
        ("300s", "/slow/{*rest}", "300s", &[][..]),
        ("300s", "/slow/{*rest}", "200s", SHORT),
        ("300s", "/slow/one", "300s", SHORT),
        ("5s", "/slow/{id}", "300s", &[]),
    ] {
        assert_finds(
            shipped().route(route(own)).settings(policy(path, forward)),
            expected,
        );
    }
}

#[test]
fn buffers_must_hold_the_largest_request() {
    let small = shipped().edit_listener("public", |l| {
        l["per_connection_buffer_limit_bytes"] = 32768.into()
    });
    assert_finds(small.clone(), &["error buffer-too-small"]);
    assert_finds(
        small.clone().settings(json!({"max_request_size": "32KiB"})),
        &[],
    );
    assert_finds(small.before_filter(reader()), &[]);
    let on_host = shipped()
        .edit_routes(|t| t["virtual_hosts"][0]["per_request_buffer_limit_bytes"] = 9.into());
    assert_finds(on_host, &["error buffer-too-small"]);
}
