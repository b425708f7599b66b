//! A request that the service holds while a fault strikes.

use std::time::Duration;

use serde_json::json;

use crate::standard::operation;
use crate::{Config, Envoy, Gate, Pending, Reply, Request, Response, Stack, eventually};

pub const LEASE: Duration = Duration::from_secs(2);

/// A path prefix for each way of forwarding.
pub const MODES: [&str; 2] = ["/detached", "/inline"];

pub fn with_routes(config: Config) -> Config {
    config.settings(json!({"routes": [
        {"match": {"path": "/inline/{id}"}, "forward": null},
        {"match": {"path": "/rerun/{id}"}, "on_unknown_outcome": "rerun"},
        {"match": {"path": "/wait/{id}"}, "on_concurrent": "wait", "max_wait": "60s"},
    ]}))
}

pub fn with_short_lease(config: Config) -> Config {
    with_routes(config.patient()).settings(json!({"lease": LEASE.as_secs()}))
}

pub struct Held {
    pub path: String,
    pub request: Request,
    pub gate: Gate,
    client: Option<Pending>,
}

impl Held {
    /// Returns once the service has the request. Its answer will be 201 with the path as its body.
    pub async fn start(stack: &Stack, prefix: &str) -> Held {
        let (path, request) = operation(prefix);
        let gate = Gate::default();
        let reply = Reply::status(201).wait(&gate).body(path.clone());
        stack.upstream.once(&path, reply);
        let client = Some(request.begin(stack.envoy.port));
        stack.upstream.wait_for(&path, 1).await;
        Held {
            path,
            request,
            gate,
            client,
        }
    }

    pub async fn in_each_mode(stack: &Stack) -> [Held; 2] {
        [
            Held::start(stack, MODES[0]).await,
            Held::start(stack, MODES[1]).await,
        ]
    }

    pub fn client(&mut self) -> Pending {
        self.client.take().unwrap()
    }

    /// Lets the service answer, and asserts that the first caller gets that answer.
    pub async fn finish(&mut self) -> Response {
        self.gate.open();
        let response = self.client().response().await;
        assert_eq!(response.assert_fresh(201).text(), self.path);
        response
    }

    pub async fn assert_in_progress(&self, envoy: &Envoy) {
        let retry = envoy.send(&self.request).await;
        retry.assert_problem(409, "in-progress");
    }

    /// Asserts that retries end in a replay of the only run.
    pub async fn assert_stored(&self, stack: &Stack) {
        let retry = when_served(&stack.envoy, &self.request).await;
        assert!(retry.replayed(), "{}: {retry:?}", self.path);
        assert_eq!((retry.status, retry.text()), (201, self.path.clone()));
        assert_eq!(stack.upstream.runs(&self.path), 1);
    }
}

/// Retries as a client should, for as long as the answer has `Retry-After`.
pub async fn when_served(envoy: &Envoy, request: &Request) -> Response {
    eventually("a final answer", async || {
        Some(envoy.send(request).await).filter(|response| response.header("retry-after").is_none())
    })
    .await
}
