//! `idemctl check` on the listeners and clusters around the filter.

use serde_json::{Value, json};

use crate::check::{ORIGIN_DIFFERS, assert_finds, assert_names, http_filter, shipped, with_action};
use crate::support::Config;

const TUNNEL_DIFFERS: &str = "error tunnel-differs";
const ROUTES_DIFFER: &str = "error origin-routes-differ";

pub fn edit_first_filter(config: Config, listener: &str, edit: impl FnOnce(&mut Value)) -> Config {
    config.edit_listener(listener, |listener| {
        edit(&mut listener["filter_chains"][0]["filters"][0]["typed_config"])
    })
}

pub fn edit_origin(edit: impl FnOnce(&mut Value)) -> Config {
    edit_first_filter(shipped(), "idempotency_origin", edit)
}

#[test]
fn the_bridge_must_be_private_and_in_its_own_vm() {
    const STORE: &str = "idempotency_store";
    let shared = edit_first_filter(shipped(), STORE, |bridge| {
        bridge["config"]["vm_config"]["vm_id"] = "idempotency".into();
        bridge["config"]["configuration"]["value"] = r#"{"role": "Bridge"}"#.into();
    });
    assert_names(shared, TUNNEL_DIFFERS, "vm_config.vm_id");
    let open = shipped().edit_listener(STORE, |listener| {
        listener["internal_listener"] = Value::Null;
        listener["address"] = json!({"socket_address": {"address": "127.0.0.1", "port_value": 1}});
    });
    assert_finds(open, &["error missing-listener", "error store-exposed"]);
    assert_finds(
        with_action("cluster", STORE.into()),
        &["error store-exposed"],
    );
}

#[test]
fn the_way_to_the_store_must_be_whole() {
    let store = |name| {
        shipped().settings(json!({"store": {"redis": {"cluster": name, "topology": "single"}}}))
    };
    assert_finds(store("stoer"), &["error missing-cluster"]);
    assert_names(
        store("plain").cluster("plain", 6379),
        TUNNEL_DIFFERS,
        "the bridge",
    );
    let from_cds = store("later").edit(|root| root["dynamic_resources"]["cds_config"] = json!({}));
    assert_finds(from_cds, &["warning not-checked"]);
    let http2 = shipped().edit_cluster("idempotency_store", |cluster| {
        let all = cluster["typed_extension_protocol_options"].as_object_mut();
        let options = all.unwrap().values_mut().next().unwrap();
        options["explicit_http_config"] = json!({"http2_protocol_options": {}});
    });
    assert_names(http2, TUNNEL_DIFFERS, "http2_protocol_options");
    assert_finds(
        shipped().edit_cluster("idempotency_redis", |cluster| {
            cluster["name"] = "other".into()
        }),
        &["error missing-cluster"],
    );
    assert_finds(
        shipped().edit(|root| root["bootstrap_extensions"] = json!([])),
        &["error missing-listener"],
    );
    let two_hosts = shipped().edit_cluster("idempotency_redis", |cluster| {
        let hosts = cluster["load_assignment"]["endpoints"]
            .as_array_mut()
            .unwrap();
        hosts.push(hosts[0].clone());
    });
    assert_names(two_hosts, TUNNEL_DIFFERS, "several endpoints");
}

#[test]
fn the_origin_must_route_like_the_public_listener_and_outwait_the_filter() {
    let forward = |name| shipped().settings(json!({"forward": {"cluster": name}}));
    assert_finds(forward("orign"), &["error missing-cluster"]);
    assert_finds(forward("service"), &["warning no-origin"]);
    assert_names(
        forward("idempotency_store"),
        ORIGIN_DIFFERS,
        "not an origin",
    );
    let action = |field: &'static str, value: Value| {
        edit_origin(|origin| {
            origin["route_config"]["virtual_hosts"][0]["routes"][0]["route"][field] = value
        })
    };
    let field = "virtual_hosts[service].routes[0].route.prefix_rewrite";
    assert_names(
        action("prefix_rewrite", "/v2/".into()),
        ROUTES_DIFFER,
        field,
    );
    assert_finds(action("timeout", "0s".into()), &[]);
    for timeout in [json!("59.5s"), Value::Null] {
        assert_names(action("timeout", timeout), ROUTES_DIFFER, "timeout");
    }
    let per_try = json!({"retry_on": "connect-failure", "per_try_timeout": "2s"});
    assert_names(
        action("retry_policy", per_try),
        ROUTES_DIFFER,
        "per_try_timeout",
    );
}

#[test]
fn the_origin_must_mark_every_local_reply() {
    let some = json!({"response_flag_filter": {"flags": ["UF"]}});
    for config in [
        edit_origin(|origin| origin["local_reply_config"] = Value::Null),
        edit_origin(|origin| origin["local_reply_config"]["mappers"][0]["filter"] = some.clone()),
        edit_origin(|origin| {
            origin["local_reply_config"]["mappers"][0]["headers_to_add"][1] = json!({})
        }),
        edit_origin(|origin| {
            let mappers = origin["local_reply_config"]["mappers"]
                .as_array_mut()
                .unwrap();
            mappers.insert(0, json!({"filter": some}));
        }),
        // A later mapper with the marks does not make up for it.
        edit_origin(|origin| {
            let mappers = origin["local_reply_config"]["mappers"]
                .as_array_mut()
                .unwrap();
            let mut marked = mappers[0].clone();
            marked["filter"] = some.clone();
            mappers.splice(
                ..0,
                [json!({"filter": {"response_flag_filter": {}}}), marked],
            );
        }),
    ] {
        assert_names(config, ORIGIN_DIFFERS, "local_reply_config.mappers");
    }
}

#[test]
fn routing_that_needs_the_clients_connection_cannot_be_detached() {
    let by_certificate = json!({"prefix": "/", "tls_context": {"validated": true}});
    for config in [
        shipped().route(
            json!({"match": by_certificate, "route": {"cluster": "service", "timeout": "0s"}}),
        ),
        shipped().edit_cluster("service", |cluster| cluster["type"] = "ORIGINAL_DST".into()),
        shipped().before_filter(http_filter(
            "stateful_session",
            "StatefulSession",
            json!({}),
        )),
    ] {
        assert_finds(config.clone(), &["error origin-lacks-client"]);
        assert_finds(config.settings(json!({"forward": null})), &[]);
    }
}

#[test]
fn a_request_must_not_meet_one_namespace_twice() {
    let config = shipped().replace_port(8080, 10000);
    assert_finds(config, &["error namespace-met-twice"]);
}

#[test]
fn the_hop_to_the_origin_must_not_lose_requests() {
    const COMMON: &str = "common_http_protocol_options";
    const WARNS: &str = "warning origin-differs";
    assert_finds(
        shipped().http2_cluster("idempotency_origin"),
        &[ORIGIN_DIFFERS, WARNS],
    );
    for (field, value) in [
        ("idle_timeout", Value::Null),
        ("max_connection_duration", json!("7200s")),
        ("max_headers_count", Value::Null),
    ] {
        assert_names(
            edit_origin(|origin| origin[COMMON][field] = value),
            WARNS,
            field,
        );
    }
    assert_finds(
        edit_origin(|origin| origin[COMMON]["max_headers_count"] = 999.into()),
        &[],
    );
    let large = shipped().edit_http(|manager| manager["max_request_headers_kb"] = 120.into());
    assert_names(large, WARNS, "make it 240");
    let http2 = shipped().http2_cluster("service");
    assert_names(http2, WARNS, "max_requests_per_connection");
    let roomy = shipped().edit_cluster("service", |service| {
        let options = service["typed_extension_protocol_options"].as_object_mut();
        let options = options.unwrap().values_mut().next().unwrap();
        options[COMMON]["max_response_headers_kb"] = 200.into();
    });
    assert_names(roomy, WARNS, "max_response_headers_kb");
}

#[test]
fn only_a_detached_route_may_follow_redirects() {
    for config in [
        with_action("internal_redirect_policy", json!({})),
        with_action(
            "internal_redirect_action",
            "HANDLE_INTERNAL_REDIRECT".into(),
        ),
    ] {
        assert_finds(config.clone(), &[]);
        assert_finds(
            config.settings(json!({"forward": null})),
            &["error inline-redirect"],
        );
    }
}
