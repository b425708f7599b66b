//! A running Envoy.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::config::loopback;
use super::server::{BINARY, Files, Server};
use super::spare::Spare;
use super::{Config, Request, Response, eventually, free_port, wait_until};

/// What Envoy logs when the module or Envoy itself has crashed.
const CRASH_SIGNS: [&str; 6] = [
    "panicked at",
    "envoy bug failure",
    "Function: proxy_",
    "Proxy-Wasm plugin in-VM backtrace",
    "Wasm VM failed",
    "Caught Segmentation",
];

pub struct Envoy {
    /// The first listener's port.
    pub port: u16,
    config: Config,
    listener_ports: Vec<(String, u16)>,
    server: Arc<Server>,
    /// Present if `server` goes on to another test.
    spare: Option<Spare>,
}

impl Deref for Envoy {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Envoy {
    pub fn binary() -> &'static Path {
        &BINARY
    }

    pub(super) async fn start(mut config: Config) -> Result<Envoy, String> {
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

        let spare = Spare::take(&config).await;
        let server = match &spare {
            Some(spare) => spare.server.clone(),
            None => Arc::new(Server::spawn(&config, |files| bootstrap(&config, files))),
        };
        let envoy = Envoy {
            port: listener_ports[0].1,
            config,
            listener_ports,
            server,
            spare,
        };
        if let Some(spare) = &envoy.spare {
            spare.load(&envoy.config).await?;
        }
        envoy.ready().await?;
        Ok(envoy)
    }

    /// Waits until every worker serves. If Envoy exits first, the error is its log.
    pub async fn ready(&self) -> Result<(), String> {
        self.process.wait_for_port(self.port).await?;
        self.wait_for_stat("listener_manager.workers_started", 1)
            .await;
        Ok(())
    }

    /// `kill -9` if it still runs, then a new process on the same ports.
    pub async fn restart(&mut self) {
        self.spare = None;
        let bootstrap = bootstrap(&self.config, &self.files);
        self.files.write_bootstrap(bootstrap, self.admin_port);
        Arc::get_mut(&mut self.server).unwrap().process.respawn();
        self.ready()
            .await
            .unwrap_or_else(|log| panic!("Envoy did not restart:\n{log}"));
    }

    /// The same, with another config.
    pub async fn restart_with(&mut self, edit: impl FnOnce(Config) -> Config) {
        self.config = edit(self.config.clone());
        self.restart().await;
    }

    /// Replaces the listeners of a [`Config::reloadable`] Envoy, and waits until the new ones
    /// serve. Envoy leaves alone a listener that `edit` does not change.
    pub async fn reload(&mut self, edit: impl FnOnce(Config) -> Config) {
        const ACCEPTED: &str = "listener_manager.lds.update_success";
        const REJECTED: &str = "listener_manager.lds.update_rejected";
        assert!(self.config.reloadable);
        let before = self.stats().await;
        self.config = edit(self.config.clone());
        (self.files).publish_listeners(listeners(&self.config.clone().wired()));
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

    /// Whether the module wrote this line of Envoy's log.
    pub fn is_modules(line: &str) -> bool {
        line.contains("wasm log") || line.contains("] idempotency: ")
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
        self.stat(&self.stat_name(name)).await
    }

    /// The full name of one of the filter's stats.
    pub fn stat_name(&self, name: &str) -> String {
        match self.config.native {
            true => format!("dynamicmodulescustom.idempotency.{name}"),
            false => format!("wasmcustom.idempotency.{name}"),
        }
    }

    pub async fn wait_for_stat(&self, name: &str, value: u64) {
        let reached = async || (self.stats().await.get(name) == Some(&value)).then_some(());
        eventually(&format!("{name} to be {value}"), reached).await;
    }

    pub async fn wait_for_metric(&self, name: &str, value: u64) {
        self.wait_for_stat(&self.stat_name(name), value).await;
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
                && !(self.config.expects_panics && line.contains("panicked at"))
        });
        assert!(!crashed, "the module or Envoy crashed:\n{log}");
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_no_crash();
            if let Some(spare) = self.spare.take() {
                spare.give_back();
            }
        }
    }
}

fn listeners(config: &Config) -> &[Value] {
    let listeners = &config.bootstrap["static_resources"]["listeners"];
    listeners.as_array().unwrap()
}

fn bootstrap(config: &Config, files: &Files) -> Value {
    let config = &config.clone().wired();
    let mut bootstrap = config.bootstrap.clone();
    if config.reloadable {
        let resources = bootstrap["static_resources"].as_object_mut().unwrap();
        resources.remove("listeners");
        bootstrap["dynamic_resources"]["lds_config"] = files.publish_listeners(listeners(config));
    }
    bootstrap
}
