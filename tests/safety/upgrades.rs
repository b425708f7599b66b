//! A keyed POST that asks for another protocol. Envoy never ends such a request's body.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::support::{Config, PATIENCE, Raw, Response, Setup, Stack, free_port, unique};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: echo";
const BODIES: [&str; 2] = ["", "{}"];

/// The header lines and the body of an upgrade.
fn upgrade(path: &str, key: Option<&str>, body: &str) -> String {
    let mut text = format!("POST {path} HTTP/1.1\r\nHost: api.test\r\n{UPGRADE}\r\n");
    if let Some(key) = key {
        text += &format!("Idempotency-Key: {key}\r\n");
    }
    if !body.is_empty() {
        text += &format!("Content-Length: {}\r\n", body.len());
    }
    text + "\r\n" + body
}

async fn answer_to(stack: &Stack, request: &str) -> Response {
    let mut client = Raw::connect(stack.envoy.port).await;
    client.write(request).await;
    client.response().await
}

/// One end of a tunnel.
struct End(BufReader<TcpStream>);

impl End {
    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    async fn head(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).await.unwrap(), 0, "{head}");
        }
        head
    }

    async fn expect(&mut self, text: &str) {
        let mut got = vec![0; text.len()];
        self.0.read_exact(&mut got).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&got), text);
    }
}

/// Plays both the client and the service, and then hangs up.
async fn use_tunnel(port: u16, service: &TcpListener, request: &str, body: &str) {
    let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let mut client = End(BufReader::new(socket));
    client.send(request).await;
    let mut service = End(BufReader::new(service.accept().await.unwrap().0));
    service.head().await;
    let switch = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n\r\n");
    service.send(&switch).await;
    let head = client.head().await;
    assert!(head.starts_with("HTTP/1.1 101"), "{head}");
    // Envoy may hold the body back until the switch.
    service.expect(body).await;
    for _ in 0..2 {
        client.send("ping").await;
        service.expect("ping").await;
        service.send("pong").await;
        client.expect("pong").await;
    }
}

/// Answers 201 without waiting for a body.
async fn ignore_upgrade(service: &TcpListener) -> End {
    let mut service = End(BufReader::new(service.accept().await.unwrap().0));
    service.head().await;
    let created = "HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: 4\r\n\r\npaid";
    service.send(created).await;
    service
}

async fn start() -> (Stack, TcpListener) {
    let service = TcpListener::bind(("127.0.0.1", free_port())).await.unwrap();
    let port = service.local_addr().unwrap().port();
    let allow =
        |manager: &mut Value| manager["upgrade_configs"] = json!([{"upgrade_type": "echo"}]);
    let route = json!({"match": {"prefix": "/echo"}, "route": {"cluster": "echo"}});
    let edit = |config: Config| config.edit_http(allow).cluster("echo", port).route(route);
    (Setup::MEMORY.start(edit).await, service)
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn a_keyed_upgrade_gets_its_tunnel_once() {
    let (stack, service) = start().await;
    for body in BODIES {
        let path = unique("/echo");
        let keyed = upgrade(&path, Some(&path), body);
        for request in [&upgrade(&path, None, body), &keyed] {
            let tunnel = use_tunnel(stack.envoy.port, &service, request, body);
            let used = timeout(PATIENCE, tunnel).await;
            assert!(used.is_ok(), "no tunnel for {request:?}");
        }
        let retry = answer_to(&stack, &keyed).await;
        retry.assert_problem(410, "response-not-kept");
    }
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn the_answer_of_a_service_that_ignores_the_upgrade_is_replayed() {
    let (stack, service) = start().await;
    let run = async |request: &str| {
        let ignored = timeout(PATIENCE, ignore_upgrade(&service));
        let (response, _) = tokio::join!(answer_to(&stack, request), ignored);
        assert_eq!(response.assert_fresh(201).text(), "paid");
        response
    };
    for body in BODIES {
        let path = unique("/echo");
        run(&upgrade(&path, None, body)).await;
        let keyed = upgrade(&path, Some(&path), body);
        let first = run(&keyed).await;
        answer_to(&stack, &keyed).await.assert_replay_of(&first);
    }
}
