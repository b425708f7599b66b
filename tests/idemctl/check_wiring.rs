//! `idemctl check` on the listeners and clusters around the filter.

use serde_json::{Value, json};

use crate::check::{assert_finds, http_filter, shipped, with_action};
use crate::support::Config;

pub fn edit_first_filter(config: Config, listener: &str, edit: impl FnOnce(&mut Value)) -> Config {
    config.edit_listener(listener, |l| {
        edit(&mut l["filter_chains"][0]["filters"][0]["typed_config"])
    })
}

pub fn edit_origin(edit: impl FnOnce(&mut Value)) -> Config {
    edit_first_filter(shipped(), "idempotency_origin", edit)
}

#[test]
fn the_bridge_must_be_private_and_in_its_own_vm() {
    const STORE: &str = "idempotency_store";
    let shared = edit_first_filter(shipped(), STORE, |b| {
        b["config"]["vm_config"]["vm_id"] = "idempotency".into();
        b["config"]["configuration"]["value"] = r#"{"role": "Bridge"}"#.into();
    });
    assert_finds(shared, &["error bridge-shares-vm"]);
    let open = shipped().edit_listener(STORE, |listener| {
        listener["internal_listener"] = Value::Null;
        listener["address"] = json!({"socket_address": {"address": "127.0.0.1", "port_value": 1}});
    });
    assert_finds(open, &["error missing-listener", "error bridge-has-port"]);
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
    assert_finds(store("plain").cluster("plain", 6379), &["error no-bridge"]);
    let from_cds = store("later").edit(|root| root["dynamic_resources"]["cds_config"] = json!({}));
    assert_finds(from_cds, &["warning not-checked"]);
    let http2 = shipped().edit_cluster("idempotency_store", |cluster| {
        let all = cluster["typed_extension_protocol_options"].as_object_mut();
        let options = all.unwrap().values_mut().next().unwrap();
        options["explicit_http_config"] = json!({"http2_protocol_options": {}});
    });
    assert_finds(http2, &["error no-bridge"]);
    assert_finds(
        shipped().edit_cluster("idempotency_redis", |c| c["name"] = "other".into()),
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
    assert_finds(two_hosts, &["error several-redis-hosts"]);
}

#[test]
fn the_origin_must_route_like_the_public_listener_and_outwait_the_filter() {
    let forward = |name| shipped().settings(json!({"forward": {"cluster": name}}));
    assert_finds(forward("orign"), &["error missing-cluster"]);
    assert_finds(forward("service"), &["warning no-origin"]);
    assert_finds(forward("idempotency_store"), &["error not-an-origin"]);
    let action = |field: &'static str, value: Value| {
        edit_origin(|o| o["route_config"]["virtual_hosts"][0]["routes"][0]["route"][field] = value)
    };
    assert_finds(
        action("prefix_rewrite", "/v2/".into()),
        &["error origin-routes-differ"],
    );
    assert_finds(action("timeout", "0s".into()), &[]);
    for timeout in [json!("59.5s"), Value::Null] {
        assert_finds(
            action("timeout", timeout),
            &["error origin-timeout-too-short"],
        );
    }
    let per_try = json!({"retry_on": "connect-failure", "per_try_timeout": "2s"});
    assert_finds(
        action("retry_policy", per_try),
        &["error origin-timeout-too-short"],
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
    ] {
        assert_finds(config, &["error origin-lacks-mapper"]);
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
    const TIGHT: &[&str] = &["warning origin-header-limit"];
    const CLOSES: &[&str] = &["warning origin-closes-idle"];
    assert_finds(
        shipped().http2_cluster("idempotency_origin"),
        &["error origin-uses-http2", TIGHT[0]],
    );
    for (field, value, expected) in [
        ("idle_timeout", Value::Null, CLOSES),
        ("idle_timeout", json!("7200s"), &[]),
        ("max_connection_duration", json!("7200s"), CLOSES),
        ("max_headers_count", Value::Null, TIGHT),
    ] {
        assert_finds(edit_origin(|it| it[COMMON][field] = value), expected);
    }
    assert_finds(
        shipped().edit_http(|it| it["max_request_headers_kb"] = 120.into()),
        TIGHT,
    );
    assert_finds(
        shipped().http2_cluster("service"),
        &["warning origin-reuses-connections"],
    );
    let roomy = |it: &mut Value| {
        let options = it["typed_extension_protocol_options"].as_object_mut();
        let options = options.unwrap().values_mut().next().unwrap();
        options[COMMON]["max_response_headers_kb"] = 200.into();
    };
    assert_finds(shipped().edit_cluster("service", roomy), TIGHT);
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
