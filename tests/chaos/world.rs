//! Everything that a run needs, with the clients already at work.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::clients::{Audit, Traffic};
use crate::keys::Keys;
use crate::ledger::Ledger;
use crate::support::{Envoy, Redis, Store, wait_until};

pub const LEASE: Duration = Duration::from_secs(3);

pub struct World {
    pub envoys: [Envoy; 2],
    pub redis: Redis,
    pub ledger: Arc<Ledger>,
    pub traffic: Arc<Traffic>,
    pub failovers: usize,
    clients: JoinSet<()>,
}

impl World {
    pub async fn start(settings: Value) -> World {
        // With so long a node timeout, no replica takes over unless the test says so.
        let redis = Redis::cluster()
            .replicas(1)
            .proxied()
            .args(&["--appendonly", "yes", "--appendfsync", "always"])
            .args(&["--cluster-node-timeout", "120000"])
            .start()
            .await;
        let ledger = Ledger::start();
        let config = Store::RedisCluster
            .shipped_config()
            .upstream(ledger.port)
            .redis(&redis.ports())
            .settings(json!({"lease": LEASE.as_secs(), "routes": [
                {"match": {"path": "/inline"}, "forward": null},
                {"match": {"path": "/wait"}, "on_concurrent": "wait"},
            ]}))
            .settings(settings)
            .edit_http(|manager| manager["access_log"] = json!([]))
            .workers(2)
            .reloadable()
            .args(&["--drain-time-s", "2"]);
        let envoys = [config.start().await, config.start().await];
        let ports = envoys.each_ref().map(|it| it.port);
        let (traffic, clients) = Traffic::start(ports, &ledger, Keys::CHANGING_CREDENTIALS);
        World {
            envoys,
            redis,
            ledger,
            traffic,
            failovers: 0,
            clients,
        }
    }

    /// Waits for this many more operations, which shows that service has come back.
    pub async fn progress(&self, operations: u64) {
        let wanted = self.traffic.operations() + operations;
        wait_until("more operations", || self.traffic.operations() >= wanted).await;
    }

    pub async fn audit(&mut self) -> Audit {
        self.traffic.audit(std::mem::take(&mut self.clients)).await
    }
}
