//! A running Envoy.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::config::loopback;
use super::{Config, Process, Request, Response, eventually, free_port, repo_path, wait_until};

static BINARY: LazyLock<PathBuf> =
    LazyLock::new(|| super::process::locate("scripts/envoy.sh", &["which"]));

/// What Envoy logs when the module or Envoy itself has crashed.
const CRASH_SIGNS: [&str; 5] = [
    "panicked at",
    "Function: proxy_",
    "Proxy-Wasm plugin in-VM backtrace",
    "Wasm VM failed",
    "Caught Segmentation",
];

pub struct Envoy {
    /// The first listener's port.
    pub port: u16,
    pub admin_port: u16,
    /// For `kill`, `pause`, `resume` and `rss`.
    pub process: Process,
    config: Config,
    listener_ports: Vec<(String, u16)>,
    dir: TempDir,
}

impl Envoy {
    pub fn binary() -> &'static Path {
        &BINARY
    }

    pub(super) fn spawn(mut config: Config) -> Envoy {
        assert!(
            repo_path("dist/idempotency.wasm").exists(),
            "run `make module` first"
        );
        let admin_port = free_port();
        config.bootstrap["admin"]["address"] = loopback(admin_port);
        let mut listener_ports = Vec::new();
        for listener in config.bootstrap["static_resources"]["listeners"]
            .as_array_mut()
            .unwrap()
        {
            if listener["address"]["socket_address"].is_object() {
                let port = free_port();
                listener["address"] = loopback(port);
                listener_ports.push((listener["name"].as_str().unwrap_or_default().into(), port));
            }
        }

        let dir = TempDir::new().unwrap();
        let mut command = Command::new(&*BINARY);
        command
            .current_dir(repo_path(""))
            .arg("--config-path")
            .arg(write_files(&config, dir.path()))
            .args([
                "--concurrency",
                &config.workers.to_string(),
                "--disable-hot-restart",
            ])
            .args(["--log-level", "warn", "--component-log-level", "wasm:info"])
            .args(["--file-flush-interval-msec", "100"])
            .args(&config.args)
            .envs(config.env.iter().cloned());
        let process = Process::spawn(command);
        Envoy {
            port: listener_ports[0].1,
            admin_port,
            process,
            config,
            listener_ports,
            dir,
        }
    }

    /// Waits until every worker serves. If Envoy exits first, the error is its log.
    pub async fn ready(&self) -> Result<(), String> {
        self.process.wait_for_port(self.port).await?;
        self.wait_for_stat("listener_manager.workers_started", 1)
            .await;
        // Listeners do not wait for a Redis Cluster's slots, and keyed requests need them.
        let clusters = self.config.bootstrap["static_resources"]["clusters"].as_array();
        let is_redis = |cluster: &&Value| cluster["cluster_type"]["name"] == "envoy.clusters.redis";
        for cluster in clusters.into_iter().flatten().filter(is_redis) {
            let name = cluster["name"].as_str().unwrap();
            eventually("the first look at the Redis Cluster", async || {
                let stats = self.stats().await;
                let count = |end| stats[&format!("cluster.{name}.{end}")];
                (count("membership_total") + count("update_failure") > 0).then_some(())
            })
            .await;
        }
        Ok(())
    }

    /// `kill -9` if it still runs, then a new process on the same ports.
    pub async fn restart(&mut self) {
        self.process.respawn();
        self.ready()
            .await
            .unwrap_or_else(|log| panic!("Envoy did not restart:\n{log}"));
    }

    /// Replaces the listeners of a [`Config::reloadable`] Envoy, and waits until the new ones
    /// serve. Envoy leaves alone a listener that `edit` does not change.
    pub async fn reload(&mut self, edit: impl FnOnce(Config) -> Config) {
        const ACCEPTED: &str = "listener_manager.lds.update_success";
        const REJECTED: &str = "listener_manager.lds.update_rejected";
        assert!(self.config.reloadable);
        let before = self.stats().await;
        self.config = edit(self.config.clone());
        write_files(&self.config, self.dir.path());
        eventually("the reload", async || {
            let now = self.stats().await;
            assert_eq!(
                now[REJECTED], before[REJECTED],
                "Envoy refused the new listeners"
            );
            let warming = now["listener_manager.total_listeners_warming"];
            (now[ACCEPTED] > before[ACCEPTED] && warming == 0).then_some(())
        })
        .await;
    }

    pub fn port_of(&self, listener: &str) -> u16 {
        self.listener_ports
            .iter()
            .find(|(name, _)| name == listener)
            .unwrap()
            .1
    }

    pub async fn send(&self, request: &Request) -> Response {
        request.send(self.port).await
    }

    /// Envoy's log and its access log.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// The first line of the log that holds `text`, once there is one.
    pub async fn wait_for_log(&self, text: &str) -> String {
        wait_until(&format!("{text:?} in the log"), || {
            self.log().contains(text)
        })
        .await;
        self.log()
            .lines()
            .find(|line| line.contains(text))
            .unwrap()
            .into()
    }

    /// The body of an admin page, such as `/stats/prometheus`.
    pub async fn admin(&self, path: &str) -> String {
        Request::get(path).send(self.admin_port).await.text()
    }

    /// Every counter and gauge.
    pub async fn stats(&self) -> BTreeMap<String, u64> {
        let page = self.admin("/stats").await;
        let pairs = page.lines().filter_map(|line| line.split_once(": "));
        pairs
            .filter_map(|(name, value)| Some((name.into(), value.parse().ok()?)))
            .collect()
    }

    /// A counter or gauge by its full name. It must exist.
    pub async fn stat(&self, name: &str) -> u64 {
        *self
            .stats()
            .await
            .get(name)
            .unwrap_or_else(|| panic!("there is no stat {name}"))
    }

    /// One of the filter's counters or gauges, such as `replayed`.
    pub async fn metric(&self, name: &str) -> u64 {
        self.stat(&format!("wasmcustom.idempotency.{name}")).await
    }

    pub async fn wait_for_stat(&self, name: &str, value: u64) {
        let reached = async || (self.stats().await.get(name) == Some(&value)).then_some(());
        eventually(&format!("{name} to be {value}"), reached).await;
    }

    pub async fn wait_for_metric(&self, name: &str, value: u64) {
        self.wait_for_stat(&format!("wasmcustom.idempotency.{name}"), value)
            .await;
    }

    /// Waits until the filter holds nothing.
    pub async fn wait_until_idle(&self) {
        for gauge in ["in_flight", "pending_writes", "bytes_held"] {
            self.wait_for_metric(gauge, 0).await;
        }
    }

    pub fn assert_no_crash(&self) {
        let log = self.log();
        // Envoy reports a plugin that refuses its settings as a failed VM.
        let crashed = log.lines().any(|line| {
            CRASH_SIGNS.iter().any(|sign| line.contains(sign))
                && !line.contains("Failed to configure")
        });
        assert!(!crashed, "the module or Envoy crashed:\n{log}");
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_no_crash();
        }
    }
}

/// Returns the path of the bootstrap file.
fn write_files(config: &Config, dir: &Path) -> PathBuf {
    let mut bootstrap = config.bootstrap.clone();
    if config.reloadable {
        let resources = bootstrap["static_resources"].as_object_mut().unwrap();
        let mut listeners = resources.remove("listeners").unwrap();
        for listener in listeners.as_array_mut().unwrap() {
            listener["@type"] = json!("type.googleapis.com/envoy.config.listener.v3.Listener");
        }
        let path = replace_file(dir, "listeners.json", &json!({"resources": listeners}));
        bootstrap["node"] = json!({"id": "test", "cluster": "test"});
        bootstrap["dynamic_resources"]["lds_config"] =
            json!({"path_config_source": {"path": path}});
    }
    replace_file(dir, "envoy.json", &bootstrap)
}

/// Envoy notices a file only when it is moved into place.
pub fn replace_file(dir: &Path, name: &str, content: &Value) -> PathBuf {
    let (draft, path) = (dir.join("draft"), dir.join(name));
    fs::write(&draft, content.to_string()).unwrap();
    fs::rename(draft, &path).unwrap();
    path
}
