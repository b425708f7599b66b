//! Real Envoy, real Redis and a scripted service on free loopback ports.
//!
//! Everything works under a plain `#[tokio::test]` and stops when it is dropped.
//!
//! ```ignore
//! let stack = Setup::REDIS.start(|config| config.settings(json!({"lease": "1s"}))).await;
//! let gate = Gate::default();
//! stack.upstream.on("/pay", Reply::status(201).wait(&gate).body("paid"));
//! let request = Request::post("/pay").key("k").body("{}");
//! let first = request.begin(stack.envoy.port);
//! stack.upstream.wait_for("/pay", 1).await;
//! stack.send(&request).await.assert_problem(409, "in-progress");
//! gate.open();
//! let first = first.response().await;
//! stack.send(&request).await.assert_replay_of(&first);
//! assert_eq!(stack.upstream.runs("/pay"), 1);
//! ```
//!
//! | Part | Job |
//! |---|---|
//! | [`Setup`], [`Stack`], [`suite!`] | a service, a store and an Envoy together; one suite over many setups |
//! | [`macro@tag`] | which `make` targets run a test |
//! | [`Config`] | a shipped or given Envoy config, and edits to it; [`Config::released_module`] |
//! | [`Envoy`] | its log, stats, reloads and restarts; fails the test if the VM crashed |
//! | [`Redis`] | one server or a cluster, with commands and key listing |
//! | [`Istio`] | the Istio manifests as Envoy config |
//! | [`FaultProxy`] | late, lost or refused traffic in front of a server |
//! | [`Upstream`], [`Reply`], [`Gate`] | the service: counts a run when the headers arrive |
//! | [`Request`], [`Response`], [`Connection`], [`Raw`] | clients |
//! | [`standard`], [`held`], [`traffic`] | the usual stack; a request held at the service; retrying clients |
//! | [`Process`], [`free_port`], [`eventually`] | any other server: signals, memory, ports, waiting |
//!
//! A new Envoy process costs a second or two of CPU, so `make test` passes processes from test to
//! test (`spare.rs`). A restart, a reloadable config, and new arguments, variables or bootstrap
//! settings each still cost one.

mod client;
mod config;
mod credentials;
mod envoy;
mod fault_proxy;
pub mod grpc;
pub mod held;
mod istio;
mod native;
mod ports;
mod process;
mod raw;
mod reader;
mod redis;
mod release;
mod replicated;
mod reply;
mod response;
mod server;
mod setup;
mod spare;
pub mod standard;
pub mod traffic;
mod upstream;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use support_tag::tag;

pub use self::client::{Connection, Pending, Request};
pub use self::config::Config;
pub use self::credentials::{bearer_token, issue_certificate, random_uuid};
pub use self::envoy::Envoy;
pub use self::fault_proxy::{Fault, FaultProxy};
pub use self::istio::Istio;
pub use self::native::{NATIVE_MODULE, is_native};
pub use self::ports::{free_port, free_ports, is_listening};
pub use self::process::{Process, locate, succeed};
pub use self::raw::Raw;
pub use self::redis::{Node, Redis, RedisOptions};
pub use self::release::released_file;
pub use self::replicated::{PRIMARY_NAME, Replicated, Sentinel, Topology};
pub use self::reply::{Gate, Reply};
pub use self::response::Response;
pub use self::server::replace_file;
pub use self::setup::{Setup, Shared, Stack, Store};
pub use self::upstream::{Seen, Upstream};

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The built module, relative to the repository's root.
pub const MODULE: &str = "dist/idempotency.wasm";

/// How long to wait for something that must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A path relative to the repository's root.
pub fn repo_path(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    root.unwrap().join(path)
}

/// `prefix` with a suffix that no other call gives, for keys and paths.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Bytes of every value, in which a lost, repeated or moved piece shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Polls until `probe` gives a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Polls until `condition` holds. Unlike [`eventually`], it can be used in a spawned task.
pub async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs the in-process servers, so that they outlive one test's runtime and never wait for it.
static SERVERS: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// A task that ends when this is dropped.
struct Task<T = ()>(tokio::task::JoinHandle<T>);

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Serves each connection to `port` until the returned task is dropped, which closes them all.
fn serve<F>(port: u16, handle: impl Fn(tokio::net::TcpStream) -> F + Send + 'static) -> Task
where
    F: Future<Output = ()> + Send + 'static,
{
    let _runtime = SERVERS.enter();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    Task(SERVERS.spawn(async move {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            socket.set_nodelay(true).ok();
            connections.spawn(handle(socket));
            while connections.try_join_next().is_some() {}
        }
    }))
}
