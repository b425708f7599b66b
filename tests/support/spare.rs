//! Envoy processes that serve one test after another, when `REUSE_ENVOY` is 1.
//!
//! Nearly all of an Envoy's start is V8 compiling the module. A spare keeps the compiled code, and
//! takes each test's listeners and clusters from files. VMs, stats and the log start anew.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::config::{configuration, push};
use super::server::Server;
use super::{Config, MODULE, POLL_INTERVAL, Request, eventually};

static IDLE: Mutex<Vec<Spare>> = Mutex::new(Vec::new());
const MAX_IDLE: usize = 8;
/// A process that takes longer to shed its last test is replaced.
const TIME_TO_EMPTY: Duration = Duration::from_secs(3);
const VMS: &str = "wasm.envoy.wasm.runtime.v8.active";

pub(super) struct Spare {
    pub server: Arc<Server>,
    /// All that only a new process can change.
    kind: Value,
    vms_when_empty: u64,
}

impl Spare {
    /// An empty Envoy that can run `config`, unless that needs a process of its own.
    pub async fn take(config: &Config) -> Option<Spare> {
        let is_fixed = config.own_process
            || config.native
            || config.reloadable
            || !config.args.is_empty()
            || config.bootstrap["dynamic_resources"].is_object();
        if is_fixed || std::env::var("REUSE_ENVOY").as_deref() != Ok("1") {
            return None;
        }
        let bare = without_resources(config);
        let kind = json!([bare.bootstrap, bare.workers, bare.env]);
        let spare = loop {
            match take_idle(&kind) {
                Some(spare) if spare.empties().await => break spare,
                Some(_) => {}
                None => break Spare::start(bare, kind).await,
            }
        };
        let reset = Request::post("/reset_counters");
        assert_eq!(reset.send(spare.server.admin_port).await.status, 200);
        spare.server.process.hand_over();
        Some(spare)
    }

    /// Serves the clusters and listeners of `config`. If Envoy refuses one, the error is its log.
    pub async fn load(&self, config: &Config) -> Result<(), String> {
        let [clusters, listeners] = ["clusters", "listeners"].map(|name| {
            let list = config.bootstrap["static_resources"][name].as_array();
            list.cloned().unwrap_or_default()
        });
        self.server.files.publish_clusters(&clusters);
        self.accepted("cluster_manager.active_clusters", clusters.len())
            .await?;
        self.server.files.publish_listeners(&listeners);
        let on_workers = listeners.len() * config.workers;
        self.accepted("listener_manager.listener_create_success", on_workers)
            .await
    }

    pub fn give_back(self) {
        if self.server.process.exit_status().is_some() {
            return;
        }
        self.server.process.resume();
        self.server.files.publish_listeners(&[]);
        self.server.files.publish_clusters(&[]);
        let mut idle = IDLE.lock().unwrap();
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push(self);
    }

    pub fn stop_all() {
        IDLE.lock().unwrap().clear();
    }

    async fn start(bare: Config, kind: Value) -> Spare {
        super::setup::clean_up_at_exit();
        let server = Server::spawn(&bare, |files| {
            let mut bootstrap = bare.bootstrap.clone();
            push(&mut bootstrap["bootstrap_extensions"], keeper());
            bootstrap["dynamic_resources"] = json!({
                "cds_config": files.publish_clusters(&[]),
                "lds_config": files.publish_listeners(&[]),
            });
            bootstrap
        });
        let started = server.process.wait_for_port(server.admin_port).await;
        started.unwrap_or_else(|log| panic!("a spare Envoy did not start:\n{log}"));
        let stats = eventually("a spare Envoy's workers", async || {
            Some(server.stats().await)
                .filter(|stats| stats["listener_manager.workers_started"] == 1)
        });
        Spare {
            vms_when_empty: stats.await[VMS],
            server: Arc::new(server),
            kind,
        }
    }

    async fn accepted(&self, stat: &str, count: usize) -> Result<(), String> {
        eventually(&format!("{stat} to be {count}"), async || {
            let Some(stats) = self.server.try_stats().await else {
                return Some(Err(self.server.process.log()));
            };
            let rejected = stats["cluster_manager.cds.update_rejected"]
                + stats["listener_manager.lds.update_rejected"];
            match rejected {
                0 => (stats[stat] == count as u64).then_some(Ok(())),
                _ => Some(Err(self.server.process.log())),
            }
        })
        .await
    }

    async fn empties(&self) -> bool {
        let deadline = Instant::now() + TIME_TO_EMPTY;
        while let Some(stats) = self.server.try_stats().await {
            if self.is_empty(&stats) {
                return true;
            }
            if Instant::now() > deadline {
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        false
    }

    /// The memory store goes with the last VM that used it.
    fn is_empty(&self, stats: &BTreeMap<String, u64>) -> bool {
        let is_left_over = |name: &String| {
            let scopes = ["cluster.", "listener.", "redis.", "wasmcustom."];
            scopes.iter().any(|scope| name.starts_with(scope))
                && !name.starts_with("listener.admin.")
        };
        stats[VMS] == self.vms_when_empty
            && stats["filesystem.write_total_buffered"] == 0
            && !stats.keys().any(is_left_over)
    }
}

fn take_idle(kind: &Value) -> Option<Spare> {
    let mut idle = IDLE.lock().unwrap();
    let position = idle.iter().position(|spare| spare.kind == *kind)?;
    Some(idle.remove(position))
}

fn without_resources(config: &Config) -> Config {
    let bare = config.clone().edit(|root| {
        let resources = root["static_resources"].as_object_mut().unwrap();
        resources.remove("clusters");
        resources.remove("listeners");
    });
    bare.args(&["--drain-time-s", "0"])
}

/// V8 shares the code of equal modules for as long as one VM has it.
fn keeper() -> Value {
    json!({"name": "envoy.bootstrap.wasm", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.wasm.v3.WasmService",
        "singleton": true,
        "config": {
            "vm_config": {
                "vm_id": "keeper",
                "runtime": "envoy.wasm.runtime.v8",
                "code": {"local": {"filename": MODULE}},
            },
            "configuration": configuration(r#"{"role": "bridge"}"#),
        },
    }})
}
