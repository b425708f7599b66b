//! What `add` and `check` print for Kubernetes. `make test-mesh` and `make test-gateway` run it.

mod any_proxy;
mod envoy_gateway;
mod istio_gateways;
mod listeners;
mod plain_envoy;
mod workloads;

use serde_json::{Value, json};

use crate::support::repo_path;
use crate::tool::{TempFile, Tool, idemctl};

pub const OPTIONS: &str = "--redis redis:6379 --module oci://registry.test/idempotency:1";
const NATIVE: &str = "--redis redis:6379 --native --module file:///m/libidempotency.so";

pub fn resources(name: &str) -> String {
    std::fs::read_to_string(repo_path(&format!("tests/planes/resources/{name}.yaml"))).unwrap()
}

fn add(input: &str, options: &str) -> Tool {
    idemctl(&format!("add - {options}")).input(input)
}

pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let mut items = list["items"].as_array().unwrap().iter();
    items
        .find(|item| item["metadata"]["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {list}"))
}

fn settings(settings: Value) -> (TempFile, String) {
    let file = TempFile::new(".json", settings.to_string());
    let options = format!("{OPTIONS} --config {file}");
    (file, options)
}

fn with(input: &str, more: &[Value]) -> String {
    more.iter().fold(input.into(), |input, resource| {
        format!("{input}\n---\n{resource}\n")
    })
}

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": kind, "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

fn kinds(list: &Value) -> Vec<&str> {
    let items = list["items"].as_array().unwrap().iter();
    items.map(|item| item["kind"].as_str().unwrap()).collect()
}
