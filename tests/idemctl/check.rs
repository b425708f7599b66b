//! `idemctl check`: each trap is set in a shipped config, which passes without it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::check_wiring::edit_first_filter;
use crate::support::{Config, repo_path};
use crate::tool::{PLAIN, idemctl};

pub const ORIGIN_DIFFERS: &str = "error origin-differs";

pub fn shipped() -> Config {
    Config::shipped("envoy/redis.yaml")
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

/// The one finding must have this severity and code, and name this field.
#[track_caller]
pub fn assert_names(config: Config, finding: &str, field: &str) {
    assert_finds(config.clone(), &[finding]);
    let report = idemctl("check -").input(config.bootstrap.to_string()).run();
    assert!(report.out.contains(field), "{}", report.out);
}

/// Its origin obeys the routes' retry policies.
pub fn retrying_origin(config: Config) -> Config {
    edit_first_filter(config, "idempotency_origin", |origin| {
        let filters = origin["http_filters"].as_array_mut().unwrap();
        filters.retain(|filter| filter["name"] != "idempotency_send_once");
    })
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
fn every_shipped_config_has_no_finding() {
    let mut checked = 0;
    for path in files_under(&repo_path("envoy")) {
        let text = std::fs::read_to_string(&path).unwrap();
        let is_data = path
            .extension()
            .is_some_and(|end| end == "yaml" || end == "json");
        let loads_module = ["static_resources:", "kind: WasmPlugin"]
            .iter()
            .any(|mark| text.contains(mark));
        if is_data
            && !path.ends_with("filters/trace.yaml")
            && (loads_module || path.parent().unwrap().ends_with("policies"))
        {
            let report = idemctl("check").args(&[path.to_str().unwrap()]).json();
            assert_eq!(report["findings"], json!([]), "{}", path.display());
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
    let config = (shipped().settings(json!({"max_request_size": "1MiB"})))
        .edit_plugin(|plugin| plugin["allow_on_headers_stop_iteration"] = false.into());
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
    let inline = after_filter(transcoder.clone()).settings(json!({"forward": null}));
    assert_finds(inline.clone(), &["error grpc-status-frees-key"]);
    assert_finds(
        inline.settings(json!({"unknown_statuses": [429, 499, "5xx"]})),
        &[],
    );
    assert_finds(
        shipped().before_filter(transcoder),
        &["warning grpc-bypass"],
    );
}

#[test]
fn retries_that_can_repeat_a_request_are_found() {
    const UNSAFE: &[&str] = &["error unsafe-retry"];
    let assert_retries = |config| assert_names(config, ORIGIN_DIFFERS, "idempotency_send_once");
    let retries = |on: &str| with_action("retry_policy", json!({"retry_on": on}));
    let inline = |config: Config| config.settings(json!({"forward": null}));
    let hedged = with_action("hedge_policy", json!({"hedge_on_per_try_timeout": true}));
    let inherited = shipped().edit_routes(|table| {
        table["virtual_hosts"][0]["retry_policy"] = json!({"retry_on": "5xx"})
    });
    let asks = json!([{"header": {"key": "x-envoy-retry-on", "value": "5xx"}}]);
    let asking = shipped().edit_routes(|table| table["request_headers_to_add"] = asks.clone());
    for config in [retries("reset"), hedged, inherited, asking] {
        assert_finds(config.clone(), &[]);
        assert_finds(inline(config.clone()), &[]);
        assert_retries(retrying_origin(config.clone()));
        assert_finds(
            inline(config.clone()).settings(json!({"send_once": false})),
            UNSAFE,
        );
        let overruled = config.edit_routes(|table| {
            table["request_headers_to_remove"] = json!(["x-envoy-max-retries"])
        });
        assert_finds(overruled.clone(), UNSAFE);
        assert_finds(inline(overruled), UNSAFE);
    }
    let safe = retries("connect-failure, refused-stream,reset-before-request");
    assert_finds(retrying_origin(safe), &[]);
    assert_retries(retrying_origin(retries("connect-failure,5xx")));
    assert_finds(
        retrying_origin(retries("reset")).settings(json!({"mode": "off"})),
        &[],
    );
    let get = json!([{"name": ":method", "string_match": {"exact": "GET"}}]);
    let action = json!({"cluster": "service", "retry_policy": {"retry_on": "5xx"}});
    let unkeyed =
        shipped().route(json!({"match": {"prefix": "/", "headers": get}, "route": action}));
    assert_finds(retrying_origin(unkeyed), &[]);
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
    let small = shipped().edit_listener("public", |listener| {
        listener["per_connection_buffer_limit_bytes"] = 32768.into()
    });
    assert_finds(small.clone(), &[]);
    let inline = |config: Config| config.settings(json!({"forward": null}));
    assert_finds(inline(small.clone()), &["error buffer-too-small"]);
    assert_finds(
        inline(small).settings(json!({"max_request_size": "32KiB"})),
        &[],
    );
    let on_host = inline(shipped()).edit_routes(|table| {
        table["virtual_hosts"][0]["per_request_buffer_limit_bytes"] = 9.into()
    });
    assert_finds(on_host, &["error buffer-too-small"]);
}
