//! Signed and encrypted records. Each listener of an Envoy is one stage of `docs/protection.md`.

use serde_json::{Value, json};

use crate::site::{Site, with_listener};
use crate::support::{Config, Envoy, Reply, Request, Setup, Stack, unique};

const UNREADABLE: &str = "503 record-unreadable";
const CARD: &str = "4242-4242-4242-4242";

fn protection(mode: &str, keys: &[&str], accept_unprotected: bool) -> Value {
    let keys = keys
        .iter()
        .map(|id| json!({"id": id, "env": format!("KEY_{id}")}));
    json!({"mode": mode, "keys": Vec::from_iter(keys), "accept_unprotected": accept_unprotected})
}

fn configure(config: Config) -> Config {
    // None of these policies may turn an unreadable record into a second run.
    let lenient = json!({
        "fail_open": true, "on_unknown_outcome": "rerun", "on_oversized_response": "rerun",
    });
    let base = config
        .patient()
        .settings(lenient)
        .env("KEY_A", &"a1".repeat(32))
        .env("KEY_B", &format!("{}\n", "B2".repeat(32)));
    let wrong_secret = json!({"mode": "encrypt", "keys": [{"id": "A", "env": "KEY_B"}]});
    let stages = [
        ("plain", Value::Null),
        ("reads_a", protection("none", &["A"], false)),
        ("writes_a", protection("encrypt", &["A"], true)),
        ("encrypt", protection("encrypt", &["A"], false)),
        ("reads_b", protection("encrypt", &["A", "B"], false)),
        ("writes_b", protection("encrypt", &["B", "A"], false)),
        ("only_b", protection("encrypt", &["B"], false)),
        ("sign", protection("sign", &["A"], false)),
        ("wrong_secret", wrong_secret),
    ];
    stages.into_iter().fold(base.clone(), |config, stage| {
        with_listener(config, &base, stage.0, json!({"protection": stage.1}))
    })
}

/// A completed operation, and where Redis has it.
struct Stored {
    path: String,
    request: Request,
    key: String,
    value: Vec<u8>,
}

impl Stored {
    async fn by(stack: &Stack, stage: &str) -> Self {
        let site = Site::new(stack, stage, "");
        let (path, request) = site.operation();
        let reply = Reply::status(201).header("x-card", CARD).body(CARD);
        stack.upstream.on(&path, reply);
        assert_eq!(site.after(&request, &request).await, "replayed");
        let problem = site.send(&request.clone().body("changed")).await.json();
        let key = format!("idempotency:{}", problem["record"].as_str().unwrap());
        Self {
            value: stack.redis().command(&["GET", &key]),
            path,
            request,
            key,
        }
    }

    fn overwrite(&self, stack: &Stack, key: &str, value: &[u8]) {
        let set = [b"SET", key.as_bytes(), value, b"EX", b"600"];
        stack.redis().command::<()>(&set);
    }

    async fn retry(&self, stack: &Stack, stage: &str) -> String {
        let outcome = Site::new(stack, stage, "").outcome(&self.request).await;
        assert_eq!(stack.upstream.runs(&self.path), 1);
        outcome
    }

    fn shows(&self, text: &str) -> bool {
        memchr::memmem::find(&self.value, text.as_bytes()).is_some()
    }
}

#[tokio::test]
async fn only_encryption_hides_the_response() {
    let stack = Setup::REDIS.shared(configure).await;
    for (stage, visible) in [
        ("plain", true),
        ("reads_a", true),
        ("sign", true),
        ("encrypt", false),
    ] {
        let stored = Stored::by(&stack, stage).await;
        assert_eq!([stored.shows(CARD), stored.shows("x-card")], [visible; 2]);
    }
}

#[tokio::test]
async fn two_envoys_never_draw_the_same_nonce() {
    let stack = Setup::REDIS.start(|it| configure(it).workers(2)).await;
    let other = stack.config.start().await;
    for envoy in [&stack.envoy, &other].repeat(20) {
        let request = Request::post("/").key(unique("nonce"));
        request.send(envoy.port_of("encrypt")).await;
    }
    // The nonce follows the stamp, the mode, and the key's id with its length.
    let nonce = |key: &String| -> Vec<u8> { stack.redis().command(&["GETRANGE", key, "21", "44"]) };
    let nonces: std::collections::HashSet<_> = stack.redis().keys().iter().map(nonce).collect();
    assert_eq!(nonces.len(), 40);
}

#[tokio::test]
async fn a_record_with_any_byte_altered_or_cut_is_unreadable() {
    let stack = Setup::REDIS.shared(configure).await;
    for stage in ["encrypt", "sign"] {
        let stored = Stored::by(&stack, stage).await;
        let value = &stored.value;
        let with = |at: usize, byte| [&value[..at], &[byte], &value[at + 1..]].concat();
        let flipped = (0..value.len()).map(|at| with(at, value[at] ^ 1));
        // The second byte is the state. Released, unknown or not kept would each allow a run.
        let restated = b"FUNR".map(|state| with(1, state));
        let cut = [0, 1, 18, 19, value.len() - 1].map(|end| value[..end].to_vec());
        for altered in flipped.chain(restated).chain(cut) {
            stored.overwrite(&stack, &stored.key, &altered);
            assert_eq!(stored.retry(&stack, stage).await, UNREADABLE, "{altered:?}");
        }
        stored.overwrite(&stack, &stored.key, value);
        assert_eq!(stored.retry(&stack, stage).await, "replayed");
    }
}

#[tokio::test]
async fn a_record_copied_to_another_caller_is_unreadable() {
    let stack = Setup::REDIS.shared(configure).await;
    for (stage, expected) in [
        ("encrypt", UNREADABLE),
        ("sign", UNREADABLE),
        // Nothing ties a plain record to its id, but it names its credentials.
        ("plain", "422 caller-mismatch"),
    ] {
        let site = Site::new(&stack, stage, "");
        let stored = Stored::by(&stack, stage).await;
        let other = stored.request.clone().header("authorization", "eve");
        site.send(&other).await.assert_fresh(201);
        let problem = site.send(&other.clone().body("changed")).await.json();
        let key = format!("idempotency:{}", problem["record"].as_str().unwrap());
        stored.overwrite(&stack, &key, &stored.value);
        assert_eq!(site.outcome(&other).await, expected, "{stage}");
        assert_eq!(stack.upstream.runs(&stored.path), 2);
    }
}

#[tokio::test]
async fn a_record_is_read_only_with_its_key_or_with_leave_to_read_plain_ones() {
    let stack = Setup::REDIS.shared(configure).await;
    for (writer, reader, expected) in [
        ("plain", "encrypt", UNREADABLE),
        ("plain", "sign", UNREADABLE),
        ("plain", "writes_a", "replayed"),
        ("encrypt", "plain", UNREADABLE),
        ("encrypt", "only_b", UNREADABLE),
        ("sign", "only_b", UNREADABLE),
        ("encrypt", "wrong_secret", UNREADABLE),
        ("encrypt", "sign", "replayed"),
        ("sign", "encrypt", "replayed"),
    ] {
        let stored = Stored::by(&stack, writer).await;
        let outcome = stored.retry(&stack, reader).await;
        assert_eq!(outcome, expected, "from {writer} to {reader}");
        assert_eq!(stored.retry(&stack, writer).await, "replayed");
    }
}

/// Each Envoy runs an operation, and the other sees it running and then replays it.
async fn assert_fleet_agrees(stack: &Stack, envoys: [&Envoy; 2], live: &mut Vec<Request>) {
    for [owner, other] in [envoys, [envoys[1], envoys[0]]] {
        let mut site = Site::public(stack, "");
        site.port = owner.port;
        let (path, request) = site.operation();
        let (gate, first) = site.hold(&path, &request, 201).await;
        let busy = other.send(&request).await;
        busy.assert_problem(409, "in-progress");
        gate.open();
        first.response().await.assert_fresh(201);
        live.push(request);
        for request in &*live {
            assert!(owner.send(request).await.replayed());
            assert!(other.send(request).await.replayed());
        }
    }
}

#[tokio::test]
async fn a_fleet_turns_protection_on_and_rotates_with_live_records() {
    let edit = |config: Config| {
        let config = config.patient().reloadable().args(&["--drain-time-s", "1"]);
        config
            .env("KEY_A", &"a1".repeat(32))
            .env("KEY_B", &"b2".repeat(32))
    };
    let mut stack = Setup::REDIS.start(edit).await;
    let mut other = stack.config.start().await;
    let mut live = Vec::new();
    assert_fleet_agrees(&stack, [&stack.envoy, &other], &mut live).await;

    for (protection, ttl_passes_first) in [
        (protection("none", &["A"], false), false),
        (protection("encrypt", &["A"], true), false),
        (protection("encrypt", &["A"], false), true),
        (protection("encrypt", &["A", "B"], false), false),
        (protection("encrypt", &["B", "A"], false), false),
        (protection("encrypt", &["B"], false), true),
    ] {
        if ttl_passes_first {
            // Only the last two records were written with both Envoys on the stage before.
            live.drain(..live.len() - 2);
        }
        let next = |config: Config| config.settings(json!({"protection": protection}));
        stack.envoy.reload(next).await;
        assert_fleet_agrees(&stack, [&stack.envoy, &other], &mut live).await;
        other.reload(next).await;
        assert_fleet_agrees(&stack, [&stack.envoy, &other], &mut live).await;
    }
    assert_eq!(stack.upstream.total(), 26);
}

#[tokio::test]
async fn a_missing_or_malformed_key_stops_the_plugin_and_stays_out_of_the_log() {
    let settings = json!({"protection": protection("encrypt", &["A", "B"], false)});
    let config = Config::shipped("envoy/envoy.yaml").settings(settings);
    let config = config.own_process().env("KEY_A", &"a1".repeat(32));
    for (config, fault) in [
        (
            // Only a VM must be given its variables.
            match crate::support::is_native() {
                true => config.clone(),
                false => config.clone().process_env("KEY_B", &"b2".repeat(32)),
            },
            "is not set",
        ),
        (
            config.clone().env("KEY_B", &"b2".repeat(31)),
            "64 hex digits",
        ),
        (
            config.env("KEY_B", &("b2".repeat(31) + "zz")),
            "64 hex digits",
        ),
    ] {
        let log = config.try_start().await.err().expect("Envoy started");
        let named = |line: &str| line.contains("protection.keys[1].env") && line.contains(fault);
        assert!(log.lines().any(named), "{log}");
        assert!(!log.contains("a1a1a1") && !log.contains("b2b2b2"), "{log}");
    }
}
