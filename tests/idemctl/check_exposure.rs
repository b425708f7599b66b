//! Ways for a client to reach the store, or routes that its listener lacks.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::add_settings::add_with;
use crate::check::{assert_finds, assert_names, shipped, with_action};
use crate::check_headers::{early, set};
use crate::support::{Config, Request, Upstream};
use crate::tool::idemctl;

const EXPOSED: &[&str] = &["error store-exposed"];

/// Inline, so that only the store can be reached.
fn choosing(field: &str, value: Value) -> Config {
    let inline = with_action(field, value).settings(json!({"forward": null}));
    inline.edit_listener("idempotency_origin", |origin| {
        origin["filter_chains"] = json!([])
    })
}

/// One of its clusters connects to any host.
fn on_redis_cluster(config: Config) -> Config {
    let sharded = Config::shipped("envoy/redis-cluster.yaml");
    let resources = &sharded.bootstrap["static_resources"];
    config
        .settings(json!({"store": sharded.setting("store")}))
        .edit_listener("idempotency_store", |listener| {
            *listener = resources["listeners"][2].clone()
        })
        .edit(|root| root["static_resources"]["clusters"] = resources["clusters"].clone())
}

fn by_header(manager: &mut Value) {
    let route = &mut manager["route_config"]["virtual_hosts"][0]["routes"][0];
    route["route"] = json!({"cluster_header": "x-to"});
}

#[test]
fn a_client_may_choose_a_cluster_only_where_the_bridge_turns_it_away() {
    let header = json!({"cluster_header": "x-to"});
    let lua = json!({"extension": {"name": "lua"}});
    let removal = json!(["X-Forwarded-Proto"]);
    for config in [
        choosing("cluster_header", "x-to".into()),
        choosing("request_mirror_policies", json!([header])),
        choosing("weighted_clusters", json!({"clusters": [header]})),
        choosing("inline_cluster_specifier_plugin", lua.clone()),
        choosing("cluster_specifier_plugin", "lua".into())
            .edit_routes(|table| table["cluster_specifier_plugins"] = json!([lua])),
    ] {
        assert_finds(config.clone(), &[]);
        assert_finds(on_redis_cluster(config.clone()), EXPOSED);
        assert_finds(
            config.edit_routes(|table| table["request_headers_to_remove"] = removal.clone()),
            EXPOSED,
        );
    }
    let tunnel = json!([{"upgrade_type": "CONNECT", "connect_config": {}}]);
    let action = json!({"cluster_header": "x-to", "upgrade_configs": tunnel});
    let route = json!({"match": {"connect_matcher": {}}, "route": action});
    assert_finds(
        shipped()
            .settings(json!({"forward": null}))
            .route(route.clone()),
        EXPOSED,
    );
    let input = plain_with(|manager| {
        let routes = &mut manager["route_config"]["virtual_hosts"][0]["routes"];
        routes.as_array_mut().unwrap().push(route);
    });
    let add = idemctl("add - --redis 127.0.0.1:6379").input(input);
    assert_eq!(add.fails(1, "error[store-exposed]").out, "");
}

#[test]
fn a_header_that_is_not_the_clients_exposes_nothing() {
    let open = on_redis_cluster(choosing("cluster_header", "x-to".into()));
    let internal =
        (open.clone()).edit_routes(|table| table["internal_only_headers"] = json!(["X-To"]));
    assert_finds(internal.clone(), &[]);
    assert_finds(early(open.clone(), json!([{"remove": "x-to"}])), &[]);
    assert_finds(early(open, json!([set("x-to", "service")])), &[]);
    let copied = json!([set("x-to", "%REQ(x-wish)%")]);
    assert_finds(early(internal.clone(), copied), EXPOSED);
    let believes_clients = internal.edit_http(|manager| {
        manager["use_remote_address"] = false.into();
        manager["internal_address_config"] = json!({"cidr_ranges": []});
    });
    assert_finds(believes_clients, EXPOSED);
}

#[test]
fn the_store_is_not_reached_by_another_name_or_over_tcp() {
    let alias = with_action("cluster", "all".into()).cluster("all", 1);
    let members = json!({"typed_config": {"clusters": ["idempotency_store"]}});
    assert_finds(
        alias.edit_cluster("all", |cluster| cluster["cluster_type"] = members),
        EXPOSED,
    );
    let proxy = "type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy";
    for filter in [
        json!({"typed_config": {"@type": proxy, "cluster": "idempotency_store"}}),
        json!({"name": "envoy.filters.network.sni_cluster"}),
    ] {
        let listener = json!({"name": "tcp", "filter_chains": [{"filters": [filter]}]});
        let config = shipped().edit(|root| {
            let listeners = &mut root["static_resources"]["listeners"];
            listeners.as_array_mut().unwrap().push(listener);
        });
        assert_finds(config, EXPOSED);
    }
}

#[tokio::test]
async fn a_client_cannot_send_a_request_round_an_added_origin() {
    let unguarded = with_action("cluster_header", "x-to".into());
    assert_names(
        unguarded,
        "warning origin-differs",
        "idempotency_loop_guard",
    );
    let added = add_with("--memory", json!({"caller": []}), &plain_with(by_header));
    assert!(!added.err.contains("warning"), "{}", added.err);
    let upstream = Upstream::start();
    let config = Config::from_yaml(&added.out).upstream(upstream.port);
    // Bounds the loop, should the guard fail.
    let few = json!({"thresholds": [{"max_requests": 8}]});
    let config = config.edit_cluster("idempotency_origin", |origin| {
        origin["circuit_breakers"] = few
    });
    let envoy = config.start().await;
    let to = |cluster| Request::post("/pay").header("x-to", cluster);
    envoy.send(&to("service").key("k")).await.assert_fresh(201);
    for request in [
        to("idempotency_origin"),
        to("idempotency_origin").header("x-to", "service"),
    ] {
        assert_eq!(envoy.send(&request).await.status, 403);
    }
}

/// A listener with two TLS servers, whose routes differ, after `add`.
fn two_servers(edit_first: impl FnOnce(&mut Value)) -> String {
    let config = Config::from_yaml(&plain_with(|_| {})).edit_listener("public", |listener| {
        let chain = |name: &str| {
            let mut chain = listener["filter_chains"][0].clone();
            chain["filter_chain_match"] = json!({"server_names": [name]});
            chain["filters"][0]["typed_config"]["route_config"]["virtual_hosts"][0]["domains"] =
                json!([name]);
            chain
        };
        let mut chains = json!([chain("www.test"), chain("partners.test")]);
        edit_first(&mut chains[0]["filters"][0]["typed_config"]);
        listener["filter_chains"] = chains;
    });
    config.bootstrap.to_string()
}

#[test]
fn a_client_must_not_choose_another_listeners_origin() {
    let add = idemctl("add - --memory").input(two_servers(by_header));
    add.fails(1, "error[origin-exposed]");
}

#[test]
fn an_origin_with_other_routes_is_picked_by_server_name_and_never_by_host() {
    let added = add_with("--memory", json!({"caller": []}), &two_servers(|_| {}));
    let forward = |cluster| json!({"cluster": cluster, "timeout": "15s"});
    let picked_by = |condition: &str| {
        let partners = forward("idempotency_origin_2");
        let routes = json!([{"match": {condition: "Partners.test"}, "forward": partners}]);
        json!({"caller": [], "forward": forward("idempotency_origin"), "routes": routes})
    };
    let config = |condition| Config::from_yaml(&added.out).settings(picked_by(condition));
    assert_finds(config("server_name"), &[]);
    assert_names(config("host"), "error invalid-setting", "server_name");
}

#[test]
fn an_upgrade_with_its_own_filters_needs_the_filter_too() {
    let upgrading = |kind: &str, skipped: usize| {
        shipped().edit_http(|manager| {
            let filters = &manager["http_filters"].as_array().unwrap()[skipped..];
            manager["upgrade_configs"] = json!([{"upgrade_type": kind, "filters": filters}]);
        })
    };
    assert_finds(upgrading("websocket", 1), &["warning upgrade-unprotected"]);
    for config in [
        upgrading("websocket", 0),
        upgrading("websocket", 2),
        upgrading("CONNECT", 1),
    ] {
        assert_finds(config, &[]);
    }
}
