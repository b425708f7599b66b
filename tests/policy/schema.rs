//! `envoy/config.schema.json`.

use std::process::Command;

use idempotency_core::config;
use serde_json::{Value, json};

use crate::policy_files;
use crate::site::output_of;
use crate::support::{Config, repo_path};

const SCHEMA: &str = "envoy/config.schema.json";

#[test]
fn the_committed_schema_is_current() {
    let committed: Value =
        serde_json::from_slice(&std::fs::read(repo_path(SCHEMA)).unwrap()).unwrap();
    assert!(committed == config::schema(), "run `make schema`");
}

#[test]
fn every_setting_is_in_the_reference() {
    let page = std::fs::read_to_string(repo_path("docs/settings.md")).unwrap();
    for name in config::schema()["properties"].as_object().unwrap().keys() {
        assert!(page.contains(&format!("| `{name}` |")), "{name}");
    }
}

fn shipped_settings() -> Vec<Value> {
    let mut all: Vec<Value> = policy_files::all().into_iter().map(|it| it.1).collect();
    for file in ["envoy", "redis", "redis-cluster", "jwt-cors"] {
        Config::shipped(&format!("envoy/{file}.yaml")).edit_plugin(|plugin| {
            let text = plugin["configuration"]["value"].as_str().unwrap();
            all.push(serde_json::from_str(text).unwrap());
        });
    }
    for file in ["gateway", "sidecar"] {
        let text = std::fs::read_to_string(repo_path(&format!("envoy/istio/{file}.yaml"))).unwrap();
        for document in serde_norway::Deserializer::from_str(&text) {
            let manifest: Value = serde::Deserialize::deserialize(document).unwrap();
            all.extend(manifest.pointer("/spec/pluginConfig").cloned());
        }
    }
    all
}

#[tokio::test]
#[ignore = "needs Python's jsonschema; run by `make test-schema`"]
async fn a_real_validator_agrees_with_the_module() {
    let mut right = shipped_settings();
    right.extend([
        json!({}),
        json!({"role": "bridge"}),
        json!({"key": [{"json": ""}, {"query": "q"}], "first_sent_header": "First-Sent"}),
        json!({"fingerprint": "json", "fingerprint_ignore": ["host", "/at"]}),
        json!({"key_scope": "global", "key_format": "uuid", "replay_headers": {"echo": ["X-Id"]}}),
        json!({"ttl": 0.5, "max_request_size": 1024, "store": {"memory": {}}}),
        json!({"store": {"redis": {"cluster": "c", "topology": "single"}}}),
        json!({"protection": {"mode": "sign", "keys": [{"id": "a", "env": "A"}]}}),
        json!({"caller": [{"cookie": "sid"}, {"property": ["source", "address"]}]}),
        json!({"routes": [{"match": {"path": "/a/{id}"}, "forward": null, "replay_header": null}]}),
    ]);
    let wrong = [
        json!([]),
        json!({"requireKey": true}),
        json!({"store": {"redis": {"cluster": "c"}}}),
        json!({"ttl": 0}),
        json!({"ttl": "soon"}),
        json!({"ttl": null}),
        json!({"max_request_size": -1}),
        json!({"mismatch_status": 418}),
        json!({"on_concurrent": "queue"}),
        json!({"store_statuses": ["6xx"]}),
        json!({"header": "two words"}),
        json!({"key_from_body": "id"}),
        json!({"methods": []}),
        json!({"key": []}),
        json!({"key": [{"cookie": "k"}]}),
        json!({"fingerprint": "json", "fingerprint_ignore": ["at"]}),
        json!({"replay_headers": {"copy": ["X-Id"]}}),
        json!({"caller": [{"query": "user"}]}),
        json!({"caller": [{"property": []}]}),
        json!({"store": {"redis": {}}}),
        json!({"forward": {"timeout": "1s"}}),
        json!({"protection": {"keys": []}}),
        json!({"routes": [{"ttl": 1}]}),
        json!({"routes": [{"match": null}]}),
        json!({"routes": [{"match": {"methods": []}}]}),
        json!({"routes": [{"match": {"path": "orders"}}]}),
        json!({"routes": [{"match": {}, "namespace": "a"}]}),
    ];

    let cases: Vec<&Value> = right.iter().chain(&wrong).collect();
    let mut python = Command::new(repo_path(".tools/python-checks/bin/python"));
    python.args([repo_path("tests/policy/validate.py"), repo_path(SCHEMA)]);
    let verdicts = output_of(python.args(cases.iter().map(ToString::to_string))).await;
    let verdicts: Vec<bool> = serde_json::from_str(&verdicts).unwrap();
    assert_eq!(verdicts.len(), cases.len());
    for (case, schema_accepts) in cases.into_iter().zip(verdicts) {
        let module_accepts = config::Config::parse(case.to_string().as_bytes()).is_ok();
        let expected = [right.contains(case); 2];
        assert_eq!([schema_accepts, module_accepts], expected, "{case}");
    }
}
