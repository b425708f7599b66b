//! What could make a request that ran look as if it had never been sent.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::check::{
    ORIGIN_DIFFERS, assert_finds, assert_names, http_filter, retrying_origin, shipped, with_action,
};
use crate::check_headers::set;
use crate::check_wiring::{edit_first_filter, edit_origin};
use crate::support::{Config, Reply, Request, Upstream};
use crate::tool::idemctl;

const ORIGIN: &str = "idempotency_origin";
const REDIRECTS: &str = "idempotency-proxy-redirects";

fn unmarked(config: Config) -> Config {
    edit_first_filter(config, ORIGIN, |origin| {
        origin["http_filters"].as_array_mut().unwrap().remove(0);
    })
}

fn with_origin_filter(filter: Value) -> Config {
    edit_origin(|origin| {
        let filters = origin["http_filters"].as_array_mut().unwrap();
        filters.insert(0, filter);
    })
}

#[tokio::test]
async fn an_added_origin_marks_every_answer_after_a_redirect_and_no_other() {
    let follows = json!({"redirect_response_codes": [303]});
    let routes = json!([
        {"match": {"prefix": "/down"}, "route": {"cluster": "nobody"}},
        {"match": {"prefix": "/"}, "route": {"cluster": "service", "internal_redirect_policy": follows}},
    ]);
    let input =
        plain_with(|manager| manager["route_config"]["virtual_hosts"][0]["routes"] = routes);
    let upstream = Upstream::start();
    // The filter strips the mark, so the origin is given a port and asked directly.
    let config = Config::from_yaml(&idemctl("add - --memory").input(input).ok().out)
        .upstream(upstream.port)
        .edit(|root| {
            let resources = &mut root["static_resources"];
            resources["listeners"].as_array_mut().unwrap().remove(0);
            let origin = resources["listeners"][0].as_object_mut().unwrap();
            origin.remove("internal_listener");
            let address = json!({"socket_address": {"address": "127.0.0.1", "port_value": 10000}});
            origin.insert("address".into(), address);
            resources["clusters"][1] = json!({"name": "nobody"});
        });
    let envoy = config.start().await;

    upstream.on("/up", Reply::status(201));
    upstream.on("/forged", Reply::status(201).header(REDIRECTS, "0"));
    for (path, status) in [("/up", 201), ("/down", 503), ("/forged", 201)] {
        let from = format!("/to{path}");
        let location = format!("http://service{path}");
        upstream.on(&from, Reply::status(303).header("location", location));
        let after = envoy.send(&Request::post(&from).body("{}")).await;
        assert_eq!((after.status, after.header(REDIRECTS)), (status, Some("1")));
    }
    for path in ["/up", "/down"] {
        let direct = envoy.send(&Request::post(path).body("{}")).await;
        assert_eq!(direct.header(REDIRECTS), None);
    }
}

#[test]
fn an_origin_needs_the_redirect_mark_only_if_it_can_redirect() {
    let assert_lacks = |config| assert_names(config, ORIGIN_DIFFERS, REDIRECTS);
    assert_finds(unmarked(shipped()), &[]);
    let by_policy = with_action("internal_redirect_policy", json!({}));
    let by_action = with_action(
        "internal_redirect_action",
        "HANDLE_INTERNAL_REDIRECT".into(),
    );
    assert_lacks(unmarked(by_policy.clone()));
    assert_lacks(unmarked(by_action));
    let off = json!({"idempotency_redirect_mark": {"disabled": true}});
    assert_lacks(by_policy.edit_routes(|table| table["typed_per_filter_config"] = off.clone()));

    let discover = |manager: &mut Value| {
        manager["route_config"] = Value::Null;
        manager["rds"] = json!({"route_config_name": "routes"});
    };
    let discovered = edit_origin(discover).edit_http(discover);
    assert_finds(discovered.clone(), &["warning not-checked"]);
    assert_finds(
        retrying_origin(discovered.clone()),
        &["warning not-checked", ORIGIN_DIFFERS],
    );
    assert_finds(
        unmarked(discovered),
        &["warning not-checked", ORIGIN_DIFFERS],
    );
}

#[test]
fn a_custom_response_must_not_redirect_on_the_origin() {
    let policy = "envoy.extensions.http.custom_response.redirect_policy.v3.RedirectPolicy";
    let action = json!({"typed_config": {"@type": format!("type.googleapis.com/{policy}")}});
    let config = json!({"custom_response_matcher": {"on_no_match": {"action": action}}});
    let filter = http_filter("custom_response", "CustomResponse", config);
    assert_names(with_origin_filter(filter), ORIGIN_DIFFERS, "RedirectPolicy");
}

#[test]
fn nothing_else_may_write_or_remove_a_mark() {
    let on_routes = |field: &str, value: Value| {
        shipped().edit_routes(|table| table["virtual_hosts"][0][field] = value.clone())
    };
    let mutating = |mutation: Value| {
        let config = json!({"mutations": {"response_mutations": [mutation]}});
        with_origin_filter(http_filter("header_mutation", "HeaderMutation", config))
    };
    let no_attempt = set("idempotency-proxy-attempts", "0");
    let script = json!({"inline_code": format!("headers:remove('{REDIRECTS}')")});
    for config in [
        on_routes(
            "response_headers_to_remove",
            json!(["Idempotency-Proxy-Flags"]),
        ),
        on_routes("response_headers_to_add", json!([no_attempt["append"]])),
        mutating(no_attempt),
        mutating(set("idempotency-proxy-cluster", "service")),
        mutating(json!({"remove_on_match": {"key_matcher": {"suffix": "-redirects"}}})),
        with_origin_filter(http_filter("lua", "Lua", script)),
    ] {
        assert_names(config, ORIGIN_DIFFERS, "adds or removes a mark");
    }
    let log = json!([{"typed_config": {"format": "%RESP(idempotency-proxy-flags)%"}}]);
    assert_finds(edit_origin(|origin| origin["access_log"] = log), &[]);
}
