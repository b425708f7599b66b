//! What `add` writes so that keyed requests keep their safe retries, and lose the others.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::add_settings::add_with;
use crate::check::{assert_finds, findings_in};
use crate::support::{Config, Envoy, Gate, Reply, Request, Upstream, free_port, repo_path, unique};
use crate::tool::{PLAIN, idemctl};

const ONE_ATTEMPT: &str = "the 503 has Retry-After and the key is free";

fn route(prefix: &str, retry_on: &str) -> Value {
    let retries = json!({"retry_on": retry_on, "num_retries": 3});
    json!({"match": {"prefix": prefix}, "route": {"cluster": "service", "retry_policy": retries}})
}

fn with_routes(routes: Value) -> Config {
    Config::from_yaml(&plain_with(|manager| {
        manager["route_config"]["virtual_hosts"][0]["routes"] = routes
    }))
}

/// Every other attempt goes to a host that is down.
fn half_down(config: Config) -> String {
    let config = config.edit_cluster("service", |cluster| {
        let hosts = &mut cluster["load_assignment"]["endpoints"][0]["lb_endpoints"];
        let mut down = hosts[0].clone();
        down["endpoint"]["address"]["socket_address"]["port_value"] = free_port().into();
        hosts.as_array_mut().unwrap().push(down);
    });
    config.bootstrap.to_string()
}

async fn start(added: &str, upstream: &Upstream) -> Envoy {
    let config = Config::from_yaml(added).upstream(upstream.port);
    config.workers(1).own_process().start().await
}

fn twins_in(text: &str) -> usize {
    text.matches("safe_retries").count()
}

async fn keeps_only_safe_retries(options: &str) {
    let hedged = json!({"match": {"prefix": "/hedged"}, "route": {"cluster": "service"}});
    let routes = json!([
        route("/mixed", "5xx,connect-failure"),
        route("/safe", "connect-failure"),
        hedged
    ]);
    let config = with_routes(routes).edit_routes(|table| {
        let host = &mut table["virtual_hosts"][0];
        host["retry_policy"] = route("", "5xx, connect-failure")["route"]["retry_policy"].take();
        host["retry_policy"]["per_try_timeout"] = "1s".into();
        host["hedge_policy"] = json!({"hedge_on_per_try_timeout": true});
    });
    let added = idemctl(&format!("add - --memory {options}"));
    let added = added.input(half_down(config)).ok();
    assert!(!added.err.contains(ONE_ATTEMPT), "{}", added.err);
    assert_eq!(findings_in(&added.out), [""; 0]);
    let upstream = Upstream::start();
    let envoy = start(&added.out, &upstream).await;

    for path in ["/mixed", "/safe", "/hedged"] {
        for _ in 0..4 {
            let request = Request::post(path).key(unique("k")).body("{}");
            let first = envoy.send(&request).await;
            first.assert_fresh(201);
            envoy.send(&request).await.assert_replay_of(&first);
        }
        assert_eq!(upstream.runs(path), 4);
    }
    for path in ["/mixed/fails", "/hedged/fails"] {
        upstream.on(path, Reply::status(500));
        let request = Request::post(path).body("{}");
        let keyed = request.clone().key(path).header("x-envoy-retry-on", "5xx");
        envoy.send(&keyed).await.assert_fresh(500);
        assert_eq!(upstream.runs(path), 1);
        // Of four attempts each, two reach the host that is up.
        envoy.send(&request).await;
        envoy.send(&Request::get(path).key(path)).await;
        assert_eq!(upstream.runs(path), 5);
    }
    let never = Gate::default();
    upstream.on("/hedged/slow", Reply::status(201).wait(&never));
    let slow = Request::post("/hedged/slow").key("slow").body("{}");
    envoy.send(&slow).await.assert_fresh(504);
    assert_eq!(upstream.runs("/hedged/slow"), 1);

    // A config dump is written differently, and its twins must still fit their routes.
    idemctl(&format!("check --admin 127.0.0.1:{}", envoy.admin_port)).ok();
}

#[support::tag(slow)]
#[tokio::test]
async fn a_detached_request_reaches_the_other_host_and_its_500_is_sent_once() {
    keeps_only_safe_retries("").await;
}

#[support::tag(slow)]
#[tokio::test]
async fn an_inline_request_reaches_the_other_host_and_its_500_is_sent_once() {
    keeps_only_safe_retries("--inline").await;
}

#[tokio::test]
#[ignore = "needs the native module: make test-native"]
async fn a_guarded_request_reaches_the_other_host_and_its_500_is_sent_once() {
    keeps_only_safe_retries("--native").await;
}

async fn frees_the_key_without_a_twin(options: &str) {
    let routes = json!([
        route("/a", "5xx,connect-failure"),
        route("/", "5xx,connect-failure")
    ]);
    let added = add_with(
        &format!("--memory {options}"),
        json!({"key_from_body": "/id"}),
        &half_down(with_routes(routes)),
    );
    assert_eq!(added.err.matches(ONE_ATTEMPT).count(), 1, "{}", added.err);
    assert_eq!(twins_in(&added.out), 0);
    let upstream = Upstream::start();
    let envoy = start(&added.out, &upstream).await;

    let mut refused = 0;
    for id in 0..4 {
        let request = Request::post("/pay").body(json!({"id": id}).to_string());
        let mut answer = envoy.send(&request).await;
        if answer.status == 503 {
            assert_eq!(answer.header("retry-after"), Some("1"));
            refused += 1;
            answer = envoy.send(&request).await;
        }
        answer.assert_fresh(201);
    }
    assert!(refused >= 3, "{refused}");
    assert_eq!(upstream.runs("/pay"), 4);
}

#[support::tag(slow)]
#[tokio::test]
async fn an_inline_request_with_no_twin_gets_a_503_that_frees_its_key() {
    frees_the_key_without_a_twin("--inline").await;
}

#[tokio::test]
#[ignore = "needs the native module: make test-native"]
async fn a_guarded_request_with_no_twin_gets_a_503_that_frees_its_key() {
    frees_the_key_without_a_twin("--native").await;
}

async fn stays_free_while_every_host_is_down(options: &str) {
    let input = with_routes(json!([route("/", "5xx,connect-failure")]));
    let added = idemctl(&format!("add - --memory {options}")).input(input.bootstrap.to_string());
    let port = free_port();
    let config = Config::from_yaml(&added.ok().out).upstream(port);
    let envoy = config.start().await;
    let request = Request::post("/pay").key("k").body("{}");
    let refusal = envoy.send(&request).await;
    assert_eq!(refusal.assert_fresh(503).header("retry-after"), Some("1"));
    let _service = Upstream::start_on(port);
    envoy.send(&request).await.assert_fresh(201);
}

#[support::tag(slow)]
#[tokio::test]
async fn a_detached_request_stays_free_while_every_host_is_down() {
    stays_free_while_every_host_is_down("").await;
}

#[support::tag(slow)]
#[tokio::test]
async fn an_inline_request_stays_free_while_every_host_is_down() {
    stays_free_while_every_host_is_down("--inline").await;
}

#[tokio::test]
#[ignore = "needs the native module: make test-native"]
async fn a_guarded_request_stays_free_while_every_host_is_down() {
    stays_free_while_every_host_is_down("--native").await;
}

#[test]
fn a_twin_that_has_drifted_or_is_unsafe_fails_until_it_is_written_anew() {
    const DRIFTED: &[&str] = &["error twin-differs"];
    let input = with_routes(json!([route("/", "5xx,connect-failure")]));
    let added = idemctl("add - --native --memory").input(input.bootstrap.to_string());
    let added = added.ok().out;
    let update = |text: &str| idemctl("add - --native --update").input(text).ok().out;
    assert_eq!(update(&added), added);

    type Edit = fn(&mut Vec<Value>);
    let edits: [(Edit, &[&str]); 6] = [
        (
            |all| all[1]["route"]["prefix_rewrite"] = "/v2/".into(),
            DRIFTED,
        ),
        (|all| all[0]["route"]["timeout"] = "1s".into(), DRIFTED),
        (
            |all| all[1]["route"]["retry_policy"]["retry_on"] = "5xx".into(),
            DRIFTED,
        ),
        (
            |all| all[0]["route"]["retry_policy"]["retry_on"] = "5xx".into(),
            &["error unsafe-retry", "error twin-differs"],
        ),
        (
            |all| all.swap(0, 1),
            &["error twin-differs", "warning keyed-differs"],
        ),
        (|all| drop(all.remove(0)), &["warning keyed-differs"]),
    ];
    for (edit, expected) in edits {
        let edited = Config::from_yaml(&added)
            .edit_routes(|table| edit(table["virtual_hosts"][0]["routes"].as_array_mut().unwrap()));
        let updated = update(&edited.bootstrap.to_string());
        assert_finds(edited, expected);
        assert_eq!(findings_in(&updated), [""; 0]);
    }
    let imposed = Config::from_yaml(&added).edit_routes(|table| {
        table["request_headers_to_add"] =
            json!([{"header": {"key": "x-envoy-retry-on", "value": "5xx"}}])
    });
    assert_eq!(twins_in(&update(&imposed.bootstrap.to_string())), 0);
    assert_finds(imposed, &["error unsafe-retry"]);
}

#[test]
fn a_twin_follows_the_settings_and_keeps_the_name_and_the_comments_of_its_route() {
    let plain = std::fs::read_to_string(repo_path(PLAIN)).unwrap();
    let input = plain
        .replace(
            "- match:",
            &format!("# Mine.\n{0:14}- name: pay\n{0:16}match:", ""),
        )
        .replace(
            "{cluster: service}",
            "{cluster: service, retry_policy: {retry_on: connect-failure}}",
        );
    let added = add_with("--native --memory", json!({}), &input).out;
    assert!(
        added.contains("# Mine.\n") && added.matches("name: pay\n").count() == 2,
        "{added}"
    );

    let either = json!([{"first": [{"header": "x-a"}, {"header": "x-b"}]}]);
    for (settings, twins) in [
        (json!({"key": either, "methods": ["POST"]}), 2),
        (json!({"mode": "observe"}), 0),
        (
            json!({"routes": [{"match": {"route_name": "pay"}, "mode": "off"}]}),
            0,
        ),
    ] {
        let updated = add_with("--native --update", settings, &added).out;
        assert_eq!(twins_in(&updated), twins, "{updated}");
        assert!(updated.contains("# Mine.\n") && !updated.contains("idempotency-key"));
    }
}

#[test]
fn add_says_once_where_a_route_can_have_no_twin() {
    let retried = || route("/", "connect-failure");
    let mut limited = retried();
    let limit =
        "type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit";
    limited["typed_per_filter_config"] = json!({"limit": {"@type": limit}});
    let discovered = plain_with(|manager| {
        manager["route_config"] = Value::Null;
        manager["rds"] = json!({"route_config_name": "routes", "config_source": {"ads": {}}});
    });
    let by_cluster = with_routes(json!([retried()])).edit_cluster("service", |cluster| {
        let name = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
        cluster["typed_extension_protocol_options"][name] = json!({
            "@type": format!("type.googleapis.com/{name}"),
            "retry_policy": {"retry_on": "5xx"},
        });
    });
    for (input, notes) in [
        (with_routes(json!([limited])).bootstrap.to_string(), 1),
        (by_cluster.bootstrap.to_string(), 1),
        (discovered, 1),
        (
            with_routes(json!([route("/", "5xx")]))
                .bootstrap
                .to_string(),
            0,
        ),
    ] {
        let added = idemctl("add - --native --memory").input(input).ok();
        assert_eq!(
            added.err.matches(ONE_ATTEMPT).count(),
            notes,
            "{}",
            added.err
        );
        assert_eq!(twins_in(&added.out), 0);
    }
}
