//! The guard: a request survives each way in which its client can leave.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::sleep;

use crate::frames::{Client, GOAWAY, PING, cancel, frame, post};
use crate::support::{Config, Reply, Setup, Stack, issue_certificate};
use crate::{SHIPPED, Slow, WITHOUT_SOCKET, has_socket_filters};

/// Time for Envoy to act on a hang-up, if it is going to.
pub const NOTICE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaving {
    Close,
    TcpReset,
    Http2Cancel,
    Http2Close,
    Http2CancelAndClose,
    Http2GoAway,
    Http2TcpReset,
}

/// The ways that the guard hides on any listener.
pub const HIDDEN: [Leaving; 6] = {
    use Leaving::*;
    [
        Close,
        TcpReset,
        Http2Cancel,
        Http2Close,
        Http2CancelAndClose,
        Http2GoAway,
    ]
};

/// Sends the request, and leaves when `moment` ends. Returns the socket, if it stays open.
pub async fn leave(
    stack: &Stack,
    path: &str,
    how: Leaving,
    moment: impl Future<Output = ()>,
) -> Option<TcpStream> {
    let mut socket = if matches!(how, Leaving::Close | Leaving::TcpReset) {
        let mut socket = TcpStream::connect(("127.0.0.1", stack.envoy.port))
            .await
            .unwrap();
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: api.test\r\nidempotency-key: {path}\r\ncontent-length: 2\r\n\r\n{{}}"
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    } else {
        let mut client = Client::connect(stack.envoy.port).await;
        client.send(&post(1, path, true)).await;
        client.0
    };
    moment.await;
    let farewell = match how {
        Leaving::Http2Cancel | Leaving::Http2CancelAndClose => cancel(1),
        Leaving::Http2GoAway => frame(GOAWAY, 0, 0, &[0; 8]),
        _ => Vec::new(),
    };
    socket.write_all(&farewell).await.unwrap();
    if matches!(how, Leaving::TcpReset | Leaving::Http2TcpReset) {
        socket.set_zero_linger().unwrap();
    }
    (how == Leaving::Http2Cancel).then_some(socket)
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_request_survives_each_kind_of_hang_up_whatever_its_responses_size() {
    let all = [&HIDDEN[..], &[Leaving::Http2TcpReset]].concat();
    tokio::join!(survive(SHIPPED, &all), survive(WITHOUT_SOCKET, &HIDDEN));
}

async fn survive(setup: Setup, ways: &[Leaving]) {
    let stack = setup.start(Config::patient).await;
    for (how, size) in ways.iter().flat_map(|how| [(*how, 10), (*how, 900_000)]) {
        println!("{how:?}, {size} bytes");
        let slow = Slow::new(&stack, "", size);
        let _socket = leave(
            &stack,
            &slow.path,
            how,
            stack.upstream.wait_for(&slow.path, 1),
        )
        .await;
        sleep(NOTICE).await;
        slow.assert_survives(&stack).await;
    }
    stack.envoy.wait_until_idle().await;
    (stack.envoy)
        .wait_for_stat("http.public.downstream_cx_active", 0)
        .await;
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_hang_up_at_any_moment_ends_in_one_run() {
    let stack = SHIPPED.start(|config| config.patient().workers(2)).await;
    stack.upstream.handle(|_| {
        Reply::status(201)
            .delay(Duration::from_millis(40))
            .body("paid")
    });
    let client = async |number: usize| {
        for round in 0..30 {
            let (path, how) = (
                format!("/op-{number}-{round}"),
                HIDDEN[(number + round) % HIDDEN.len()],
            );
            let moment = sleep(Duration::from_micros(fastrand::u64(..60_000)));
            let _socket = leave(&stack, &path, how, moment).await;
            let retry = crate::Request::post(&path).key(&path).body("{}");
            let retry = retry.send_until_settled(stack.envoy.port).await;
            assert_eq!(
                (retry.status, stack.upstream.runs(&path)),
                (201, 1),
                "{how:?}: {retry:?}"
            );
        }
    };
    join_all((0..16).map(client)).await;
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_request_over_tls_survives_curls_timeout() {
    let dir = TempDir::new().unwrap();
    issue_certificate(dir.path(), "ca", "DNS:api.test");
    let file = |name: &str| json!({"filename": dir.path().join(name)});
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "common_tls_context": {
            "alpn_protocols": ["h2", "http/1.1"],
            "tls_certificates": [{"certificate_chain": file("ca.pem"), "private_key": file("ca.key")}],
        },
    }});
    let with_tls = |root: &mut serde_json::Value| {
        let listeners = root["static_resources"]["listeners"]
            .as_array_mut()
            .unwrap();
        let secure = listeners.push_mut(listeners[0].clone());
        secure["name"] = json!("secure");
        secure["filter_chains"][0]["transport_socket"] = tls;
    };
    let stack = SHIPPED
        .start(|config| config.patient().edit(with_tls))
        .await;
    crate::warm_up(&stack).await;
    for version in ["--http1.1", "--http2"] {
        let slow = Slow::new(&stack, "", 100_000);
        let url = format!(
            "https://127.0.0.1:{}{}",
            stack.envoy.port_of("secure"),
            slow.path
        );
        let mut curl = Command::new("curl");
        curl.args([
            version,
            "-sk",
            "--noproxy",
            "*",
            "--max-time",
            "2",
            "-d",
            "{}",
            &url,
        ]);
        curl.args([
            "-H",
            "Host: api.test",
            "-H",
            &format!("Idempotency-Key: {}", slow.path),
        ]);
        assert_eq!(
            curl.status().await.unwrap().code(),
            Some(28),
            "curl's timeout"
        );
        sleep(NOTICE).await;
        slow.assert_survives(&stack).await;
    }
}

#[tokio::test]
#[ignore = "make test-native"]
async fn an_answer_to_a_client_that_has_left_does_not_end_its_request() {
    let stack = SHIPPED.start(Config::patient).await;
    let slow = Slow::new(&stack, "", 10);
    let mut client = Client::connect(stack.envoy.port).await;
    client.send(&post(1, &slow.path, true)).await;
    stack.upstream.wait_for(&slow.path, 1).await;
    // So that Envoy reads the ping and the close together.
    stack.envoy.process.pause();
    client.send(&frame(PING, 0, 0, &[0; 8])).await;
    drop(client);
    stack.envoy.process.resume();
    sleep(NOTICE).await;
    slow.assert_survives(&stack).await;
}

/// With no transport socket the kernel must hide it, since Envoy closes such a connection before any filter hears of it.
#[tokio::test]
#[ignore = "make test-native"]
async fn a_tcp_reset_under_http2_is_hidden_and_its_connection_closes_afterwards() {
    let stack = WITHOUT_SOCKET.start(Config::patient).await;
    for cancels_first in [false, true] {
        let slow = Slow::new(&stack, "", 10);
        let mut client = Client::connect(stack.envoy.port).await;
        client.send(&post(1, &slow.path, true)).await;
        stack.upstream.wait_for(&slow.path, 1).await;
        if cancels_first {
            client.send(&cancel(1)).await;
            client.sync().await;
        }
        client.0.set_zero_linger().unwrap();
        drop(client);
        sleep(NOTICE).await;
        if has_socket_filters() {
            slow.assert_survives(&stack).await;
        } else {
            slow.assert_unknown(&stack).await;
            stack.envoy.wait_for_log("CAP_NET_ADMIN").await;
        }
    }
    (stack.envoy)
        .wait_for_stat("http.public.downstream_cx_active", 0)
        .await;
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_hang_up_with_no_guard_is_unknown_until_the_lookup_settles_it() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}"});
    let settings =
        json!({"guard": false, "routes": [{"match": {"path": "/asks/{id}"}, "lookup": lookup}]});
    let stack = SHIPPED
        .start(|config| config.patient().settings(settings))
        .await;
    let [plain, asks] = ["", "/asks"].map(|prefix| Slow::new(&stack, prefix, 10));
    for slow in [&plain, &asks] {
        let started = stack.upstream.wait_for(&slow.path, 1);
        leave(&stack, &slow.path, Leaving::Http2TcpReset, started).await;
    }
    plain.assert_unknown(&stack).await;

    let run = stack.upstream.seen(&asks.path)[0]
        .header("idempotency-run")
        .unwrap()
        .to_owned();
    let completed = Reply::status(201)
        .header("idempotency-outcome", "completed")
        .body("paid");
    stack.upstream.on(&format!("/outcomes/{run}"), completed);
    let retry = asks.request().send_until_settled(stack.envoy.port).await;
    assert!(retry.replayed() && retry.body == "paid", "{retry:?}");
    assert_eq!(stack.upstream.runs(&asks.path), 1);
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_missing_guard_is_logged_and_a_hang_up_is_then_unknown() {
    let remove = |listener: &mut serde_json::Value| {
        listener["filter_chains"][0]["filters"]
            .as_array_mut()
            .unwrap()
            .remove(0);
    };
    let stack = SHIPPED
        .start(|config| config.patient().edit_listener("public", remove))
        .await;
    let slow = Slow::new(&stack, "", 10);
    leave(
        &stack,
        &slow.path,
        Leaving::Close,
        stack.upstream.wait_for(&slow.path, 1),
    )
    .await;
    slow.assert_unknown(&stack).await;
    stack.envoy.wait_for_log("no guard").await;
}
