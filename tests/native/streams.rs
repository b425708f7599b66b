//! A stream reaches its client as it is sent, and outlives that client.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::frames::{Client, post};
use crate::hang_ups::{HIDDEN, Leaving, NOTICE, leave};
use crate::support::{Config, Gate, Reply, Request, Setup, Stack, noise, unique};
use crate::{SHIPPED, WITHOUT_SOCKET, has_socket_filters};

const HANG_UPS: usize = 2000;

fn configure(config: Config) -> Config {
    let waits = json!({"match": {"path": "/waits/{id}"}, "on_concurrent": "wait"});
    (config.patient().workers(1)).settings(json!({"routes": [waits]}))
}

fn events() -> Reply {
    Reply::status(200).header("content-type", "text/event-stream")
}

fn request(path: &str) -> Request {
    Request::post(path).key(path).body("{}")
}

async fn assert_replayed(stack: &Stack, path: &str, body: &[u8]) {
    let retry = request(path).send_until_settled(stack.envoy.port).await;
    assert!(
        retry.replayed() && retry.body == body,
        "{} {:?}",
        retry.status,
        retry.code()
    );
    assert_eq!(stack.upstream.runs(path), 1);
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_client_that_hangs_up_in_a_stream_gets_all_of_it_on_its_retry() {
    let stack = SHIPPED.shared(configure).await;
    let kinds = ["text/event-stream", "application/x-ndjson", "text/plain"];
    for (kind, http2) in kinds
        .into_iter()
        .flat_map(|kind| [(kind, false), (kind, true)])
    {
        let (path, gate, rest) = (unique("/op"), Gate::default(), noise(900_000));
        let head = Reply::status(200)
            .header("content-type", kind)
            .chunk("one")
            .wait(&gate);
        let reply = (rest.chunks(30_000)).fold(head, |reply, piece| reply.chunk(piece.to_vec()));
        stack.upstream.once(&path, reply);
        let first = if http2 {
            request(&path).http2()
        } else {
            request(&path)
        };
        let mut response = first.stream(stack.envoy.port).await;
        assert_eq!(response.chunk().await.unwrap().unwrap(), "one");
        drop(response);
        sleep(NOTICE).await;
        gate.open();
        assert_replayed(&stack, &path, &[b"one", &rest[..]].concat()).await;
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_retry_that_waits_gets_what_was_sent_and_then_follows_the_stream() {
    let stack = SHIPPED.shared(configure).await;
    for is_whole in [true, false] {
        let (path, [second, last]) = (unique("/waits/op"), [(); 2].map(|()| Gate::default()));
        let reply = events().header("set-cookie", "a=1").chunk("one");
        let reply = reply.wait(&second).chunk("two").wait(&last);
        let reply = if is_whole {
            reply.chunk("end")
        } else {
            reply.reset()
        };
        stack.upstream.once(&path, reply);
        let mut first = request(&path).stream(stack.envoy.port).await;
        assert_eq!(first.chunk().await.unwrap().unwrap(), "one");
        drop(first);

        let mut retry = request(&path).stream(stack.envoy.port).await;
        assert_eq!(retry.headers["idempotent-replayed"], "true");
        assert!(!retry.headers.contains_key("set-cookie"));
        for (event, gate) in [("one", second), ("two", last)] {
            assert_eq!(retry.chunk().await.unwrap().unwrap(), event);
            gate.open();
        }
        let rest = retry.rest().await.ok();
        assert_eq!(rest.as_deref(), is_whole.then_some(&b"end"[..]));
        let later = stack.send(&request(&path)).await;
        assert_eq!(later.status, if is_whole { 200 } else { 502 });
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_stream_past_the_limit_keeps_flowing() {
    let stack = SHIPPED.shared(configure).await;
    let (path, gate, body) = (unique("/op"), Gate::default(), noise(3 << 20));
    (stack.upstream).once(&path, events().chunk(body.clone()).wait(&gate).chunk("end"));
    let (mut response, mut got) = (request(&path).stream(stack.envoy.port).await, Vec::new());
    while got.len() < body.len() {
        got.extend(response.chunk().await.unwrap().unwrap());
    }
    gate.open();
    assert!(got == body && response.rest().await.unwrap() == "end");
    let retry = stack.send(&request(&path)).await;
    retry.assert_problem(410, "response-not-kept");
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_client_that_does_not_read_its_stream_does_not_hold_back_the_record() {
    let edit = |config: Config| {
        (config
            .patient()
            .settings(json!({"max_response_size": "14MiB"})))
        .edit_listener("public", |it| {
            it["per_connection_buffer_limit_bytes"] = json!(32_768)
        })
    };
    let (stack, body) = (SHIPPED.start(edit).await, noise(12 << 20));
    for http2 in [false, true] {
        let path = unique("/op");
        stack.upstream.once(&path, events().chunk(body.clone()));
        let first = if http2 {
            request(&path).http2()
        } else {
            request(&path)
        };
        let unread = first.stream(stack.envoy.port).await;
        assert_replayed(&stack, &path, &body).await;
        assert!(unread.rest().await.unwrap() == body);
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn the_services_connections_are_shared_and_never_shielded() {
    let stack = WITHOUT_SOCKET
        .start(|config| config.patient().workers(1))
        .await;
    stack.upstream.handle(|_| events().chunk("one"));
    let mut client = Client::connect(stack.envoy.port).await;
    for number in 0..100 {
        let id = 2 * number + 1;
        client
            .send(&post(id, &format!("/op-{number}"), number % 3 > 0))
            .await;
        while client.next_before_end_of(id).await.is_some() {}
    }
    assert!(stack.envoy.stat("cluster.service.upstream_cx_total").await < 5);

    // With its reset dropped, a refused connection would time out instead.
    drop(stack.upstream);
    (stack.envoy)
        .wait_for_stat("cluster.service.upstream_cx_active", 0)
        .await;
    stack.envoy.send(&request("/down")).await.assert_fresh(503);
    assert_eq!(
        stack
            .envoy
            .stat("cluster.service.upstream_cx_connect_timeout")
            .await,
        0
    );
}

#[tokio::test]
#[ignore = "make test-native"]
async fn two_thousand_hang_ups_at_random_moments_leave_none_run_twice() {
    assert!(unknown_after_hang_ups(SHIPPED).await < HANG_UPS / 100);
}

#[tokio::test]
#[ignore = "make test-native"]
async fn nor_do_they_without_the_transport_socket() {
    // With no filter either, any stream can be lost, and a seventh of the others.
    let most = match has_socket_filters() {
        true => HANG_UPS / 100,
        false => HANG_UPS * 4 / 7,
    };
    assert!(unknown_after_hang_ups(WITHOUT_SOCKET).await < most);
}

async fn unknown_after_hang_ups(setup: Setup) -> usize {
    const CLIENTS: usize = 20;
    const STEP: Duration = Duration::from_millis(8);
    let stack = setup.start(|config| config.patient().workers(2)).await;
    stack
        .upstream
        .handle(|seen| match seen.target.starts_with("/stream") {
            true => (0..8).fold(events(), |reply, _| reply.delay(STEP).chunk("data")),
            false => Reply::status(200).delay(6 * STEP).body("data".repeat(8)),
        });
    // No client reads, so a close in a stream is a reset too.
    let ways = [&HIDDEN[..], &[Leaving::Http2TcpReset]].concat();
    let [unknown, unseen] = [0, 0].map(AtomicUsize::new);
    let client = async |number: usize| {
        for round in 0..HANG_UPS / CLIENTS {
            let (kind, how) = (
                ["stream", "whole"][round % 2],
                ways[(number + round) % ways.len()],
            );
            let path = format!("/{kind}-{number}-{round}");
            let moment = sleep(Duration::from_micros(fastrand::u64(..90_000)));
            let _socket = leave(&stack, &path, how, moment).await;
            let retry = request(&path).send_until_settled(stack.envoy.port).await;
            let runs = stack.upstream.runs(&path);
            if retry.status == 502 {
                assert!(runs <= 1, "{how:?} ran {runs} times");
                println!("unknown: {kind}, {how:?}, {runs} runs");
                unknown.fetch_add(1, Relaxed);
                unseen.fetch_add(1 - runs, Relaxed);
            } else {
                assert!(
                    retry.body == "data".repeat(8) && runs == 1,
                    "{how:?}: {retry:?}"
                );
            }
        }
    };
    join_all((0..CLIENTS).map(client)).await;
    let (unknown, unseen) = (unknown.into_inner(), unseen.into_inner());
    println!(
        "of {HANG_UPS} hang-ups, {unknown} are unknown, of which the service never saw {unseen}"
    );
    assert!(unseen < HANG_UPS / 200);
    unknown
}
