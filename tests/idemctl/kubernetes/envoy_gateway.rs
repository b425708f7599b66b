//! Envoy Gateway, with its policies and its `EnvoyProxy`.

use serde_json::{Value, json};

use super::{NATIVE, OPTIONS, add, kinds, named, resource, resources, settings, with};
use crate::check::findings_in;

/// The xDS listeners that Envoy Gateway's filter goes on.
fn patched_listeners(list: &Value) -> Vec<&str> {
    let patches = named(list, "idempotency-edge-filter")["spec"]["jsonPatches"]
        .as_array()
        .unwrap();
    let ours = patches
        .iter()
        .filter(|patch| patch["operation"]["value"]["name"] == "idempotency");
    ours.map(|patch| patch["name"].as_str().unwrap()).collect()
}

fn controller(config: Value) -> Value {
    json!({"kind": "ConfigMap", "metadata": {"name": "envoy-gateway-config", "namespace": "gateways"}, "data": {"envoy-gateway.yaml": config.to_string()}})
}

#[test]
fn a_gateway_gets_a_caller_only_if_its_own_policies_hide_the_credentials() {
    let policy = |gateway: &str, mut spec: Value| {
        spec["targetRefs"] = json!([{"kind": "Gateway", "name": gateway}]);
        json!({"kind": "SecurityPolicy", "metadata": {"name": gateway, "namespace": "shop"}, "spec": spec})
    };
    let other = policy("other", json!({"apiKeyAuth": {"sanitize": true}}));
    let with = |spec| {
        format!(
            "{}---\n{}\n---\n{other}\n",
            resources("envoy-gateway"),
            policy("edge", spec)
        )
    };
    let keys = |id: &str| json!({"apiKeyAuth": {"sanitize": true, "forwardClientIDHeader": id}});
    let side = json!({"name": "a", "extractFrom": {"headers": [{"name": "x-service"}]}});
    for spec in [
        json!({"jwt": {"providers": [{"name": "members"}]}}),
        json!({"jwt": {"providers": [side]}}),
        json!({"apiKeyAuth": {"extractFrom": [{"headers": ["x-api-key"]}]}}),
        keys("x-client-id"),
    ] {
        assert!(!add(&with(spec), OPTIONS).ok().out.contains("caller"));
    }
    let named = add(&with(keys("x-who")), OPTIONS).ok().out;
    assert!(
        named.contains(r#""caller": [{"header":"x-who"}]"#),
        "{named}"
    );

    // An earlier `add` named the claims, and the records stay where they are.
    let input = with(json!({"jwt": {"providers": [{"name": "members"}]}}));
    let (_file, options) =
        settings(json!({"caller": [{"jwt_claim": "iss"}, {"jwt_claim": "sub"}]}));
    let once = add(&input, &options).ok().out;
    let (_file, options) = settings(json!({"require_key": true}));
    let again = add(&format!("{input}---\n{once}"), &options).ok();
    assert!(!again.err.contains("`caller` changes"), "{}", again.err);
}

#[test]
fn an_envoy_proxy_is_made_and_attached_or_else_keeps_its_own() {
    let made = add(
        &resources("envoy-gateway"),
        &format!("{OPTIONS} --password-env PASSWORD"),
    )
    .json();
    let reference = &named(&made, "edge")["spec"]["infrastructure"]["parametersRef"];
    let pods = &named(&made, reference["name"].as_str().unwrap())["spec"]["provider"]["kubernetes"]
        ["envoyDeployment"];
    assert_eq!(
        pods["pod"]["volumes"][0]["image"]["reference"],
        "registry.test/idempotency:1"
    );
    assert_eq!(
        pods["container"]["env"][0]["valueFrom"]["secretKeyRef"]["key"],
        "PASSWORD"
    );

    let bootstrap = json!({"type": "Merge", "value": "stats_flush_interval: 9s\n"});
    let metadata = json!({"name": "mine", "namespace": "shop", "resourceVersion": "7"});
    let own = json!({"kind": "EnvoyProxy", "metadata": metadata, "spec": {"concurrency": 3, "bootstrap": bootstrap}});
    let reference = "  infrastructure: {parametersRef: {name: mine}}\n  listeners:";
    let input = resources("envoy-gateway").replace("  listeners:", reference);
    let kept = add(&format!("{input}---\n{own}"), OPTIONS).json();
    let proxy = named(&kept, "mine");
    let text = proxy["spec"]["bootstrap"]["value"].as_str().unwrap();
    assert!(
        text.starts_with("stats_flush_interval: 9s\n") && text.contains("InternalListener"),
        "{text}"
    );
    assert!(proxy["spec"]["concurrency"] == 3 && proxy["metadata"]["resourceVersion"].is_null());
    assert!(!kept.to_string().contains(r#""kind":"Gateway","metadata""#));
}

#[test]
fn a_new_envoy_proxy_keeps_what_its_class_and_its_controller_set() {
    let spec = json!({
        "bootstrap": {"type": "Merge", "value": "stats_flush_interval: 9s\n"},
        "logging": {"level": {"default": "debug"}},
        "provider": {"type": "Kubernetes", "kubernetes": {"envoyDaemonSet": {}}},
    });
    let reference = "spec: {parametersRef: {name: shared, namespace: shop}, controllerName";
    let of_class = resources("envoy-gateway").replace("spec: {controllerName", reference);
    for input in [
        with(&of_class, &[resource("EnvoyProxy", "shared", spec.clone())]),
        with(
            &resources("envoy-gateway"),
            &[controller(json!({"envoyProxy": spec}))],
        ),
    ] {
        let added = add(&input, OPTIONS).json();
        assert_eq!(
            kinds(&added),
            [
                "EnvoyProxy",
                "Gateway",
                "EnvoyPatchPolicy",
                "EnvoyPatchPolicy"
            ]
        );
        let own = &named(&added, "idempotency-edge")["spec"];
        assert_eq!(
            (&own["mergeType"], &own["logging"]),
            (&json!("StrategicMerge"), &spec["logging"])
        );
        let bootstrap = own["bootstrap"]["value"].as_str().unwrap();
        assert!(
            bootstrap.starts_with("stats_flush_interval: 9s\n")
                && bootstrap.contains("InternalListener")
        );
        let pods = own["provider"]["kubernetes"].as_object().unwrap();
        assert_eq!(Vec::from_iter(pods.keys()), ["envoyDaemonSet"]);
    }
}

#[test]
fn the_secret_goes_where_the_proxies_run() {
    let own_namespace =
        json!({"provider": {"kubernetes": {"deploy": {"type": "GatewayNamespace"}}}});
    let labels = json!({"gateway.envoyproxy.io/owning-gateway-name": "edge"});
    let pods = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"image": "envoyproxy/envoy"}]}});
    let proxies = resource("Deployment", "edge", json!({"template": pods}));
    for (more, expected) in [
        (
            vec![controller(own_namespace), proxies],
            "kubectl -n shop create secret",
        ),
        (
            vec![controller(json!({}))],
            "kubectl -n gateways create secret",
        ),
        (
            vec![],
            "in Gateway Namespace Mode, create it in shop instead",
        ),
    ] {
        let notes = add(
            &with(&resources("envoy-gateway"), &more),
            &format!("{OPTIONS} --password-env P"),
        )
        .ok()
        .err;
        assert!(
            notes.contains(expected) && !notes.contains("Deployment"),
            "{notes}"
        );
    }
}

#[test]
fn http3_listeners_get_the_filter_but_no_guard() {
    let policy = |section: Option<&str>, mut spec: Value| {
        spec["targetRefs"] = json!([{"kind": "Gateway", "name": "edge", "sectionName": section}]);
        resource("ClientTrafficPolicy", section.unwrap_or("all"), spec)
    };
    let http3 = json!({"http3": {}});
    let by_port = controller(json!({"runtimeFlags": {"enabled": ["XDSNameSchemeV2"]}}));
    let (www, quic) = ("shop/edge/www", "shop/edge/www-quic");
    let with_quic = vec!["shop/edge/http", www, quic, www, quic];
    let without = vec!["shop/edge/http", www, www];
    for (more, expected) in [
        (vec![policy(None, http3.clone())], &with_quic),
        (vec![policy(Some("partners"), http3.clone())], &with_quic),
        (
            vec![
                policy(None, http3.clone()),
                policy(Some("www"), json!({})),
                policy(Some("partners"), json!({})),
            ],
            &without,
        ),
        (
            vec![policy(
                None,
                json!({"http3": {}, "tls": {"clientValidation": {}}}),
            )],
            &without,
        ),
        (
            vec![policy(None, http3), by_port],
            &vec!["tcp-8080", "tcp-8443", "udp-8443", "tcp-8443", "udp-8443"],
        ),
    ] {
        for options in [OPTIONS, NATIVE] {
            let added = add(&with(&resources("envoy-gateway"), &more), options).json();
            assert_eq!(&patched_listeners(&added), expected, "{more:?}");
            let guards = added
                .to_string()
                .matches(r#""name":"idempotency_guard""#)
                .count();
            assert_eq!(guards, if options == NATIVE { 3 } else { 0 });
        }
    }
}

#[test]
fn check_finds_the_traps_of_an_extension_policy() {
    let gateway = json!({"kind": "Gateway", "name": "edge"});
    let policy = |name: &str, target: &Value, spec: Value| {
        let mut policy = json!({"kind": "EnvoyExtensionPolicy", "metadata": {"name": name, "namespace": "shop"}, "spec": spec});
        policy["spec"]["targetRefs"] = json!([target]);
        policy
    };
    let ours = |config: Value| {
        let entry = |config| json!({"code": {"image": {"url": "registry.test/idempotency:1"}}, "config": config});
        policy(
            "mine",
            &gateway,
            json!({"wasm": [entry(json!({"role": "reader"})), entry(config)]}),
        )
    };
    let moves = ["rbac", "local_ratelimit", "ratelimit"]
        .map(|gate| json!({"name": format!("envoy.filters.http.{gate}"), "before": "envoy.filters.http.wasm"}));
    let ordered = json!({"kind": "EnvoyProxy", "spec": {"filterOrder": moves}});
    let sound = ours(json!({"caller": []}));
    let verifier =
        json!({"kind": "SecurityPolicy", "spec": {"jwt": {"providers": [{"name": "members"}]}}});
    let retries = json!({"kind": "BackendTrafficPolicy", "spec": {"retry": {}}});
    let on_route = policy(
        "script",
        &json!({"kind": "HTTPRoute", "name": "pay"}),
        json!({"lua": []}),
    );
    let one_origin = ours(json!({"caller": [], "forward": {"cluster": "origin"}}));
    for (items, expected) in [
        (json!([sound, ordered]), &[][..]),
        (json!([sound]), &["error gate-after-filter"]),
        (
            json!([ours(json!({"ttll": 1})), ordered]),
            &["error invalid-setting"],
        ),
        (
            json!([sound, ordered, on_route]),
            &["error route-unprotected"],
        ),
        (json!([sound, ordered, retries]), &[]),
        (
            json!([ours(json!({"send_once": false})), ordered, retries]),
            &["error unsafe-retry"],
        ),
        (
            json!([one_origin, ordered]),
            &["error origin-routes-differ"],
        ),
        (
            json!([
                ours(json!({"caller": [{"jwt_claim": "sub"}]})),
                ordered,
                verifier
            ]),
            &["error jwt-strips-identity"],
        ),
    ] {
        let list = json!({"kind": "List", "items": items});
        assert_eq!(
            findings_in(&format!("{}---\n{list}", resources("envoy-gateway"))),
            expected
        );
    }
}
