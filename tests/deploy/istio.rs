//! What the Istio manifests must get right beyond `core_suite`. Listeners, route tables and
//! plugins arrive by discovery here, as they do from istiod.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::secured_redis::{ADMIN_PASSWORD, set_user};
use crate::support::{
    Config, Envoy, Gate, Istio, Redis, Reply, Request, Setup, Upstream, free_port,
};
use crate::{assert_protects, assert_store_unavailable};

/// A Redis that lets in only the manifests' user, with the password from the proxy's environment.
pub async fn redis() -> Redis {
    let redis = Redis::single().password(ADMIN_PASSWORD).start().await;
    let namespaces = [
        "resetkeys",
        "~idempotency-gateway:*",
        "~idempotency-orders:*",
    ];
    set_user(&redis, Istio::REDIS_PASSWORD, &namespaces);
    redis
}

pub struct Proxy {
    pub envoy: Envoy,
    pub resources: TempDir,
}

pub async fn proxy(istio: Istio, redis: &Redis, service: u16, edit: fn(Config) -> Config) -> Proxy {
    let dir = TempDir::new().unwrap();
    let config = istio.served_from(dir.path()).upstream(service);
    let config = config.redis(&redis.ports()).edit(|root| {
        // The port that a sidecar's origin dials.
        let text = root.to_string().replace("%:8080", &format!("%:{service}"));
        *root = text.parse().unwrap();
    });
    Proxy {
        envoy: edit(config).start().await,
        resources: dir,
    }
}

pub fn gateway_with(route: Value) -> Istio {
    Istio::read("gateway").edit_routes(|host| {
        host["routes"].as_array_mut().unwrap().insert(0, route);
    })
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_gateway_and_a_sidecar_on_one_redis_survive_a_client_that_hangs_up() {
    let (upstream, redis, gate) = (Upstream::start(), redis().await, Gate::default());
    let sidecar = proxy(Istio::read("sidecar"), &redis, upstream.port, |same| same).await;
    let gateway = proxy(Istio::read("gateway"), &redis, sidecar.envoy.port, |same| {
        same
    })
    .await;
    upstream.on(
        "/pay",
        Reply::status(201)
            .wait(&gate)
            .body("receipt-of-the-payment"),
    );

    let request = Request::post("/pay").key("k").body("{}");
    let client = request.begin(gateway.envoy.port);
    upstream.wait_for("/pay", 1).await;
    client.hang_up().await;
    gateway
        .envoy
        .wait_for_stat("http.public.downstream_rq_active", 0)
        .await;
    gate.open();

    for proxy in [&gateway, &sidecar] {
        let retry = request.send_until_settled(proxy.envoy.port).await;
        assert!(
            retry.replayed() && retry.text() == "receipt-of-the-payment",
            "{retry:?}"
        );
    }
    assert_eq!(upstream.runs("/pay"), 1);
    assert_eq!(redis.keys().len(), 2, "each hop has its own namespace");
    for key in redis.keys() {
        let record: Vec<u8> = redis.command(&["GET", &key]);
        assert!(
            !String::from_utf8_lossy(&record).contains("receipt"),
            "not encrypted"
        );
    }
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_gateway_repeats_a_sidecars_503_only_if_that_made_no_connection() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let gateway = proxy(Istio::read("gateway"), &redis, upstream.port, |same| same).await;
    let request = Request::post("/pay").key("k").body("{}");
    for reason in ["remote connection failure", "connection termination"] {
        let start = "upstream connect error or disconnect/reset before headers. reset reason:";
        upstream.on("/pay", Reply::status(503).body(format!("{start} {reason}")));
        gateway.envoy.send(&request).await.assert_fresh(503);
    }
    gateway
        .envoy
        .send(&request)
        .await
        .assert_problem(502, "outcome-unknown");
    assert_eq!(upstream.runs("/pay"), 2);
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_service_that_is_down_frees_the_key_despite_istios_default_retries() {
    for form in ["gateway", "sidecar"] {
        let (port, redis) = (free_port(), redis().await);
        let proxy = proxy(Istio::read(form), &redis, port, |same| same).await;
        let request = Request::post("/pay").key("k").body("{}");
        proxy.envoy.send(&request).await.assert_fresh(503);
        let _service = Upstream::start_on(port);
        proxy.envoy.send(&request).await.assert_fresh(201);
    }
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_virtual_service_routes_keyed_requests_but_does_not_retry_them() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let istio = gateway_with(json!({
        "match": {"prefix": "/v1/"},
        "route": {"cluster": "service", "prefix_rewrite": "/", "retry_policy": {"retry_on": "5xx", "num_retries": 2}},
        "request_headers_to_add": [{"header": {"key": "x-tenant", "value": "shop"}}],
        "response_headers_to_add": [{"header": {"key": "x-api", "value": "1"}}],
    }));
    let gateway = proxy(istio, &redis, upstream.port, |same| same).await;

    let request = Request::post("/v1/pay").key("k").body("{}");
    let first = gateway.envoy.send(&request).await;
    assert_eq!(first.assert_fresh(201).header_lines("x-api"), [b"1"]);
    gateway.envoy.send(&request).await.assert_replay_of(&first);
    assert_eq!(upstream.seen("/pay")[0].header("x-tenant"), Some("shop"));

    upstream.on("/fail", Reply::status(500));
    gateway
        .envoy
        .send(&Request::post("/v1/fail").key("f"))
        .await
        .assert_fresh(500);
    assert_eq!(upstream.runs("/fail"), 1);
    gateway
        .envoy
        .send(&Request::post("/v1/fail"))
        .await
        .assert_fresh(500);
    assert_eq!(
        upstream.runs("/fail"),
        4,
        "a request without a key is still retried"
    );
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn an_injected_fault_reaches_keyed_requests_and_frees_the_key() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let istio = gateway_with(json!({
        "match": {"prefix": "/", "headers": [{"name": "x-chaos", "present_match": true}]},
        "route": {"cluster": "service"},
        "typed_per_filter_config": {"envoy.filters.http.fault": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault",
            "abort": {"http_status": 400, "percentage": {"numerator": 100}},
        }},
    }));
    let gateway = proxy(istio, &redis, upstream.port, |same| same).await;
    let request = Request::post("/pay").key("k").body("{}");
    gateway
        .envoy
        .send(&request.clone().header("x-chaos", "1"))
        .await
        .assert_fresh(400);
    assert_eq!(upstream.total(), 0);
    gateway.envoy.send(&request).await.assert_fresh(201);
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_cors_policy_covers_first_responses_refusals_and_replays() {
    for minor in [28, 30] {
        let (upstream, redis, gate) = (Upstream::start(), redis().await, Gate::default());
        let istio = Istio::read_for_version("gateway", minor).edit_routes(|host| {
            host["routes"][0]["typed_per_filter_config"]["envoy.filters.http.cors"] = json!({
                "@type": "type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy",
                "allow_origin_string_match": [{"suffix": ".test"}],
                "allow_headers": "idempotency-key",
                "expose_headers": "idempotent-replayed,retry-after",
            });
        });
        let gateway = proxy(istio, &redis, upstream.port, |same| same).await;
        let preflight = Request::new("OPTIONS", "/pay")
            .header("origin", "https://a.test")
            .header("access-control-request-method", "POST");
        let allowed = gateway.envoy.send(&preflight).await;
        assert_eq!(
            allowed.header("access-control-allow-headers"),
            Some("idempotency-key")
        );

        upstream.on("/pay", Reply::status(201).wait(&gate));
        let from = |origin| {
            Request::post("/pay")
                .key("k")
                .header("origin", origin)
                .body("{}")
        };
        let first = from("https://a.test").begin(gateway.envoy.port);
        upstream.wait_for("/pay", 1).await;
        let refusal = gateway.envoy.send(&from("https://b.test")).await;
        refusal.assert_problem(409, "in-progress");
        gate.open();
        let first = first.response().await;
        let replay = gateway.envoy.send(&from("https://c.test")).await;
        assert!(replay.replayed());

        for (response, host) in [(first, "a"), (refusal, "b"), (replay, "c")] {
            let origin = format!("https://{host}.test");
            assert_eq!(
                response.header_lines("access-control-allow-origin"),
                [origin.as_bytes()]
            );
            assert!(response.header("access-control-expose-headers").is_some());
        }
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn the_service_sees_the_same_headers_with_a_key_as_without() {
    // Stands in for mTLS, on which Istio's listener would set the certificate header itself.
    let keep_certificate = |config: Config| {
        config.edit_listener("public", |listener| {
            let manager = &mut listener["filter_chains"][0]["filters"][0]["typed_config"];
            manager["forward_client_cert_details"] = json!("ALWAYS_FORWARD_ONLY");
        })
    };
    for form in ["gateway", "sidecar"] {
        let (upstream, redis) = (Upstream::start(), redis().await);
        let proxy = proxy(Istio::read(form), &redis, upstream.port, keep_certificate).await;
        let request = Request::post("/pay")
            .header(
                "x-forwarded-client-cert",
                "URI=spiffe://cluster.local/ns/shop/sa/web",
            )
            .header("x-envoy-peer-metadata-id", "web")
            .header(
                "traceparent",
                "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
            )
            .body("{}");
        let plain = proxy.envoy.send(&request).await;
        let keyed = proxy.envoy.send(&request.key("k")).await;
        assert_eq!(keyed.header("server"), plain.header("server"));

        let seen = upstream.seen("/pay").into_iter().map(|mut seen| {
            assert!(seen.headers.contains_key("x-forwarded-client-cert"));
            assert!(seen.headers.remove("x-request-id").is_some());
            seen.remove_key_and_ids();
            seen.headers
        });
        let seen: Vec<_> = seen.collect();
        assert_eq!(seen[1], seen[0], "{form}");
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_sidecar_reaches_its_service_through_istios_original_destination_cluster() {
    let (upstream, redis) = (Upstream::start(), redis().await);
    let original_destination = |config: Config| {
        config.edit_cluster("inbound|8080||", |cluster| {
            *cluster = json!({"name": cluster["name"], "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"});
        })
    };
    let sidecar = proxy(
        Istio::read("sidecar"),
        &redis,
        upstream.port,
        original_destination,
    )
    .await;
    assert_protects(&sidecar.envoy, &upstream).await;
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_bridge_that_the_agent_could_not_download_fails_closed() {
    let denying = |config: Config| {
        config.edit_listener("idempotency_store", |listener| {
            listener["filter_chains"][0]["filters"][0] = json!({"name": "idempotency_bridge", "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC",
                "stat_prefix": "wasm-default-deny",
                "rules": {},
            }});
        })
    };
    let stack = Setup::ISTIO_GATEWAY.start(denying).await;
    assert_store_unavailable(&stack.envoy, &stack.upstream).await;
}
