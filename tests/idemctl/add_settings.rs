//! What `idemctl add` derives from the user's config, and what it leaves to the user.

use serde_json::{Value, json};

use crate::add::{edge, plain_with};
use crate::support::{Config, Raw, Reply, Request, Upstream};
use crate::tool::{PLAIN, Ran, TempFile, certificates, idemctl, jwt};

pub fn add_with(options: &str, settings: Value, input: &str) -> Ran {
    let settings = TempFile::new(".json", settings.to_string());
    idemctl(&format!("add - {options} --config {settings}"))
        .input(input)
        .ok()
}

#[tokio::test]
async fn the_origin_has_room_above_the_users_header_limits() {
    let input = plain_with(|manager| manager["max_request_headers_kb"] = 200.into());
    let input = Config::from_yaml(&input).edit_cluster("service", |service| {
        service["common_http_protocol_options"]["max_response_headers_kb"] = 200.into();
    });
    let added = add_with(
        "--memory",
        json!({"caller": []}),
        &input.bootstrap.to_string(),
    );
    assert!(!added.err.contains("warning"), "{}", added.err);
    let upstream = Upstream::start();
    let envoy = Config::from_yaml(&added.out)
        .upstream(upstream.port)
        .start()
        .await;

    let long = "a".repeat(200 * 1024 - 100);
    upstream.on("/pay", Reply::status(201).header("x-long", &long));
    let lines = [
        &format!("x-long: {long}"),
        "Idempotency-Key: k",
        "Content-Length: 0",
    ];
    let send = async || Raw::post(envoy.port, "/pay", &lines).await.response().await;
    let first = send().await;
    send().await.assert_replay_of(first.assert_fresh(201));
}

#[tokio::test]
async fn users_behind_one_service_token_are_never_merged() {
    let (upstream, certificates) = (Upstream::start(), certificates());
    let issuer = "issuer: members.test";
    let from = "from_headers: [{name: x-service, value_prefix: 'Bearer '}]";
    let input = edge(certificates.path()).replace(issuer, &format!("{issuer}\n{:18}{from}", ""));
    let token = jwt(&json!({"iss": "members.test", "sub": "frontend"}));
    let named = json!({"caller": [{"header": "Authorization"}]});
    for (settings, bobs_status) in [(json!({}), 422), (named, 201)] {
        let added = add_with("--memory", settings, &input);
        let config = Config::from_yaml(&added.out).upstream(upstream.port);
        let envoy = config.start().await;
        for (user, status) in [("ann", 201), ("bob", bobs_status)] {
            let request = Request::post("/pay").key("k").header("x-service", &token);
            let request = request.header("authorization", user);
            let answer = request.send(envoy.port_of("members")).await;
            assert_eq!((answer.status, answer.replayed()), (status, false));
        }
    }
}

#[test]
fn a_new_filter_needs_a_store() {
    for module in ["", "--native"] {
        let refusal = idemctl(&format!("add {PLAIN} {module}")).fails(2, "safe for one Envoy only");
        let choices = ["--redis", "--sentinel", "--memory"];
        assert!(choices.iter().all(|choice| refusal.err.contains(choice)));
        assert_eq!(refusal.out, "");
    }
    idemctl(&format!("add {PLAIN} --memory --redis a:1")).fails(2, "cannot be used");

    let store = |ran: &Ran| Config::from_yaml(&ran.out).setting("store");
    let (input, small) = (plain_with(|_| {}), json!({"memory": {"max_size": "1MiB"}}));
    assert_eq!(
        store(&add_with("--memory", json!({}), &input)),
        json!({"memory": {}})
    );
    let added = add_with("", json!({"store": small}), &input);
    for options in ["--update", "--update --memory"] {
        assert_eq!(
            store(&add_with(options, json!({"ttl": "1h"}), &added.out)),
            small
        );
    }
    let moved = add_with("--update --redis a:1", json!({}), &added.out);
    assert!(moved.err.contains("the store changes"), "{}", moved.err);
}

#[test]
fn redis_settings_in_the_config_join_those_of_the_options() {
    const REDIS: &str = "--redis 127.0.0.1:6379";
    let input = plain_with(|_| {});
    let store =
        json!({"redis": {"cluster": "idempotency_store", "topology": "single", "replicas": 1}});
    for given in [&store, &json!({"redis": {"replicas": 1}})] {
        let added = add_with(REDIS, json!({"store": given}), &input);
        assert_eq!(Config::from_yaml(&added.out).setting("store"), store);
    }
    for other in [json!({"memory": {}}), json!({"redis": {"cluster": "mine"}})] {
        idemctl(&format!("add {PLAIN} {REDIS} --config -"))
            .input(json!({"store": other}).to_string())
            .fails(2, "not both");
    }
}
