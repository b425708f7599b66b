//! `idemctl check`: the filter must be able to tell apart the users that `jwt_authn` does.

use serde_json::{Value, json};

use crate::add::plain_with;
use crate::add_settings::add_with;
use crate::check::{assert_finds, findings_in, http_filter, shipped};
use crate::kubernetes::{OPTIONS, resources};
use crate::support::Config;

const UNVERIFIED: &[&str] = &["error jwt-not-verified"];

fn jwt_authn(config: Value) -> Value {
    http_filter("jwt_authn", "JwtAuthentication", config)
}

fn verifier() -> Value {
    jwt_authn(json!({"providers": {"p": {"payload_in_metadata": "payload"}}}))
}

fn claims() -> Value {
    json!([{"jwt_claim": "iss"}, {"jwt_claim": "sub"}])
}

fn claims_or_cookie() -> Value {
    json!([{"first": [claims(), {"cookie": "session"}]}])
}

#[test]
fn a_claim_needs_a_filter_that_verifies_it() {
    let path = [
        "metadata",
        "filter_metadata",
        "envoy.filters.http.jwt_authn",
        "payload",
        "sub",
    ];
    for caller in [claims(), claims_or_cookie(), json!([{"property": path}])] {
        let config = shipped().settings(json!({"caller": caller}));
        assert_finds(config.clone(), UNVERIFIED);
        assert_finds(config.before_filter(verifier()), &[]);
    }
    let on_one_route = json!([{"match": {"path": "/pay"}, "caller": claims()}]);
    assert_finds(
        shipped().settings(json!({"routes": on_one_route})),
        UNVERIFIED,
    );
    assert_eq!(
        findings_in(&json!({"caller": claims()}).to_string()),
        [""; 0]
    );
}

#[test]
fn a_claim_in_resources_needs_a_policy_that_applies_there() {
    let policy = |kind, namespace, spec: Value| json!({"kind": kind, "metadata": {"name": "users", "namespace": namespace}, "spec": spec});
    let of_istio = |namespace, labels: Value| {
        let spec = json!({"selector": {"matchLabels": labels}, "jwtRules": [{"issuer": "a"}]});
        policy("RequestAuthentication", namespace, spec)
    };
    let of_gateway = |name| {
        let target = json!({"kind": "Gateway", "name": name});
        let spec = json!({"targetRefs": [target], "jwt": {"providers": [{"name": "a"}]}});
        policy("SecurityPolicy", "shop", spec)
    };
    for (name, policy, expected) in [
        (
            "sidecar",
            of_istio("shop", json!({"app": "orders"})),
            &[][..],
        ),
        ("sidecar", of_istio("istio-system", Value::Null), &[]),
        (
            "sidecar",
            of_istio("shop", json!({"app": "web"})),
            UNVERIFIED,
        ),
        ("sidecar", of_istio("other", Value::Null), UNVERIFIED),
        (
            "sidecar",
            json!({"kind": "ConfigMap"}),
            &["warning not-checked"],
        ),
        ("envoy-gateway", of_gateway("edge"), &[]),
        ("envoy-gateway", of_gateway("other"), UNVERIFIED),
    ] {
        let settings = json!({"caller": claims_or_cookie()});
        let added = add_with(OPTIONS, settings, &resources(name)).out;
        let gateway = resources(name).split("---\n").nth(1).unwrap().to_owned();
        let all = format!("{added}---\n{gateway}---\n{policy}");
        assert_eq!(findings_in(&all), expected, "{policy}");
    }
}

#[test]
fn jwt_authn_must_leave_an_identity() {
    const STRIPPED: &[&str] = &["error jwt-strips-identity"];
    let exposes = json!({"payload_in_metadata": "payload"});
    let copies =
        |header| json!({"claim_to_headers": [{"claim_name": "sub", "header_name": header}]});
    let peer = json!([{"property": ["connection", "uri_san_peer_certificate"]}]);
    let token_or_claims = json!([{"first": [{"header": "Authorization"}, claims()]}]);
    for (provider, caller, expected) in [
        (json!({}), Value::Null, STRIPPED),
        (json!({}), peer, STRIPPED),
        (json!({}), claims_or_cookie(), STRIPPED),
        (
            json!({}),
            json!([{"header": "x-tenant"}, {"jwt_claim": "sub"}]),
            STRIPPED,
        ),
        (json!({}), json!([{"header": "x-tenant"}]), &[]),
        (
            json!({"payload_in_metadata": "claims"}),
            Value::Null,
            STRIPPED,
        ),
        (json!({"forward": true}), Value::Null, &[]),
        (json!({"forward": true}), claims(), STRIPPED),
        (
            json!({"forward": true, "from_headers": [{"name": "x-a"}]}),
            Value::Null,
            STRIPPED,
        ),
        (json!({"from_params": ["token"]}), Value::Null, STRIPPED),
        (copies("x-user"), Value::Null, &[]),
        (copies("x-a"), Value::Null, STRIPPED),
        (
            exposes.clone(),
            json!([{"header": "Authorization"}]),
            STRIPPED,
        ),
        (exposes.clone(), token_or_claims, &[]),
        (exposes, Value::Null, &[]),
    ] {
        let config = shipped().before_filter(jwt_authn(json!({"providers": {"p": provider}})));
        assert_finds(config.settings(json!({"caller": caller})), expected);
    }
}

#[test]
fn a_token_beside_the_users_must_not_overwrite_its_claims() {
    const MERGES: &[&str] = &["error jwt-merges-callers"];
    let users = json!({"payload_in_metadata": "payload"});
    let both = json!({"requirements": [{"provider_name": "side"}, {"provider_name": "users"}]});
    for (place, names) in [
        ("from_headers", json!([{"name": "x-service-token"}])),
        ("from_params", json!(["token"])),
        ("from_cookies", json!(["token"])),
    ] {
        let side = json!({"payload_in_metadata": "payload", place: names});
        let check = |requires: &str, forward: bool, caller: Value, expected| {
            let mut providers = json!({"side": side, "users": users});
            for name in ["side", "users"] {
                providers[name]["forward"] = forward.into();
            }
            let rules = json!([{"requires": {requires: both}}]);
            let config =
                shipped().before_filter(jwt_authn(json!({"providers": providers, "rules": rules})));
            assert_finds(config.settings(json!({"caller": caller})), expected);
        };
        check("requires_any", false, Value::Null, &[]);
        check("requires_any", false, claims(), &[]);
        check("requires_all", false, Value::Null, MERGES);
        check("requires_all", true, Value::Null, &[]);
        check("requires_all", true, claims(), MERGES);
    }
}

#[test]
fn the_native_module_gets_the_claims_unless_it_can_have_no_use_for_them() {
    let input = plain_with(|manager| {
        let filters = manager["http_filters"].as_array_mut().unwrap();
        filters.insert(0, verifier());
    });
    let user = json!([{"header": "x-user"}]);
    for (settings, is_needed) in [
        (json!({}), true),
        (json!({"caller": user}), true),
        (
            json!({"caller": user, "key_scope": "global", "key_format": "uuid"}),
            true,
        ),
        (json!({"caller": claims(), "require_caller": true}), true),
        (json!({"caller": user, "require_caller": true}), false),
        (json!({"caller": []}), false),
    ] {
        let added = add_with("--native --memory", settings, &input).out;
        assert_eq!(added.contains("idempotency_metadata"), is_needed, "{added}");
        let without = Config::from_yaml(&added.replace("idempotency.metadata.", "other."));
        assert_finds(without, &["error metadata-not-copied"][..is_needed.into()]);
    }
}

#[test]
fn a_hidden_api_key_must_leave_a_name_that_counts() {
    const MERGED: &[&str] = &["error caller-header-changed"];
    let hiding = |client: &str| {
        let forwarding = json!({"header": client, "hide_credentials": true});
        let config = json!({"key_sources": [{"header": "X-API-Key"}], "forwarding": forwarding});
        shipped().before_filter(http_filter("api_key_auth", "ApiKeyAuth", config))
    };
    let caller = |header: &str| json!({"caller": [{"header": header}]});
    assert_finds(hiding("x-client"), MERGED);
    assert_finds(hiding("x-client").settings(caller("x-api-key")), MERGED);
    assert_finds(hiding("x-client").settings(caller("x-client")), &[]);
    assert_finds(hiding("x-client-id"), &[]);
}

#[test]
fn a_header_is_checked_when_it_is_named_as_a_property() {
    let caller = json!({"caller": [{"property": ["request", "headers", "x-request-id"]}]});
    let found = findings_in(&shipped().settings(caller).bootstrap.to_string());
    assert!(
        found.contains(&"error caller-header-changed".into()),
        "{found:?}"
    );
}
