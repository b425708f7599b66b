//! What only the native module has. `make test-native` runs these, and the other suites on it.

extern crate support;

mod adoption;
mod calls;
mod fleet;
mod frames;
mod hang_ups;
mod limits;
mod memory;
mod odd_clients;
mod panics;
mod stores;
mod streams;

use support::{Config, Gate, Reply, Request, Setup, Stack, unique};

/// `envoy/native.yaml`, with its Redis.
const SHIPPED: Setup =
    Setup::REDIS.placed("native", |_| Config::shipped("envoy/native.yaml").native());

/// The guard as it is on a listener with TLS, which cannot have its transport socket.
const WITHOUT_SOCKET: Setup = Setup::REDIS.placed("native, without its socket", |_| {
    let config = Config::shipped("envoy/native.yaml").native();
    config.edit_listener("public", |listener| {
        listener["filter_chains"][0]["transport_socket"].take();
    })
});

/// Whether the kernel lets this process, and so its Envoy, filter a TCP socket. If not, only the
/// transport socket can hide a TCP reset from a connection that is being read.
fn has_socket_filters() -> bool {
    use std::os::fd::AsRawFd;
    let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut keep_all = libc::sock_filter {
        code: 6,
        jt: 0,
        jf: 0,
        k: u32::MAX,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &raw mut keep_all,
    };
    let (value, size) = ((&raw const program).cast(), size_of_val(&program) as u32);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    // SAFETY: the socket is open, and the program outlives the call.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) == 0 }
}

/// Returns once the store takes new keys, for a test whose timeouts are shorter than its first wait.
async fn warm_up(stack: &Stack) {
    let request = Request::post("/warm").key("warm");
    let has_run = async || (stack.send(&request).await.status == 201).then_some(());
    support::eventually("the store to take new keys", has_run).await;
}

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
