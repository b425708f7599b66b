//! Responses that are too large or too slow to be buffered.

use bytes::Bytes;

use crate::held::{when_served, with_routes, with_short_lease};
use crate::standard::operation;
use crate::support::{Gate, Reply, Setup, noise};

/// Envoy's default for a buffered callout response.
const CALLOUT_LIMIT: usize = 32 << 20;

#[support::tag(wasm_only)]
#[tokio::test]
async fn a_response_beyond_the_callout_limit_is_unknown_detached_and_delivered_inline() {
    let stack = Setup::MEMORY.start(with_routes).await;
    let over = Bytes::from(noise(1 << 20).repeat(33)).slice(..=CALLOUT_LIMIT);
    for (mode, body) in [
        ("/detached", over.slice(..CALLOUT_LIMIT)),
        ("/inline", over.clone()),
    ] {
        let (path, request) = operation(mode);
        let reply = Reply::status(201).body(body.clone());
        stack.upstream.on(&path, reply);
        assert!(stack.send(&request).await.assert_fresh(201).body == body);
        let retry = stack.send(&request).await;
        retry.assert_problem(410, "response-not-kept");
    }

    let (path, request) = operation("/detached");
    stack.upstream.on(&path, Reply::status(201).body(over));
    for _ in 0..2 {
        let response = stack.send(&request).await;
        response.assert_problem(502, "outcome-unknown");
    }
    assert_eq!(stack.upstream.total(), 3);
}

#[tokio::test]
async fn an_inline_event_stream_arrives_event_by_event_and_is_replayed_whole() {
    let stack = Setup::REDIS.start(with_short_lease).await;
    let events = ["data: one\n\n", "data: two\n\n", "data: three\n\n"];
    let open_stream = async || {
        let (path, request) = operation("/inline");
        let gates = events.map(|_| Gate::default());
        let mut reply = Reply::status(200).header("content-type", "text/event-stream");
        for (event, gate) in events.iter().zip(&gates) {
            reply = reply.chunk(*event).wait(gate);
        }
        stack.upstream.on(&path, reply);
        (request.stream(stack.envoy.port).await, gates, request)
    };

    let (mut stream, gates, request) = open_stream().await;
    for (event, gate) in events.iter().zip(&gates) {
        assert_eq!(stream.chunk().await.unwrap().unwrap(), event);
        let retry = stack.send(&request).await;
        retry.assert_problem(409, "in-progress");
        gate.open();
    }
    assert_eq!(stream.rest().await.unwrap(), "");
    let replay = stack.send(&request).await;
    assert!(replay.replayed());
    assert_eq!(replay.text(), events.concat());
    assert_eq!(replay.header("content-type"), Some("text/event-stream"));

    let (stream, _gates, request) = open_stream().await;
    drop(stream);
    let retry = when_served(&stack.envoy, &request).await;
    retry.assert_problem(502, "outcome-unknown");
    assert_eq!(stack.upstream.total(), 2);
}
