//! What holds for Istio's gateways, its sidecars and Envoy Gateway alike.

use serde_json::{Value, json};

use super::{OPTIONS, add, resource, resources, settings, with};
use crate::check::findings_in;
use crate::tool::{PLAIN, idemctl};

#[test]
fn each_result_passes_check_and_is_the_same_a_second_time() {
    let (_file, wasm) = settings(json!({"caller": [{"header": "x-user"}]}));
    let native = wasm.replace(
        "oci://registry.test/idempotency:1",
        "file:///m/idempotency.so --native",
    );
    for name in ["istio-gateway", "gateway-api", "sidecar", "envoy-gateway"] {
        for options in [&wasm, &native, &format!("{wasm} --inline --replicas 1")] {
            let input = resources(name);
            let once = add(&input, options).ok().out;
            assert_eq!(findings_in(&once), [""; 0], "{name} {options}");
            let again = add(&format!("{input}---\n{once}"), options);
            if name != "envoy-gateway" {
                assert_eq!(again.ok().out, once);
            }
        }
    }
}

#[test]
fn an_update_names_the_rights_that_an_earlier_acl_user_lacks() {
    let login = "--username idempotency --password-env PASSWORD";
    let grant = "ACL SETUSER idempotency +info +wait";
    let (input, options) = (resources("sidecar"), format!("{OPTIONS} {login}"));
    let first = add(&input, &options).ok();
    assert!(!first.err.contains(grant), "{}", first.err);
    let again = add(&format!("{input}---\n{}", first.out), &options).ok();
    assert!(again.err.contains(grant), "{}", again.err);

    let plain = idemctl(&format!("add {PLAIN} --redis redis:6379 {login}")).ok();
    let updated = add(&plain.out, "--update").ok();
    assert!(updated.err.contains(grant), "{}", updated.err);
}

#[test]
fn the_defaults_are_not_written_and_a_new_caller_is_warned_of() {
    for name in ["istio-gateway", "sidecar", "envoy-gateway"] {
        let added = add(&resources(name), OPTIONS).ok();
        let text = added.out.replace("idempotency_send_once", "");
        for setting in ["caller", "send_once", "unknown_statuses"] {
            assert!(!text.contains(setting), "{setting} in {text}");
        }
        assert!(
            !added.err.contains("warning") && !added.err.contains("Retry-After"),
            "{}",
            added.err
        );
        let inline = add(&resources(name), &format!("{OPTIONS} --inline")).ok();
        assert_eq!(inline.err.matches("Retry-After").count(), 1);
    }
    let input = resources("sidecar");
    let first = add(&input, OPTIONS).ok();
    let (_file, options) = settings(json!({"caller": []}));
    let moved = add(&format!("{input}---\n{}", first.out), &options).ok();
    assert!(
        moved.err.contains("`caller` changes") && !moved.err.contains("`namespace`"),
        "{}",
        moved.err
    );
}

#[test]
fn it_says_protects_only_of_what_it_protects() {
    let exempt = json!({"routes": [{"match": {"path": "/a"}, "mode": "off"}]});
    for (given, expected) in [
        (json!({}), "protects keyed requests and keyed gRPC calls"),
        (
            json!({"grpc": false}),
            "protects keyed requests; not gRPC calls, since `grpc` is false",
        ),
        (json!({"mode": "observe"}), "protects nothing, until "),
        (exempt, r#"; not /a, since `mode` is "off""#),
    ] {
        let (_file, options) = settings(given);
        for name in ["sidecar", "envoy-gateway"] {
            let added = add(&resources(name), &options).ok();
            assert!(added.last_note().contains(expected), "{}", added.err);
        }
    }
}

#[test]
fn a_new_filter_needs_a_store() {
    for name in ["gateway-api", "envoy-gateway", "sidecar"] {
        add(&resources(name), "--module oci://idempotency").fails(2, "needs a store");
    }
    let added = add(
        &resources("gateway-api"),
        "--module oci://idempotency --memory",
    )
    .ok();
    assert!(added.err.contains("each pod keeps its own records"));
    assert!(!added.out.contains("idempotency_store"));
}

#[test]
fn an_update_keeps_inline_routes_moves_the_bridge_and_names_lost_tls() {
    let stream = json!({"match": {"path": "/stream"}, "forward": null});
    let (_file, options) = settings(json!({"routes": [stream]}));
    let input = resources("gateway-api");
    let once = add(&input, &format!("{options} --tls")).ok().out;
    assert_eq!(once.matches("forward: null").count(), 4, "{once}");
    let live = format!("{input}---\n{once}");
    assert_eq!(add(&live, &format!("{OPTIONS} --tls")).ok().out, once);
    assert!(
        add(&live, OPTIONS)
            .ok()
            .err
            .contains("no longer reached over TLS")
    );

    let input = resources("envoy-gateway");
    let once = add(&input, "--redis redis:6379 --module file:///old.wasm")
        .ok()
        .out;
    let moved = add(&format!("{input}---\n{once}"), "--module file:///new.wasm")
        .ok()
        .out;
    assert!(moved.contains("idempotency_bridge") && !moved.contains("old.wasm"));
}

#[test]
fn what_is_missing_or_unsafe_is_refused_with_nothing_printed() {
    let part = |name, index| {
        resources(name)
            .split("---\n")
            .nth(index)
            .unwrap()
            .to_owned()
    };
    let with = |more: Value| format!("{}---\n{more}", resources("envoy-gateway"));
    let hidden_key =
        with(json!({"kind": "SecurityPolicy", "spec": {"apiKeyAuth": {"sanitize": true}}}));
    let injected = with(json!({"kind": "HTTPRouteFilter", "spec": {"credentialInjection": {}}}));
    let reference = "spec: {parametersRef: {name: mine, namespace: eg}, controllerName";
    let referring = resources("envoy-gateway").replace("spec: {controllerName", reference);
    let native = format!("{OPTIONS} --native");
    for (input, options, code, cause) in [
        (
            part("istio-gateway", 0),
            OPTIONS,
            2,
            "kubectl get service -A -l istio=ingressgateway",
        ),
        (
            part("gateway-api", 0),
            OPTIONS,
            2,
            "kubectl get service edge-istio -n shop",
        ),
        (
            part("sidecar", 0),
            OPTIONS,
            2,
            "kubectl get service -n shop",
        ),
        (
            part("sidecar", 1),
            OPTIONS,
            2,
            "a Gateway, a Deployment or a StatefulSet",
        ),
        (
            part("envoy-gateway", 1),
            OPTIONS,
            2,
            "kubectl get gatewayclass eg",
        ),
        (referring, OPTIONS, 2, "kubectl get envoyproxy mine -n eg"),
        (resources("gateway-api"), "", 2, "oci://"),
        (resources("gateway-api"), &native, 2, "file://"),
        (hidden_key, OPTIONS, 1, "no API key"),
        (injected, OPTIONS, 1, "the same credentials"),
    ] {
        assert_eq!(add(&input, options).fails(code, cause).out, "");
    }
}

#[test]
fn the_cors_policies_of_resources_let_the_key_through() {
    let cors = json!({"allowHeaders": ["Authorization"]});
    let on = |gateway: &str| json!([{"kind": "Gateway", "name": gateway}]);
    let route = |gateway| {
        resource(
            "HTTPRoute",
            gateway,
            json!({"parentRefs": on(gateway), "rules": [{"filters": [{"type": "CORS", "cors": cors}]}]}),
        )
    };
    for (name, policy) in [
        (
            "envoy-gateway",
            resource(
                "SecurityPolicy",
                "web",
                json!({"targetRefs": on("edge"), "cors": cors}),
            ),
        ),
        ("gateway-api", route("edge")),
        (
            "istio-gateway",
            resource(
                "VirtualService",
                "web",
                json!({"http": [{"corsPolicy": cors}]}),
            ),
        ),
    ] {
        let more = [policy.clone(), route("another")];
        let added = add(&with(&resources(name), &more), OPTIONS).json();
        let (mended, ours) = added["items"].as_array().unwrap().split_last().unwrap();
        let lists = r#"{"allowHeaders":["Authorization","idempotency-key"],"exposeHeaders":["idempotent-replayed","retry-after"]}"#;
        assert!(
            mended["metadata"] == policy["metadata"] && mended.to_string().contains(lists),
            "{mended}"
        );
        assert_eq!(findings_in(&added.to_string()), [""; 0]);
        assert_eq!(
            findings_in(&with(&policy.to_string(), ours)),
            ["error cors-blocks-key", "warning cors-hides-headers"]
        );
    }
}
