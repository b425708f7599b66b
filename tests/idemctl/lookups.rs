//! What `add` writes so that a lookup is believed of its own service's runs, and of no others.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::add_settings::add_with;
use crate::check::{ORIGIN_DIFFERS, assert_finds, assert_names, findings_in};
use crate::check_wiring::edit_first_filter;
use crate::kubernetes::{OPTIONS, resources};
use crate::support::{Config, Reply, Request, Upstream, unique};
use crate::tool::{TempFile, idemctl};

fn lookup(cluster: &str) -> Value {
    json!({"cluster": cluster, "path": "/outcomes/{run}"})
}

/// `/` is split between `service` and `canary`, and `/refunds` is another service's.
fn split(canary: u16) -> String {
    let shares = ["service", "canary"].map(|name| json!({"name": name, "weight": 1}));
    let routes = json!([
        {"match": {"prefix": "/refunds"}, "route": {"cluster": "refunds"}},
        {"match": {"prefix": "/"}, "route": {"weighted_clusters": {"clusters": shares}}},
    ]);
    let plain =
        plain_with(|manager| manager["route_config"]["virtual_hosts"][0]["routes"] = routes);
    let config = Config::from_yaml(&plain).cluster("canary", canary);
    config.cluster("refunds", canary).bootstrap.to_string()
}

#[test]
fn a_routes_weighted_clusters_are_one_service_unless_the_user_says_otherwise() {
    let own = json!({"match": {"path": "/refunds"}, "lookup": lookup("refunds")});
    let canary = json!({"match": {"path": "/new"}, "lookup": lookup("canary")});
    let settings = json!({"lookup": lookup("service"), "routes": [own, canary]});
    let without = add_with("--memory", json!({}), &split(1)).out;
    for (options, input) in [("--memory", split(1)), ("--update", without)] {
        let added = add_with(options, settings.clone(), &input);
        assert!(
            added.err.contains(r#"also answers for ["canary"]"#),
            "{}",
            added.err
        );
        let config = Config::from_yaml(&added.out);
        assert_eq!(config.setting("lookup")["services"], json!(["canary"]));
        assert_eq!(config.setting("routes")[0], own);
        assert_eq!(
            config.setting("routes")[1]["lookup"]["services"],
            json!(["service"])
        );
    }
    let mut alone = lookup("service");
    alone["services"] = json!([]);
    let added = add_with("--memory --inline", json!({"lookup": alone}), &split(1));
    assert_eq!(Config::from_yaml(&added.out).setting("lookup"), alone);
}

#[test]
fn a_lookup_must_not_answer_for_a_part_of_a_detached_route() {
    let mut alone = lookup("service");
    alone["services"] = json!([]);
    let has_own_route = split(1).replace(r#""cluster":"refunds""#, r#""cluster":"canary""#);
    for (lookup, input) in [(alone, split(1)), (lookup("service"), has_own_route)] {
        let settings = TempFile::new(".json", json!({"lookup": lookup}).to_string());
        let add = idemctl(&format!("add - --memory --config {settings}"));
        add.input(input).fails(1, "lookup-misses-cluster");
    }
}

#[tokio::test]
async fn the_origin_says_which_of_a_routes_clusters_had_the_run() {
    let (service, canary) = (Upstream::start(), Upstream::start());
    let mut alone = lookup("service");
    alone["services"] = json!([]);
    // `check` would fail this, but it cannot see routes that a control plane sends.
    let added = add_with("--memory", json!({}), &split(canary.port));
    let config = Config::from_yaml(&added.out).upstream(service.port);
    let envoy = config.settings(json!({"lookup": alone})).start().await;
    service.handle(|seen| match seen.target.starts_with("/outcomes/") {
        true => Reply::status(200).header("idempotency-outcome", "not-run"),
        false => Reply::status(500),
    });
    canary.handle(|_| Reply::status(500));

    for _ in 0..24 {
        let path = unique("/pay");
        let request = Request::post(&path).key(&path).body("{}");
        let first = envoy.send(&request).await;
        assert_eq!(
            first.assert_fresh(500).header("idempotency-proxy-cluster"),
            None
        );
        let is_deniable = service.runs(&path) == 1;
        let retry = envoy.send(&request).await;
        let runs = service.runs(&path) + canary.runs(&path);
        assert_eq!(
            (retry.status, runs),
            if is_deniable { (500, 2) } else { (502, 1) }
        );
    }
}

#[test]
fn a_released_origin_passes_until_a_lookup_needs_its_mark_and_an_update_completes_it() {
    let added = add_with("--memory", json!({}), &split(1)).out;
    let released = edit_first_filter(Config::from_yaml(&added), "idempotency_origin", |origin| {
        let filters = origin["http_filters"].as_array_mut().unwrap();
        filters.retain(|filter| filter["name"] != "idempotency_send_once");
        let marks = &mut filters[0]["typed_config"]["mutations"]["response_mutations"];
        marks.as_array_mut().unwrap().truncate(1);
    });
    assert_finds(released.clone(), &[]);
    let elsewhere = json!([{"match": {"path": "/refunds"}, "lookup": lookup("refunds")}]);
    assert_finds(released.clone().settings(json!({"routes": elsewhere})), &[]);
    let mut of_both = lookup("service");
    of_both["services"] = json!(["canary"]);
    let asking = released.settings(json!({"lookup": of_both}));
    assert_names(asking.clone(), ORIGIN_DIFFERS, "idempotency-proxy-cluster");

    let old = asking
        .settings(json!({"record_format": 2}))
        .bootstrap
        .to_string();
    let updated = idemctl("add - --update").input(old).ok().out;
    assert!(!updated.contains("record_format"));
    assert_eq!(findings_in(&updated), [""; 0]);
    let origin =
        |text| Config::from_yaml(text).bootstrap["static_resources"]["listeners"][1].take();
    assert_eq!(origin(&updated), origin(&added));
}

/// The `services` that `add` gives a lookup in this cluster.
fn services(input: &[String], cluster: &str) -> Value {
    let settings = json!({"lookup": lookup(cluster)});
    let added = add_with(
        &format!("{OPTIONS} --json"),
        settings,
        &input.join("\n---\n"),
    )
    .json();
    let last = added["items"].as_array().unwrap().last().unwrap();
    let mut settings = match last["spec"]["jsonPatches"].as_array() {
        Some(patches) => {
            let plugin = &patches.last().unwrap()["operation"]["value"]["typed_config"]["config"];
            plugin["configuration"]["value"]
                .as_str()
                .unwrap()
                .parse()
                .unwrap()
        }
        None => last["spec"]["pluginConfig"].clone(),
    };
    assert_eq!(settings["lookup"]["cluster"], cluster);
    settings["lookup"]["services"].take()
}

fn resource(kind: &str, name: &str, spec: Value) -> String {
    json!({"kind": kind, "metadata": {"name": name, "namespace": "shop"}, "spec": spec}).to_string()
}

#[test]
fn istios_inbound_clusters_subsets_and_splits_are_one_service() {
    let name =
        |subset: &str, host: &str| format!("outbound|80|{subset}|{host}.shop.svc.cluster.local");
    let billing =
        json!({"selector": {"app": "billing"}, "ports": [{"port": 80, "targetPort": 8080}]});
    let billing = resource("Service", "billing", billing);
    let sidecar = [resources("sidecar"), billing.clone()];
    assert_eq!(
        services(&sidecar, &name("", "orders")),
        json!(["inbound|8080||"])
    );
    assert_eq!(services(&sidecar, &name("", "billing")), Value::Null);

    let subsets = json!({"host": "orders", "subsets": [{"name": "v1"}, {"name": "v2"}]});
    let to = |host| json!({"destination": {"host": host, "port": {"number": 80}}});
    let rules =
        json!({"http": [{"route": [to("orders"), to("canary")]}, {"route": [to("billing")]}]});
    let gateway = [
        resources("istio-gateway"),
        billing,
        resource("DestinationRule", "orders", subsets),
        resource("VirtualService", "public", rules),
    ];
    assert_eq!(
        services(&gateway, &name("v1", "orders")),
        json!([name("v2", "orders"), name("", "canary"), name("", "orders")])
    );
    assert_eq!(services(&gateway, &name("", "billing")), Value::Null);
}

#[test]
fn envoy_gateways_rules_with_the_same_backends_are_one_service() {
    let rule = |names: &[&str]| {
        let backends = names.iter().map(|name| json!({"name": name, "port": 80}));
        json!({"backendRefs": backends.collect::<Vec<_>>()})
    };
    let rules = [
        rule(&["orders"]),
        rule(&["billing"]),
        rule(&["orders"]),
        rule(&["orders", "billing"]),
        rule(&[]),
    ];
    let input = [
        resources("envoy-gateway"),
        resource("HTTPRoute", "api", json!({"rules": rules})),
    ];
    let name = |index| format!("httproute/shop/api/rule/{index}");
    assert_eq!(services(&input, &name(0)), json!([name(2)]));
    assert_eq!(services(&input, &name(1)), Value::Null);
    assert_eq!(services(&input[..1], &name(0)), Value::Null);
}

#[test]
fn a_patched_in_origin_is_edited_only_once_a_lookup_needs_its_mark() {
    const MARK: &str = "idempotency-proxy-cluster";
    for (name, cluster) in [
        ("gateway-api", "outbound|80||a.b"),
        ("envoy-gateway", "httproute/a/b/rule/0"),
    ] {
        let input = resources(name);
        let added = add_with(OPTIONS, json!({}), &input).out;
        assert!(added.contains(MARK));
        let live = format!("{input}---\n{}", added.replace(MARK, "x-other"));
        assert!(!add_with(OPTIONS, json!({}), &live).out.contains(MARK));
        let asking = add_with(OPTIONS, json!({"lookup": lookup(cluster)}), &live);
        assert!(asking.out.contains(MARK) && asking.err.contains("mark their clusters"));
    }
}
