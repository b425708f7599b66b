//! A listener whose users have a JWT, other credentials or none, with a route for each `caller`.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::{Config, Request, Setup, Shared, bearer_token};

const SECRET: &[u8] = b"a signing key for these tests only";
const ISSUER: &str = "https://auth.example.com";

/// It verifies a token in `Authorization`, and lets any other request through.
pub fn jwt_authn() -> Value {
    let keys = json!({"keys": [{"kty": "oct", "k": BASE64_URL_SAFE_NO_PAD.encode(SECRET)}]});
    let optional = json!([{"provider_name": "issuer"}, {"allow_missing_or_failed": {}}]);
    json!({"name": "envoy.filters.http.jwt_authn", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"issuer": {
            "issuer": ISSUER,
            "local_jwks": {"inline_string": keys.to_string()},
            "payload_in_metadata": "payload",
            "forward": true,
            "forward_payload_header": "x-jwt-payload",
        }},
        "rules": [{"match": {"prefix": "/"}, "requires": {"requires_any": {"requirements": optional}}}],
    }})
}

pub fn bearing(request: &Request, mut claims: Value) -> Request {
    claims["iss"] = json!(ISSUER);
    (request.clone()).header("authorization", bearer_token(SECRET, &claims))
}

/// With a token of this user's that no other call gives, as after a refresh.
pub fn signed_in(request: &Request, user: &str) -> Request {
    bearing(
        request,
        json!({"sub": user, "jti": fastrand::u32(..).to_string()}),
    )
}

pub fn with(request: &Request, name: &str, value: &str) -> Request {
    request.clone().header(name, value)
}

pub async fn stack(setup: Setup) -> Shared {
    setup.shared(configure).await
}

fn configure(config: Config) -> Config {
    let subject = json!([{"jwt_claim": "iss"}, {"jwt_claim": "sub"}]);
    let address = json!({"property": ["source", "address"]});
    let routes = [
        ("inline", json!({"forward": null})),
        ("wait", json!({"on_concurrent": "wait", "max_wait": "60s"})),
        ("subject", json!({"caller": subject})),
        (
            "either",
            json!({"caller": [{"first": [subject, {"cookie": "sid"}]}]}),
        ),
        ("address", json!({"caller": [address]})),
        ("number", json!({"caller": [{"jwt_claim": "user"}]})),
        ("shop", json!({"caller": [{"header": "x-shop"}]})),
        ("shared", json!({"caller": []})),
    ];
    let routes = routes.map(|(prefix, mut policy)| {
        policy["match"] = json!({"path": format!("/{prefix}/{{id}}")});
        policy
    });
    let config = config.patient().before_filter(jwt_authn());
    config.workers(2).settings(json!({"routes": routes}))
}
