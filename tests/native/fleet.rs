//! One Wasm and one native Envoy, on one Redis.

use base64::prelude::*;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{
    Config, Envoy, Request, Setup, Stack, bearer_token, issue_certificate, random_uuid, unique,
};

const SECRET: &[u8] = b"a signing key for these tests only";

async fn fleet(edit: impl FnOnce(Config) -> Config) -> (Stack, Envoy) {
    let stack = Setup::REDIS
        .start(|config| edit(config.wasm().patient()))
        .await;
    let native = stack.config.clone().native().start().await;
    (stack, native)
}

fn jwt_authn() -> Value {
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64_URL_SAFE_NO_PAD.encode(SECRET)}]});
    let optional = json!({"requires_any": {"requirements": [{"provider_name": "any"}, {"allow_missing": {}}]}});
    json!({"name": "jwt", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"any": {"local_jwks": {"inline_string": keys.to_string()}, "payload_in_metadata": "payload"}},
        "rules": [{"match": {"prefix": "/"}, "requires": optional}],
    }})
}

/// Copies a header to filter state, and to metadata.
fn copiers() -> [Value; 2] {
    let state = json!({"name": "state", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config",
        "on_request_headers": [{"object_key": "tenant", "factory_key": "envoy.string",
            "format_string": {"text_format_source": {"inline_string": "%REQ(x-user)%"}}}],
    }});
    let metadata = json!({"name": "metadata", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config",
        "request_rules": [{"header": "x-user", "on_header_present": {"metadata_namespace": "auth", "key": "user"}}],
    }});
    [state, metadata]
}

fn routes(callers: &[Value]) -> Value {
    let route =
        |(index, caller)| json!({"match": {"path": format!("/{index}/{{id}}")}, "caller": caller});
    json!({"routes": callers.iter().enumerate().map(route).collect::<Vec<_>>()})
}

#[tokio::test]
#[ignore = "make test-native"]
async fn each_kind_of_caller_runs_each_key_once_and_apart_from_other_callers() {
    let property = |path: &str| json!([{"property": path.split('/').collect::<Vec<_>>()}]);
    let header = |name: &'static str| move |user: &str| (name, format!("{user}=1"));
    let token = |claims: fn(&str) -> Value| {
        move |user: &str| ("authorization", bearer_token(SECRET, &claims(user)))
    };
    type Credential<'a> = &'a dyn Fn(&str) -> (&'static str, String);
    let subject = token(|user| json!({"iss": "i", "sub": user}));
    let machine =
        token(|user| json!({"client": user, "n": [0.1, 1e15, -3, null], "t": "é\"\\\u{1}<"}));
    let nested = token(
        |user| json!({"org": {"id": user, "size": 9007199254740991_u64, "x": 2.638344616030823e-256}}),
    );
    let cases: [(Value, Credential); 14] = [
        (Value::Null, &header("authorization")),
        (Value::Null, &header("x-api-key")),
        (Value::Null, &header("cookie")),
        (Value::Null, &subject),
        (Value::Null, &machine),
        (
            json!([{"jwt_claim": "iss"}, {"jwt_claim": "sub"}]),
            &subject,
        ),
        (json!([{"jwt_claim": "org"}]), &nested),
        (
            property("metadata/filter_metadata/envoy.filters.http.jwt_authn/payload/org/id"),
            &nested,
        ),
        (json!([{"header": "x-user"}]), &header("x-user")),
        (json!([{"cookie": "sid"}]), &|user| {
            ("cookie", format!("a=b; sid={user}"))
        }),
        (property("request/headers/x-user"), &header("x-user")),
        (property("request/useragent"), &header("user-agent")),
        (property("filter_state/tenant"), &header("x-user")),
        (
            property("metadata/filter_metadata/auth/user"),
            &header("x-user"),
        ),
    ];
    let settings = routes(&cases.each_ref().map(|case| case.0.clone()));
    let (stack, native) = fleet(|config| {
        let filters = [jwt_authn()].into_iter().chain(copiers());
        filters
            .fold(config, Config::before_filter)
            .settings(settings)
    })
    .await;
    for (index, (caller, credential)) in cases.iter().enumerate() {
        let path = unique(&format!("/{index}/op"));
        for (runs, user) in [(1, "alice"), (2, "bob")] {
            let (name, value) = credential(user);
            let request = Request::post(&path).key("k").header(name, value).body("{}");
            let copies = [stack.envoy.port, native.port].repeat(3).into_iter();
            let answers = join_all(copies.map(|port| request.send_until_settled(port))).await;
            assert!(
                answers.iter().all(|it| it.status == 201),
                "{caller} {name}: {answers:?}"
            );
            assert_eq!(stack.upstream.runs(&path), runs, "{caller} {name}");
        }
        stack.redis().delete_records();
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn both_modules_keep_a_response_and_a_random_key_from_other_credentials() {
    let (stack, native) = fleet(|config| config.before_filter(jwt_authn())).await;
    let token = |id: u8| {
        bearer_token(
            SECRET,
            &json!({"iss": "i", "sub": "ann", "jti": id.to_string()}),
        )
    };
    for (first, other) in [(&stack.envoy, &native), (&native, &stack.envoy)] {
        let path = unique("/op");
        let request = Request::post(&path).key(random_uuid());
        let of = |id, tenant| {
            (request.clone().header("authorization", token(id))).header("tenant", tenant)
        };
        let response = first.send(&of(1, "a")).await;
        other.send(&of(2, "a")).await.assert_replay_of(&response);
        for stranger in [of(2, "b"), request.clone().header("cookie", "sid=1")] {
            other
                .send(&stranger)
                .await
                .assert_problem(422, "caller-mismatch");
        }
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn properties_of_the_request_and_its_certificate_give_the_same_record() {
    let dir = TempDir::new().unwrap();
    issue_certificate(dir.path(), "ca", "DNS:api.test,URI:spiffe://api");
    issue_certificate(dir.path(), "shop", "DNS:shop.test,URI:spiffe://shop");
    let file = |name: &str| json!({"filename": dir.path().join(name)});
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "require_client_certificate": true,
        "common_tls_context": {
            "tls_certificates": [{"certificate_chain": file("ca.pem"), "private_key": file("ca.key")}],
            "validation_context": {"trusted_ca": file("ca.pem")},
        },
    }});
    let inspector = json!([{"name": "sni", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
    }}]);
    let names = "connection.dns_san_local_certificate connection.dns_san_peer_certificate connection.mtls \
        connection.requested_server_name connection.sha256_peer_certificate_digest \
        connection.subject_local_certificate connection.subject_peer_certificate connection.tls_version \
        connection.uri_san_local_certificate connection.uri_san_peer_certificate request.host request.method \
        request.path request.referer request.scheme request.url_path request.useragent xds.route_name";
    let property = |name: &str| json!([{"property": name.split('.').collect::<Vec<_>>()}]);
    // Where no caller is named, the certificate is among the credentials.
    let callers: Vec<_> = names.split(' ').map(property).collect();
    let (stack, native) = fleet(|config| {
        let config = config
            .settings(routes(&callers))
            .settings(json!({"require_caller": true}));
        let config =
            config.edit_routes(|it| it["virtual_hosts"][0]["routes"][0]["name"] = json!("pay"));
        config.edit_listener("public", |listener| {
            listener["filter_chains"][0]["transport_socket"] = tls;
            listener["listener_filters"] = inspector;
        })
    })
    .await;
    for (index, caller) in callers.iter().enumerate() {
        let path = format!("/{index}/op");
        for port in [stack.envoy.port, native.port] {
            let mut curl = Command::new("curl");
            curl.current_dir(&dir).args([
                "-skf",
                "--noproxy",
                "*",
                "--cert",
                "shop.pem",
                "--key",
                "shop.key",
            ]);
            curl.args([
                "--connect-to",
                &format!("::127.0.0.1:{port}"),
                "-e",
                "https://shop.test/",
            ]);
            curl.args([
                "-d",
                "{}",
                "-H",
                &format!("Idempotency-Key: {path}"),
                &format!("https://api.test{path}?a=b"),
            ]);
            assert!(curl.output().await.unwrap().status.success(), "{caller}");
        }
        assert_eq!(stack.upstream.runs(&path), 1, "{caller}");
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn claims_that_were_not_copied_refuse_the_request() {
    let forget_copy = |manager: &mut Value| {
        let filters = manager["http_filters"].as_array_mut().unwrap();
        filters.retain(|filter| filter["name"] != "idempotency_metadata");
    };
    let edit = |config: Config| {
        config
            .native()
            .before_filter(jwt_authn())
            .wired()
            .edit_http(forget_copy)
    };
    let stack = Setup::MEMORY.start(edit).await;
    let token = bearer_token(SECRET, &json!({"sub": "alice"}));
    let request = Request::post("/pay").key("k").header("cookie", "a=b");
    let refusal = stack
        .send(&request.clone().header("authorization", token))
        .await;
    refusal.assert_problem(403, "caller-missing");
    stack.envoy.wait_for_log("set_filter_state").await;
    stack.send(&request).await.assert_fresh(201);
    assert_eq!(stack.upstream.total(), 1);
}

/// Each module has its own SIMD code for BLAKE3.
#[tokio::test]
#[ignore = "make test-native"]
async fn a_long_body_has_the_same_fingerprint_on_both() {
    let (stack, native) = fleet(|config| config).await;
    for size in [129, 4097, 65_536, 1_000_003] {
        let path = format!("/{size}");
        let request = Request::post(&path)
            .key(&path)
            .body(crate::support::noise(size));
        let first = stack.send(&request).await;
        native
            .send(&request)
            .await
            .assert_replay_of(first.assert_fresh(201));
    }
}
