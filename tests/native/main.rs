//! What only the native module has. `make test-native` runs these, and the other suites on it.

extern crate support;

mod adoption;
mod calls;
mod fleet;
mod frames;
mod hang_ups;
mod limits;
mod panics;
mod stores;

use support::{Config, Gate, Reply, Request, Setup, Stack, unique};

/// `envoy/native.yaml`, with its Redis.
const SHIPPED: Setup =
    Setup::REDIS.placed("native", |_| Config::shipped("envoy/native.yaml").native());

/// An operation that the service answers with `body` once the gate opens.
struct Slow {
    path: String,
    gate: Gate,
    body: Vec<u8>,
}

impl Slow {
    fn new(stack: &Stack, prefix: &str, size: usize) -> Slow {
        let (path, gate, body) = (
            unique(&format!("{prefix}/op")),
            Gate::default(),
            support::noise(size),
        );
        let reply = Reply::status(201).wait(&gate).body(body.clone());
        stack.upstream.once(&path, reply);
        Slow { path, gate, body }
    }

    fn request(&self) -> Request {
        Request::post(&self.path).key(&self.path).body("{}")
    }

    /// It is still running, and ends in a replay of its only run.
    async fn assert_survives(&self, stack: &Stack) {
        let retry = stack.send(&self.request()).await;
        retry.assert_problem(409, "in-progress");
        self.gate.open();
        let retry = self.request().send_until_settled(stack.envoy.port).await;
        assert!(retry.replayed() && retry.body == self.body, "{retry:?}");
        assert_eq!(stack.upstream.runs(&self.path), 1);
    }

    async fn assert_unknown(&self, stack: &Stack) {
        let retry = self.request().send_until_settled(stack.envoy.port).await;
        retry.assert_problem(502, "outcome-unknown");
        assert_eq!(stack.upstream.runs(&self.path), 1);
    }
}
