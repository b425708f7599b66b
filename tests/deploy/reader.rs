//! The `reader` role, for platforms that cannot set `allow_on_headers_stop_iteration`.

use serde_json::json;

use crate::support::{Config, Raw, Request, Setup, Stack, noise, unique};

const MIB: usize = 1 << 20;

fn small_buffer(config: Config) -> Config {
    config.edit_listener("public", |listener| {
        listener["per_connection_buffer_limit_bytes"] = json!(32 * 1024);
    })
}

fn short_wait(config: Config) -> Config {
    config.settings(json!({"body_timeout": "1s"}))
}

fn forwarding_expect(config: Config) -> Config {
    config.edit_http(|manager| manager["proxy_100_continue"] = json!(true))
}

/// The service gets `body` once and whole, and its last byte is part of the fingerprint.
async fn assert_body_is_handed_over(stack: &Stack, mut body: Vec<u8>) {
    for (http2, chunked) in [(false, false), (false, true), (true, false), (true, true)] {
        let path = unique("/upload");
        let with = |body: &[u8]| {
            let request = Request::post(&path).key(&path);
            let request = if http2 { request.http2() } else { request };
            match chunked {
                true => request.chunks(body.chunks(5000).map(<[u8]>::to_vec)),
                false => request.body(body.to_vec()),
            }
        };
        let first = stack.send(&with(&body)).await;
        first.assert_fresh(201);
        assert!(stack.upstream.seen(&path)[0].body == body);
        stack.send(&with(&body)).await.assert_replay_of(&first);
        *body.last_mut().unwrap() ^= 1;
        stack
            .send(&with(&body))
            .await
            .assert_problem(422, "key-reused");
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_detached_mebibyte_passes_under_a_32_kib_buffer_limit() {
    for setup in [
        Setup::REDIS.reader_in_shared_vm(),
        Setup::REDIS.reader_in_own_vm(),
    ] {
        let stack = setup.start(small_buffer).await;
        assert_body_is_handed_over(&stack, noise(MIB)).await;

        let unkeyed = Request::post("/unkeyed").body(noise(3 * MIB));
        stack.send(&unkeyed).await.assert_fresh(201);
        assert!(stack.upstream.seen("/unkeyed")[0].body == noise(3 * MIB));
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_detached_body_needs_no_reader_to_pass_a_tiny_buffer_limit() {
    let tiny_buffer = |config: Config| {
        config.edit_listener("public", |listener| {
            listener["per_connection_buffer_limit_bytes"] = json!(4096);
        })
    };
    let stack = Setup::REDIS.start(tiny_buffer).await;
    for size in [12_000, MIB] {
        assert_body_is_handed_over(&stack, noise(size)).await;
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn an_inline_body_over_the_buffer_limit_is_refused_unsent() {
    let setup = Setup::MEMORY.inline().reader_in_shared_vm();
    let stack = setup.start(|config| short_wait(small_buffer(config))).await;
    let lines = ["Idempotency-Key: k", "Content-Length: 200000"];
    let mut client = Raw::post(stack.envoy.port, "/upload", &lines).await;
    client.write(noise(200_000)).await;
    client.response().await.assert_problem(408, "body-timeout");
    assert_eq!(stack.upstream.total(), 0);
    stack
        .envoy
        .wait_for_log("per_connection_buffer_limit_bytes")
        .await;
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_reader_and_the_flag_work_together() {
    for setup in [Setup::MEMORY, Setup::MEMORY.inline()] {
        let stack = setup.start(|config| config.reader(None)).await;
        assert_body_is_handed_over(&stack, noise(300_000)).await;
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn with_neither_reader_nor_flag_nothing_is_sent_and_the_log_names_both() {
    for setup in [Setup::MEMORY, Setup::MEMORY.inline()] {
        let stack = setup
            .start(|config| short_wait(config.without_flag()))
            .await;
        let request = Request::post("/pay").key("k").body("{}");
        for request in [request.clone(), request.trailer("checksum", "1")] {
            stack
                .send(&request)
                .await
                .assert_problem(408, "body-timeout");
        }
        assert_eq!(stack.upstream.total(), 0);
        let advice = stack
            .envoy
            .wait_for_log("allow_on_headers_stop_iteration")
            .await;
        assert!(
            advice.replace(' ', "").contains(r#""role":"reader""#),
            "{advice}"
        );
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_reader_placed_after_the_filter_leaks_nothing() {
    let swapped = |config: Config| {
        short_wait(config).edit_http(|manager| {
            manager["http_filters"].as_array_mut().unwrap().swap(0, 1);
        })
    };
    let stack = Setup::MEMORY
        .inline()
        .reader_in_shared_vm()
        .start(swapped)
        .await;
    let request = Request::post("/pay").key("k").body("{}");
    stack
        .send(&request)
        .await
        .assert_problem(408, "body-timeout");
    assert_eq!(stack.upstream.total(), 0);
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_reader_with_no_filter_behind_it_changes_nothing() {
    let alone = |config: Config| {
        config.edit_http(|manager| {
            manager["http_filters"].as_array_mut().unwrap().remove(1);
        })
    };
    let stack = Setup::MEMORY.reader_in_shared_vm().start(alone).await;
    let request = Request::post("/pay").key("k").body(noise(MIB));
    stack.send(&request).await.assert_fresh(201);
    assert!(stack.upstream.seen("/pay")[0].body == noise(MIB));
}

const EXPECTING: [&str; 3] = [
    "Expect: 100-continue",
    "Content-Length: 2",
    "Idempotency-Key: k",
];

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_client_that_does_not_wait_for_a_forwarded_100_continue_is_served_once() {
    for setup in [Setup::MEMORY, Setup::MEMORY.inline()] {
        let stack = setup.reader_in_shared_vm().start(forwarding_expect).await;
        let mut responses = Vec::new();
        for _ in 0..2 {
            let mut client = Raw::connect(stack.envoy.port).await;
            let lines = EXPECTING.join("\r\n");
            (client.write(format!(
                "POST /pay HTTP/1.1\r\nHost: api.test\r\n{lines}\r\n\r\n{{}}"
            )))
            .await;
            responses.push(client.response().await);
        }
        responses[1].assert_replay_of(responses[0].assert_fresh(201));
        let seen = stack.upstream.seen("/pay");
        assert_eq!(seen.len(), 1);
        assert_eq!(
            (&seen[0].body[..], seen[0].header("expect")),
            (&b"{}"[..], None)
        );

        // Without a key, the service's own 100 comes through.
        let mut client = Raw::post(stack.envoy.port, "/unkeyed", &EXPECTING[..2]).await;
        assert_eq!(client.response().await.status, 100);
        client.write("{}").await;
        client.response().await.assert_fresh(201);
    }
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_client_that_insists_on_a_forwarded_100_continue_is_told_why_it_got_none() {
    let setup = Setup::MEMORY.reader_in_shared_vm();
    let stack = setup
        .start(|config| short_wait(forwarding_expect(config)))
        .await;
    let mut client = Raw::post(stack.envoy.port, "/pay", &EXPECTING).await;
    let problem = client
        .response()
        .await
        .assert_problem(417, "expectation-failed");
    assert!(
        problem["detail"].to_string().contains("100 Continue"),
        "{problem}"
    );
    assert_eq!(stack.upstream.total(), 0);

    let retry = Request::post("/pay").key("k").body("{}");
    stack.send(&retry).await.assert_fresh(201);
}
