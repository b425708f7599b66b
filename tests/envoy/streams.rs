//! Event streams, and clients that wait or leave at odd moments, on either module.

use serde_json::json;
use tokio::net::TcpListener;

use crate::standard::operation;
use crate::support::{Config, Gate, Raw, Reply, Request, Setup, is_native};

/// Paths under `/h2` reach the service in HTTP/2.
pub fn configure(config: Config) -> Config {
    let route = json!({"match": {"prefix": "/h2"}, "route": {"cluster": "h2"}});
    let add_cluster = |root: &mut serde_json::Value| {
        let clusters = root["static_resources"]["clusters"].as_array_mut().unwrap();
        let mut cluster = clusters[0].clone();
        cluster["name"] = json!("h2");
        clusters.push(cluster);
    };
    (config
        .patient()
        .edit(add_cluster)
        .http2_cluster("h2")
        .route(route))
    .edit_http(|manager| manager["proxy_100_continue"] = json!(true))
}

fn events() -> Reply {
    Reply::status(200).header("content-type", "text/event-stream")
}

fn asking_for_events(prefix: &str) -> (String, Request) {
    let (path, request) = operation(prefix);
    (path, request.header("accept", "text/event-stream"))
}

pub async fn each_event_arrives_as_it_is_sent(setup: Setup) {
    let stack = setup.shared(configure).await;
    for http2 in [false, true] {
        let ((path, request), gates) = (asking_for_events(""), [(); 2].map(|()| Gate::default()));
        let request = if http2 { request.http2() } else { request };
        let reply = events().chunk("one").wait(&gates[0]).chunk("two");
        stack.upstream.on(&path, reply.wait(&gates[1]).chunk("end"));
        let mut response = request.stream(stack.envoy.port).await;
        for (event, gate) in ["one", "two"].into_iter().zip(gates) {
            assert_eq!(response.chunk().await.unwrap().unwrap(), event);
            gate.open();
        }
        assert_eq!(response.rest().await.unwrap(), "end");
        let retry = stack.send(&request).await;
        assert!(retry.replayed() && retry.body == "onetwoend", "{retry:?}");
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

pub async fn a_stream_that_breaks_off_is_never_replayed(setup: Setup) {
    let stack = setup.shared(configure).await;
    for prefix in ["", "/h2"] {
        let (path, request) = asking_for_events(prefix);
        stack.upstream.on(&path, events().chunk("one").reset());
        request.try_send(stack.envoy.port).await.unwrap_err();
        let retry = request.send_until_settled(stack.envoy.port).await;
        retry.assert_problem(502, "outcome-unknown");
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

pub async fn a_client_that_expects_100_is_answered_at_once(setup: Setup) {
    let stack = setup.shared(configure).await;
    let (path, request) = operation("");
    let (key, request) = (format!("Idempotency-Key: {path}"), request.body("{}"));
    let lines = [key.as_str(), "Content-Length: 2", "Expect: 100-continue"];
    let mut client = Raw::post(stack.envoy.port, &path, &lines).await;
    let answer = client.response().await;
    let first = if is_native() {
        assert_eq!(answer.status, 100);
        client.write("{}").await;
        client.response().await
    } else {
        answer.assert_problem(417, "expectation-failed");
        stack.send(&request).await
    };
    let retry = stack.send(&request).await;
    retry.assert_replay_of(first.assert_fresh(201));
    assert_eq!(stack.upstream.seen(&path)[0].header("expect"), None);
}

/// The first route's service never answers TLS's greeting, so Envoy has no connection to write to.
pub async fn a_hang_up_before_any_connection_to_the_service_leaves_the_key_free(setup: Setup) {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
    }});
    let condition = json!({"prefix": "/", "headers": [{"name": "x-stuck"}]});
    let edit = |config: Config| {
        (config.patient().settings(json!({"forward": null})))
            .cluster("silent", silent.local_addr().unwrap().port())
            .edit_cluster("silent", |cluster| {
                (cluster["transport_socket"], cluster["connect_timeout"]) = (tls, json!("100s"))
            })
            .route(json!({"match": condition, "route": {"cluster": "silent", "timeout": "0s"}}))
    };
    let stack = setup.start(edit).await;
    let (path, request) = operation("");
    let first = request
        .clone()
        .header("x-stuck", "1")
        .begin(stack.envoy.port);
    let _connection = silent.accept().await.unwrap();
    first.hang_up().await;
    let retry = request.send_until_settled(stack.envoy.port).await;
    retry.assert_fresh(201);
    assert_eq!(stack.upstream.runs(&path), 1);
}

#[support::tag(wasm_only)]
#[tokio::test]
async fn a_request_for_events_that_is_too_large_to_go_inline_is_detached() {
    let small_buffer = |config: Config| {
        (config
            .patient()
            .settings(json!({"max_inline_size": 32_768})))
        .edit_listener("public", |it| {
            it["per_connection_buffer_limit_bytes"] = json!(32_768)
        })
    };
    let stack = Setup::MEMORY.start(small_buffer).await;
    let (path, request) = asking_for_events("");
    stack.upstream.on(&path, events().chunk("one"));
    let answer = stack.send(&request.body(vec![b'x'; 200_000])).await;
    assert_eq!(answer.assert_fresh(200).body, "one");
    assert_eq!(stack.upstream.seen(&path)[0].body.len(), 200_000);
}
