//! Which requests a route takes. Here a matched route shows by demanding a key.

use serde_json::json;

use crate::site::{Site, under};
use crate::support::{Config, Request, Setup};

fn configure(config: Config) -> Config {
    let strict = |matcher| json!({"match": matcher, "require_key": true});
    let named =
        json!({"name": "billing", "match": {"prefix": "/b/"}, "route": {"cluster": "service"}});
    config.patient().route(named).settings(json!({"routes": [
        {"match": {"path": "/orders/free/pay"}},
        strict(json!({"path": "/orders/{id}/pay"})),
        strict(json!({"path": "/admin/{*rest}"})),
        strict(json!({"path": "/jobs/{id}:cancel"})),
        strict(json!({"path": "/café"})),
        strict(json!({"host": "Pay.Test"})),
        strict(json!({"host": "*.shops.test"})),
        strict(json!({"path": "/items/{id}", "methods": ["delete"]})),
        strict(json!({"route_name": "billing"})),
        under("/hooks", json!({"key_from_body": "/data/id", "require_key": true})),
    ]}))
}

async fn assert_matches(matched: &[Request], missed: &[Request]) {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "");
    for (requests, expected) in [(matched, "400 key-missing"), (missed, "ran")] {
        for request in requests {
            assert_eq!(site.outcome(request).await, expected, "{request:?}");
        }
    }
}

#[tokio::test]
async fn no_spelling_of_a_path_slips_past_its_route() {
    let matched = [
        "/orders/7/pay",
        "/orders/7/pay?x=/y",
        "/orders/7/pay?",
        "/orders/7/pay/",
        "/orders/7/pay/?x=1",
        "/%6Frders/%37/p%61y",
        "/%6frders/7/pay",
        "//orders///7/pay",
        "/orders/./7/x/../pay",
        "/orders/7/x/%2E%2e/pay",
        "/orders/a%2Fb/pay",
        "/caf%C3%A9",
        "/jobs/7:cancel",
        "/jobs/7%3Acancel",
    ];
    let missed = [
        "/orders/pay",
        "/orders/7/payment",
        "/orders/7/pay/more",
        "/x?/orders/7/pay",
        "/jobs/7",
    ];
    assert_matches(&matched.map(Request::post), &missed.map(Request::post)).await;
}

#[tokio::test]
async fn a_rest_pattern_takes_any_number_of_segments() {
    let matched = ["/admin", "/admin/", "/admin/a", "/admin/a/b/c?d"];
    assert_matches(&matched.map(Request::post), &[Request::post("/admins")]).await;
}

#[tokio::test]
async fn the_first_match_wins() {
    let (matched, missed) = ("/orders/paid/pay", "/orders/free/pay");
    assert_matches(&[Request::post(matched)], &[Request::post(missed)]).await;
}

#[tokio::test]
async fn a_host_matches_in_any_case_and_with_any_port() {
    let to = |host| Request::post("/").host(host);
    let matched = ["pay.test", "PAY.test:8443", "pay.test.", "a.b.shops.test"];
    let missed = ["repay.test", "shops.test", "myshops.test"];
    assert_matches(&matched.map(to), &missed.map(to)).await;
}

#[tokio::test]
async fn every_condition_must_hold() {
    let missed = [Request::post("/items/1"), Request::new("DELETE", "/other")];
    assert_matches(&[Request::new("DELETE", "/items/1")], &missed).await;
}

#[tokio::test]
async fn a_route_name_is_that_of_envoys_route() {
    assert_matches(&[Request::post("/b/1")], &[Request::post("/billing")]).await;
}

#[tokio::test]
async fn a_key_is_never_required_of_a_safe_method() {
    let to = |method| Request::new(method, "/admin");
    let matched = ["POST", "PUT", "PATCH", "DELETE"];
    assert_matches(&matched.map(to), &["GET", "HEAD", "OPTIONS"].map(to)).await;
}

#[tokio::test]
async fn a_required_body_key_cannot_come_from_elsewhere() {
    let with = |body| Request::post("/hooks").key("k").body(body);
    let matched = ["", "id=1", r#"{"id":1}"#, r#"{"data":{"id":null}}"#];
    assert_matches(&matched.map(with), &[with(r#"{"data":{"id":1}}"#)]).await;
}
