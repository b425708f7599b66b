//! `envoy/jwt-cors.yaml`: the real `jwt_authn` and CORS filters in front.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

use crate::site::{Site, merged, under};
use crate::support::{Config, Reply, Request, Response, Setup, Upstream, bearer_token};

const SECRET: &[u8] = b"a signing key for these tests only";
const ORIGIN: &str = "https://app.example.com";

static ISSUER: LazyLock<Upstream> = LazyLock::new(|| {
    let issuer = Upstream::start();
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64.encode(SECRET)}]});
    issuer.on("/jwks.json", Reply::status(200).body(keys.to_string()));
    issuer
});

const EXAMPLE: Setup = Setup::MEMORY.placed("jwt-cors", |_| {
    Config::shipped("envoy/jwt-cors.yaml").replace_port(8081, ISSUER.port)
});

fn as_shipped(config: Config) -> Config {
    config
}

/// The example's `jwt_authn` on Redis, for any issuer, with the default caller and some claims.
fn other_callers(config: Config) -> Config {
    let mut example = Value::Null;
    Config::shipped("envoy/jwt-cors.yaml").edit_http(|it| example = it["http_filters"][1].take());
    example["typed_config"]["providers"]["issuer"]["issuer"] = json!("");
    let org = json!([{"jwt_claim": "org"}]);
    let nested = [
        "metadata",
        "filter_metadata",
        "envoy.filters.http.jwt_authn",
        "payload",
        "org",
        "id",
    ];
    let config = config.patient().cluster("issuer", ISSUER.port);
    config.before_filter(example).settings(json!({"routes": [
        under("/org", json!({"caller": org, "require_caller": true})),
        under("/user", json!({"caller": [{"jwt_claim": "sub"}, {"jwt_claim": "org"}]})),
        under("/nested", json!({"caller": [{"property": nested}], "require_caller": true})),
    ]}))
}

fn signed(secret: &[u8], claims: Value) -> String {
    let usual = json!({"iss": "https://auth.example.com", "aud": "api"});
    bearer_token(secret, &merged(usual, &claims))
}

fn bearing(request: &Request, claims: Value) -> Request {
    (request.clone()).header("authorization", signed(SECRET, claims))
}

#[tokio::test]
async fn a_refused_token_sees_nothing_a_refreshed_one_replays_and_another_user_runs() {
    let stack = EXAMPLE.shared(as_shipped).await;
    let (path, request) = Site::public(&stack, "").operation();
    let send = async |claims| stack.send(&bearing(&request, claims)).await;
    let first = send(json!({"sub": "alice", "jti": "1"})).await;
    first.assert_fresh(201);
    assert!(
        stack.upstream.seen(&path)[0]
            .header("x-jwt-payload")
            .is_some()
    );

    let forged = signed(b"another key", json!({"sub": "alice"}));
    for refused in [
        send(json!({"sub": "alice", "jti": "1", "exp": 1000})).await,
        stack
            .send(&request.clone().header("authorization", forged))
            .await,
        stack.send(&request).await,
    ] {
        assert_ne!(refused.assert_fresh(401).body, first.body);
    }
    let refreshed = send(json!({"sub": "alice", "jti": "2"})).await;
    refreshed.assert_replay_of(&first);
    send(json!({"sub": "bob"})).await.assert_fresh(201);
    send(json!({})).await.assert_problem(403, "caller-missing");
    assert_eq!(stack.upstream.runs(&path), 2);
}

#[track_caller]
fn assert_lists(response: &Response, header: &str, wanted: &str) {
    let origins = response.header_lines("access-control-allow-origin");
    assert_eq!(origins, [ORIGIN.as_bytes()], "{response:?}");
    let mut names = response.header(header).unwrap().split(',');
    assert!(names.any(|name| name.trim().eq_ignore_ascii_case(wanted)));
}

#[tokio::test]
async fn a_browser_may_send_the_key_and_read_a_replay_and_a_409() {
    const EXPOSED: &str = "access-control-expose-headers";
    let stack = EXAMPLE.shared(as_shipped).await;
    let site = Site::public(&stack, "");
    let (path, request) = site.operation();
    let preflight = Request::new("OPTIONS", &path)
        .header("origin", ORIGIN)
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "idempotency-key");
    let allowed = site.send(&preflight).await;
    assert_eq!(allowed.status, 200);
    assert_lists(&allowed, "access-control-allow-headers", "idempotency-key");

    let request = bearing(&request, json!({"sub": "alice"}));
    let from_app = request.clone().header("origin", ORIGIN);
    let (gate, first) = site.hold(&path, &from_app, 201).await;
    let conflict = site.send(&from_app).await;
    conflict.assert_problem(409, "in-progress");
    assert_lists(&conflict, EXPOSED, "retry-after");
    gate.open();
    let first = first.response().await;
    let replay = site.send(&from_app).await;
    replay.assert_replay_of(&first);
    assert_lists(&replay, EXPOSED, "idempotent-replayed");

    // The grant is decided for each request, and is not part of the record.
    let elsewhere = request.header("origin", "https://other.test");
    let replay = site.send(&elsewhere).await;
    assert!(replay.replayed());
    assert_eq!(replay.header("access-control-allow-origin"), None);
}

/// What happens to a retry with the second claims.
async fn retry_with(prefix: &str, first: Value, second: Value) -> String {
    let stack = Setup::REDIS.shared(other_callers).await;
    let site = Site::public(&stack, prefix);
    let (_, request) = site.operation();
    site.after(&bearing(&request, first), &bearing(&request, second))
        .await
}

#[tokio::test]
async fn the_default_caller_is_the_issuer_and_subject() {
    let alice = || json!({"sub": "alice", "jti": "1", "email": null});
    let refreshed = json!({"sub": "alice", "jti": "2"});
    assert_eq!(retry_with("", alice(), refreshed).await, "replayed");
    assert_eq!(retry_with("", alice(), json!({"sub": "bob"})).await, "ran");
    let namesake = json!({"sub": "alice", "iss": "https://other.test"});
    assert_eq!(retry_with("", alice(), namesake).await, "ran");
}

#[support::tag(slow)]
#[tokio::test]
async fn a_token_without_a_subject_is_one_caller_on_every_envoy() {
    let stack = Setup::REDIS.shared(other_callers).await;
    let other = stack.config.start().await;
    let nested = json!({"a": 1, "b": true, "c": ["x", {"y": 1, "z": 2}], "d": {"e": {}, "f": ""}});
    for extra in [json!("plain"), nested, Value::Null, json!({"a": [null]})] {
        let claims = |client| json!({"client": client, "extra": extra, "g": 1, "h": 2, "i": 3});
        let (path, request) = Site::public(&stack, "").operation();
        let shop = bearing(&request, claims("shop"));
        let first = stack.send(&shop).await;
        first.assert_fresh(201);
        for envoy in [&stack.envoy, &other].repeat(10) {
            envoy.send(&shop).await.assert_replay_of(&first);
        }
        let stranger = bearing(&request, claims("other"));
        other.send(&stranger).await.assert_fresh(201);
        assert_eq!(stack.upstream.runs(&path), 2, "{extra}");
    }
}

#[tokio::test]
async fn a_named_claim_may_have_any_type() {
    let org = |org: &Value, sub| json!({"org": org, "sub": sub});
    for (one, another) in [
        (json!("acme"), json!("Acme")),
        (json!(7), json!(8)),
        (json!(0), json!(false)),
        (json!(["a", "b"]), json!(["a", "c"])),
        (json!({"id": 1, "eu": true}), json!({"id": 2, "eu": true})),
        (json!({"id": 1, "x": null}), json!({"id": 2, "x": null})),
    ] {
        let same = retry_with("/org", org(&one, "alice"), org(&one, "bob")).await;
        let other = retry_with("/org", org(&one, "alice"), org(&another, "alice")).await;
        assert_eq!([same, other], ["replayed", "ran"], "{one}");
    }
}

#[tokio::test]
async fn a_nested_claim_is_a_property() {
    let org = |id, plan| json!({"org": {"id": id, "plan": plan}});
    let same = retry_with("/nested", org("a", "free"), org("a", "paid")).await;
    let other = retry_with("/nested", org("a", "free"), org("b", "free")).await;
    assert_eq!([same, other], ["replayed", "ran"]);
}

#[tokio::test]
async fn a_null_claim_is_a_missing_one() {
    let (null, absent) = (json!({"sub": "a", "org": null}), json!({"sub": "a"}));
    let retry = retry_with("/user", null.clone(), absent.clone()).await;
    assert_eq!(retry, "replayed");
    for (prefix, claims) in [("/org", &null), ("/org", &absent), ("/nested", &null)] {
        let known = json!({"org": {"id": 1}});
        let refused = retry_with(prefix, known, claims.clone()).await;
        assert_eq!(refused, "403 caller-missing");
    }
}
