//! `idemctl add --native`, and what `check` finds in its result.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Config, Request, Setup, repo_path};

const PLAIN: &str = "tests/idemctl/configs/plain.yaml";

/// Whether it succeeded, its output, and its notes.
fn idemctl(arguments: &str, input: &str) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_idemctl"));
    command
        .args(arguments.split(' '))
        .current_dir(repo_path(""));
    let piped = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let [out, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.success(), out, notes)
}

fn added() -> String {
    let (ok, result, notes) = idemctl(&format!("add {PLAIN} --native --redis 127.0.0.1:6379"), "");
    assert!(ok, "{notes}");
    result
}

#[test]
fn add_writes_at_most_forty_lines_and_changes_none() {
    let (before, after) = (std::fs::read_to_string(repo_path(PLAIN)).unwrap(), added());
    let mut lines = after.lines();
    assert!(
        before.lines().all(|line| lines.any(|it| it == line)),
        "{after}"
    );
    assert!(
        after.lines().count() <= before.lines().count() + 40,
        "{after}"
    );
    assert_eq!(idemctl("add - --native", &after).1, after);
}

#[tokio::test]
#[ignore = "make test-native"]
async fn adds_result_protects_and_has_the_dashboards_metric_names() {
    let setup = Setup::REDIS.placed("added", |_| Config::from_yaml(&added()).native());
    let stack = setup.start(Config::patient).await;
    let request = Request::post("/pay").key("k");
    let first = stack.send(&request).await;
    stack
        .send(&request)
        .await
        .assert_replay_of(first.assert_fresh(201));
    let page = stack.envoy.admin("/stats/prometheus").await;
    assert!(page.contains("\nidempotency_replayed{} 1\n"), "{page}");
}

#[test]
fn check_knows_the_native_wiring() {
    let shipped = || Config::shipped("envoy/native.yaml").settings(json!({"caller": []}));
    let findings = |config: Config| {
        let report = idemctl("check - --json", &config.bootstrap.to_string()).1;
        let report: Value = serde_json::from_str(&report).unwrap();
        let codes = report["findings"].as_array().unwrap().iter();
        codes
            .map(|it| it["code"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let unguarded = || {
        shipped().edit_listener("public", |it| {
            it["filter_chains"][0]["filters"]
                .as_array_mut()
                .unwrap()
                .remove(0);
        })
    };
    let retries = json!({"match": {"prefix": "/"}, "route": {"cluster": "service", "retry_policy": {"retry_on": "5xx"}}});
    let user =
        json!({"caller": [{"property": ["metadata", "filter_metadata", "auth", "user", "id"]}]});
    for (config, expected) in [
        (shipped(), ""),
        (unguarded(), "no-guard"),
        (unguarded().settings(json!({"guard": false})), ""),
        // `send_once` turns those retries off for a keyed request.
        (shipped().route(retries), ""),
        (shipped().settings(user), "metadata-not-copied"),
        (
            shipped().settings(json!({"forward": {"cluster": "service"}})),
            "invalid-setting",
        ),
        (
            shipped().settings(json!({"store": {"redis": {"url": "redis://:a@b"}}})),
            "password-in-config",
        ),
        (
            shipped().edit(|it| it["layered_runtime"] = Value::Null),
            "metrics-renamed",
        ),
    ] {
        assert_eq!(findings(config), expected);
    }
}

#[test]
fn add_copies_the_claims() {
    let plain = || Config::shipped(PLAIN);
    let mut jwt = Value::Null;
    Config::shipped("envoy/jwt-cors.yaml").edit_http(|it| jwt = it["http_filters"][1].take());
    let verified = plain().edit_listener("public", |it| {
        let filters = &mut it["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"];
        filters.as_array_mut().unwrap().insert(0, jwt);
    });
    let (ok, result, notes) = idemctl("add - --native --memory", &verified.bootstrap.to_string());
    assert!(
        ok && result.contains("%DYNAMIC_METADATA(envoy.filters.http.jwt_authn)%"),
        "{notes}"
    );
}

#[test]
fn the_guard_has_its_socket_only_without_tls_and_follows_the_filter_to_another_module() {
    let socket_of = |text: &str| {
        let listener = &Config::from_yaml(text).bootstrap["static_resources"]["listeners"][0];
        listener["filter_chains"][0]["transport_socket"].clone()
    };
    let with_socket = |socket: Value| {
        let config = Config::from_yaml(&added()).edit_listener("public", |listener| {
            listener["filter_chains"][0]["transport_socket"] = socket
        });
        config.bootstrap.to_string()
    };
    let shipped = socket_of(&std::fs::read_to_string(repo_path("envoy/native.yaml")).unwrap());
    assert_eq!(socket_of(&added()), shipped);
    let update = |text: &str| idemctl("add - --native --update", text).1;
    assert_eq!(socket_of(&update(&with_socket(Value::Null))), shipped);
    let tls = json!({"name": "envoy.transport_sockets.tls"});
    assert_eq!(socket_of(&update(&with_socket(tls.clone()))), tls);

    let moved = idemctl(
        "add - --native --update --module /m/libidempotency.so",
        &added(),
    )
    .1;
    assert_eq!(moved.matches("/m/libidempotency.so").count(), 3, "{moved}");

    let counted = |socket: Value| {
        json!({"name": "envoy.transport_sockets.tcp_stats", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tcp_stats.v3.Config",
            "transport_socket": socket,
        }})
    };
    let (_, moved_inside, _) = idemctl(
        "add - --native --update --module /m/libidempotency.so",
        &with_socket(counted(shipped)),
    );
    assert_eq!(socket_of(&moved_inside), counted(socket_of(&moved)));
}
