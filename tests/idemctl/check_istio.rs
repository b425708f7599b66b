//! `idemctl check` on Istio's resources: each trap is set in a shipped manifest.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::check::findings_in;
use crate::support::repo_path;

fn manifest(name: &str) -> String {
    std::fs::read_to_string(repo_path(&format!("envoy/istio/{name}.yaml"))).unwrap()
}

fn with_setting(manifest: &str, line: &str) -> String {
    format!("{manifest}    {line}\n")
}

fn as_traffic_extensions(manifest: &str) -> String {
    let documents = serde_norway::Deserializer::from_str(manifest).map(|document| {
        let mut resource = Value::deserialize(document).unwrap();
        if resource["kind"] == "WasmPlugin" {
            resource["kind"] = "TrafficExtension".into();
            for field in ["url", "failStrategy", "vmConfig", "pluginConfig"] {
                let spec = resource["spec"].as_object_mut().unwrap();
                resource["spec"]["wasm"][field] = spec.remove(field).unwrap();
            }
        }
        resource
    });
    json!({"kind": "List", "items": documents.collect::<Vec<_>>()}).to_string()
}

#[track_caller]
fn assert_finds(manifest: &str, expected: &[&str]) {
    assert_eq!(findings_in(manifest), expected);
    assert_eq!(findings_in(&as_traffic_extensions(manifest)), expected);
}

#[test]
fn a_wasm_plugin_and_a_traffic_extension_are_checked_alike() {
    let sidecar = manifest("sidecar");
    assert_finds(&sidecar, &[]);
    for (from, to, expected) in [
        ("    forward: {", "    froward: {", "error invalid-setting"),
        ("phase: STATS", "phase: AUTHN", "error gate-after-filter"),
        (
            "priority: -100",
            "priority: -200",
            "error no-flag-no-reader",
        ),
        (
            "env: IDEMPOTENCY_RECORD_KEY",
            "env: OTHER",
            "error variable-not-passed",
        ),
    ] {
        assert_finds(&sidecar.replace(from, to), &[expected]);
    }
    assert_finds(&sidecar.replace("role: reader", "role: Reader"), &[]);
    assert_finds(
        &sidecar.replace("role: reader", "role: Bridge"),
        &["error tunnel-differs", "error no-flag-no-reader"],
    );
}

#[test]
fn a_patched_in_origin_and_tunnel_are_compared_too() {
    let gateway = manifest("gateway");
    assert_finds(
        &gateway.replace("idempotency-proxy-redirects", "x-other"),
        &["error origin-differs"],
    );
    assert_finds(
        &gateway.replace("x-envoy-max-retries", "x-other"),
        &["error origin-differs"],
    );
    assert_finds(
        &gateway.replace("idempotency-proxy-flags", "x-other"),
        &["error origin-differs"],
    );
    assert_finds(
        &gateway.replace("auto_sni: true", "auto_sni: false"),
        &["error tunnel-differs"],
    );
}

#[test]
fn a_key_in_x_request_id_needs_a_patch() {
    let gateway = with_setting(&manifest("gateway"), "header: X-Request-ID");
    assert_finds(&gateway, &["error key-header-changed"]);
    let manager = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "preserve_external_request_id": true,
        "request_id_extension": {"typed_config": {"pack_trace_reason": false}},
    });
    let patch = json!({"operation": "MERGE", "value": {"typed_config": manager}});
    let patches = json!([{"applyTo": "NETWORK_FILTER", "patch": patch}]);
    let filter = json!({"kind": "EnvoyFilter", "spec": {"configPatches": patches}});
    assert_finds(&format!("{gateway}---\n{filter}"), &[]);
}
