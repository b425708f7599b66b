//! Workloads in Istio's mesh, behind a sidecar or a waypoint.

use idempotency_core::config::{self, Module};
use serde_json::{Value, json};

use super::{NATIVE, OPTIONS, add, resource, resources, settings, with};
use crate::check::findings_in;

fn namespace(labels: Value) -> Value {
    json!({"kind": "Namespace", "metadata": {"name": "shop", "labels": labels}})
}

#[test]
fn every_version_behind_a_service_finds_the_same_records() {
    let (_file, options) = settings(json!({"caller": []}));
    let whole = resources("sidecar");
    let (stable, service) = whole.split_once("---\n").unwrap();
    let version = |version: &str| {
        let named = stable.replacen("name: orders", &format!("name: orders-{version}"), 1);
        named.replace("app: orders", &format!("app: orders, version: {version}"))
    };
    let both = [&version("v1"), &version("v2"), service].join("---\n");
    let printed = add(&both, &options).ok().out;
    assert_eq!(
        printed
            .matches("namespace: idempotency-shop-orders\n")
            .count(),
        2
    );
    add(&[stable, &version("v2"), service].join("---\n"), &options).fails(1, "overlap");
}

#[test]
fn a_grpc_service_is_told_what_its_module_does_for_calls() {
    let input = with(
        &resources("sidecar").replace("name: http,", "name: grpc-api,"),
        &[namespace(json!({"istio-injection": "enabled"}))],
    );
    let line = |options: &str| add(&input, options).ok().last_note().to_owned();
    let (_file, off) = settings(json!({"grpc": false}));
    let nothing = "Deployment shop/orders: on the pods' port 8080, protects nothing, since it serves only gRPC, and `grpc` is false";
    assert_eq!(line(&off), nothing);
    let (file, _) = settings(json!({"grpc": true}));
    let native = line(&format!("{NATIVE} --config {file}"));
    assert!(
        native.contains(
            "protects keyed gRPC calls; not port 5672 of Service shop/orders, whose protocol is tcp"
        ),
        "{native}"
    );
    let by_default = config::Config::parse_for(Module::Wasm, b"")
        .unwrap()
        .policy
        .grpc;
    let once = "protects keyed gRPC calls (each runs once, but Wasm cannot replay it)";
    assert!(line(OPTIONS).contains(if by_default { once } else { nothing }));
}

#[test]
fn a_workload_is_protected_only_if_it_has_a_sidecar() {
    let input = resources("sidecar");
    let unknown = add(&input, OPTIONS).ok();
    assert!(
        unknown
            .last_note()
            .contains("not protected unless its pods have Istio's sidecar")
    );
    let opted_out = input.replace(
        "{labels: {app: orders}}",
        "{labels: {app: orders, sidecar.istio.io/inject: 'false'}}",
    );
    for input in [
        with(&input, &[namespace(json!({}))]),
        with(&opted_out, &[namespace(json!({"istio.io/rev": "a"}))]),
    ] {
        assert_eq!(add(&input, OPTIONS).fails(1, "shows no proxy").out, "");
    }
}

#[test]
fn in_ambient_mode_the_waypoint_is_protected_or_the_reason_is_given() {
    let ambient = |labels: Value, more: &[Value]| {
        with(&with(&resources("sidecar"), &[namespace(labels)]), more)
    };
    let bare = ambient(json!({"istio.io/dataplane-mode": "ambient"}), &[]);
    let by_label = resources("sidecar").replace(
        "{labels: {app: orders}}",
        "{labels: {app: orders, istio.io/dataplane-mode: ambient}}",
    );
    for input in [bare, by_label] {
        assert_eq!(add(&input, NATIVE).fails(1, "has no waypoint").out, "");
    }
    let labels = json!({"istio.io/dataplane-mode": "ambient", "istio.io/use-waypoint": "waypoint"});
    add(&ambient(labels.clone(), &[]), NATIVE)
        .fails(2, "gateways.gateway.networking.k8s.io waypoint -n shop");
    let input = ambient(
        labels,
        &[resource(
            "Gateway",
            "waypoint",
            json!({"gatewayClassName": "istio-waypoint"}),
        )],
    );
    assert_eq!(
        add(&input, OPTIONS)
            .fails(1, "give --native or --inline")
            .out,
        ""
    );

    for options in [NATIVE, &format!("{OPTIONS} --inline")] {
        let added = add(&input, options).ok();
        assert!(
            added
                .last_note()
                .contains("protected only through Service shop/orders, by its waypoint")
        );
        assert_eq!(findings_in(&added.out), [""; 0]);
        assert_eq!(
            add(&format!("{input}---\n{}", added.out), options).ok().out,
            added.out
        );
        for item in add(&input, options).json()["items"].as_array().unwrap() {
            assert_eq!(item["spec"]["targetRefs"][0]["name"], "waypoint");
        }
    }
}
