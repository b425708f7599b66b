//! The stack that the core suite shares: default policy, and a path prefix for each other one.

use std::time::Duration;

use serde_json::json;

use crate::{Config, Gate, Pending, Reply, Request, Setup, Shared, Stack, unique};

pub const SHORT_LEASE: Duration = Duration::from_secs(2);
pub const SHORT_TTL: Duration = Duration::from_secs(3);
pub const SMALL_SIZE: usize = 1024;
pub const DEFAULT_SIZE: usize = 1024 * 1024;

pub async fn stack(setup: Setup) -> Shared {
    setup.shared(configure).await
}

fn configure(config: Config) -> Config {
    config.patient().settings(json!({"routes": [
        {"match": {"path": "/short-lease/{id}"}, "lease": SHORT_LEASE.as_secs()},
        {"match": {"path": "/short-ttl/{id}"}, "ttl": SHORT_TTL.as_secs()},
        {"match": {"path": "/short-body-timeout/{id}"}, "body_timeout": "1s"},
        {"match": {"path": "/required/{id}"}, "require_key": true},
        {"match": {"path": "/small/{id}"}, "max_request_size": SMALL_SIZE, "max_response_size": "1KiB"},
    ]}))
}

/// A new path under `prefix`, and a POST to it that has the path as its key.
pub fn operation(prefix: &str) -> (String, Request) {
    let path = unique(&format!("{prefix}/op"));
    let request = Request::post(&path).key(&path).body(r#"{"amount":2000}"#);
    (path, request)
}

/// Sends `request` and waits until it runs. The service answers 201 `paid` once the gate opens.
pub async fn begin_held(stack: &Stack, path: &str, request: &Request) -> (Pending, Gate) {
    let gate = Gate::default();
    stack
        .upstream
        .on(path, Reply::status(201).wait(&gate).body("paid"));
    let pending = request.begin(stack.envoy.port);
    stack.upstream.wait_for(path, 1).await;
    (pending, gate)
}
