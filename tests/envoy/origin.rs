//! The hop through the origin listener harms no request that would pass without it.

use serde_json::json;

use crate::standard::{self, DEFAULT_SIZE, begin_held, operation};
use crate::support::{Raw, Reply, Request, Setup, noise};

pub async fn a_malformed_message_spares_other_running_requests(setup: Setup) {
    let stack = standard::stack(setup).await;
    let (path, bystander) = operation("");
    let (running, gate) = begin_held(&stack, &path, &bystander).await;

    for host in ["u@a", ""] {
        let (path, _) = operation("");
        let mut client = Raw::connect(stack.envoy.port).await;
        let lines = format!("Host: {host}\r\nIdempotency-Key: {path}\r\nContent-Length: 1");
        client
            .write(format!("POST {path} HTTP/1.1\r\n{lines}\r\n\r\nx"))
            .await;
        client.response().await;
    }
    let (odd_path, odd) = operation("");
    stack
        .upstream
        .on(&odd_path, Reply::status(200).header("te", "gzip"));
    let odd = stack.send(&odd).await;

    gate.open();
    let first = running.response().await;
    stack
        .send(&bystander)
        .await
        .assert_replay_of(first.assert_fresh(201));
    odd.assert_fresh(200);
}

pub async fn headers_at_envoys_limits_pass_with_a_key(setup: Setup) {
    // The test service reads no more than 100 headers.
    let spare: Vec<_> = (0..94).map(|n| format!("x-{n}")).collect();
    let stack = setup
        .start(|config| {
            config
                .patient()
                .edit_routes(|table| table["request_headers_to_remove"] = json!(spare))
        })
        .await;
    let many = spare.iter().map(|name| format!("{name}: 1")).collect();
    let long = vec![format!("x-long: {}", "a".repeat(61_300))];
    let crowded = (0..97).fold(Reply::status(201), |it, n| {
        it.header(&format!("x-{n}"), "1")
    });
    let large = Reply::status(201).header("x-long", "a".repeat(81_800));
    for (extra, reply) in [
        (many, Reply::status(201)),
        (long, Reply::status(201)),
        (Vec::new(), crowded),
        (Vec::new(), large),
    ] {
        let (path, _) = operation("");
        stack.upstream.on(&path, reply.body("paid"));
        let send = async |line: &str| {
            let extra = extra.iter().map(String::as_str);
            let lines: Vec<_> = extra.chain([line, "Content-Length: 0"]).collect();
            Raw::post(stack.envoy.port, &path, &lines)
                .await
                .response()
                .await
        };
        send("X-Unkeyed: 1").await.assert_fresh(201);
        let key = format!("Idempotency-Key: {path}");
        let first = send(&key).await;
        send(&key).await.assert_replay_of(first.assert_fresh(201));
    }
}

/// The origin closes an HTTP/1.1 connection whose request it did not read to the end.
pub async fn an_answer_before_the_whole_body_frees_the_key(setup: Setup) {
    let closed = json!({"match": {"prefix": "/closed"}, "direct_response": {"status": 503}});
    let stack = setup.start(|config| config.patient().route(closed)).await;
    for key in ["a", "b", "c"] {
        let post = |path| Request::post(path).key(key).body(noise(DEFAULT_SIZE));
        stack.send(&post("/closed")).await.assert_fresh(503);
        stack.send(&post("/open")).await.assert_fresh(201);
    }
}
