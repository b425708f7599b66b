//! Failovers and losses of each kind, over and over: with no settings, with a strict `replicas`,
//! and as the control with neither replicas nor a journal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::handovers::Handover::{self, *};
use crate::handovers::{LONG_NODE_TIMEOUT, hand_over};
use crate::ledger::{Ledger, OPERATION_HEADER};
use crate::losses::Loss::{self, *};
use crate::losses::lose;
use crate::support::{Config, Envoy, Replicated, Request, Topology, eventually, unique};

const BETWEEN_OPERATIONS: Duration = Duration::from_millis(50);
const RECOVERY: Duration = Duration::from_secs(5);
const RECOVERY_FROM_A_DEAD_REPLICA: Duration = Duration::from_secs(35);
/// Of the requests that are sent in this time after Redis is back, some meet each shard's pause.
const FIRST_MOMENTS: Duration = Duration::from_millis(500);
/// Each new operation brings a retry of one of so many before it.
const RETRIED_WITHIN: u64 = 100;
/// Enough fresh keys to meet every shard.
const PROBES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Settings {
    Defaults,
    StrictReplicas,
    Unprotected,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Failover(Handover),
    Loss(Loss),
}

#[derive(Default)]
struct Tally {
    operations: u64,
    /// Operations whose retry got no replay.
    refused: usize,
    second_runs: usize,
    rounds_with_second_runs: usize,
    /// From when Redis is back: until the last refusal, and until the first new keys have their answers.
    slowest_recovery: Duration,
    longest_wait: Duration,
}

struct Site {
    store: Replicated,
    envoys: [Envoy; 2],
    ledger: Arc<Ledger>,
    settings: Settings,
    next_operation: u64,
}

/// The status, and when the request stopped waiting. The service's own time is no wait.
async fn send_timed(port: u16, operation: u64) -> (u16, Instant) {
    let request = Request::post("/pay").key(operation.to_string());
    let request = request.header(OPERATION_HEADER, operation.to_string());
    let answer = request.send(port).await;
    let millis = answer.header("x-envoy-upstream-service-time");
    let served_for = Duration::from_millis(millis.map_or(0, |text| text.parse().unwrap()));
    (answer.status, Instant::now() - served_for)
}

async fn send(port: u16, operation: u64) -> u16 {
    send_timed(port, operation).await.0
}

impl Site {
    async fn start(topology: Topology, settings: Settings) -> Site {
        let store = Replicated::start(topology, |redis| {
            redis.bus_proxied().args(&[
                "--cluster-node-timeout",
                LONG_NODE_TIMEOUT,
                "--enable-debug-command",
                "yes",
            ])
        });
        let (store, ledger) = (store.await, Ledger::start());
        let config = |address| {
            let config = Config::added(&store.options(address)).upstream(ledger.port);
            config.redis_settings(match settings {
                Settings::Defaults => json!({}),
                Settings::StrictReplicas => json!({"replicas": 1, "journal": null}),
                Settings::Unprotected => json!({"replicas": 0, "journal": null}),
            })
        };
        let site = Site {
            envoys: [config(0).start().await, config(1).start().await],
            store,
            ledger,
            settings,
            next_operation: 0,
        };
        wait_for_service(site.envoys.each_ref().map(|envoy| envoy.port)).await;
        site
    }

    /// New operations all through one blow, and then a retry of each.
    async fn round(&mut self, blow: Blow, tally: &mut Tally) {
        let (first, before) = (self.next_operation, self.ledger.duplicates().len());
        let ports = self.envoys.each_ref().map(|envoy| envoy.port);
        let (mut attempts, mut retries) = (JoinSet::new(), JoinSet::new());
        let traffic = async {
            loop {
                let answer = send_timed(ports[fastrand::usize(..2)], self.next_operation);
                let sent = Instant::now();
                attempts.spawn(async move { (sent, answer.await) });
                // A retry that comes before its key has been restored is the hardest case.
                let earlier = self
                    .next_operation
                    .saturating_sub(fastrand::u64(..RETRIED_WITHIN));
                retries.spawn(send(ports[fastrand::usize(..2)], earlier));
                self.next_operation += 1;
                sleep(BETWEEN_OPERATIONS).await;
            }
        };
        let strike = async {
            sleep(Duration::from_millis(fastrand::u64(300..600))).await;
            let able = match (blow, self.settings) {
                (Blow::Failover(handover), Settings::StrictReplicas) => {
                    hand_over(&mut self.store, handover).await.paired
                }
                (Blow::Failover(handover), _) => {
                    hand_over(&mut self.store, handover).await.promoted
                }
                (Blow::Loss(loss), _) => {
                    lose(&mut self.store, loss, || wait_for_service(ports)).await
                }
            };
            wait_for_service(ports).await;
            able
        };
        let able = tokio::select! { able = strike => able, () = traffic => unreachable!() };
        retries.join_all().await;
        for (sent, (status, answered)) in attempts.join_all().await {
            if status == 503 {
                tally.slowest_recovery = tally
                    .slowest_recovery
                    .max(sent.saturating_duration_since(able));
            } else if sent < able + FIRST_MOMENTS {
                tally.longest_wait = tally
                    .longest_wait
                    .max(answered.saturating_duration_since(able));
            }
        }

        for operation in first..self.next_operation {
            // With strict replicas, every result is kept and every refused claim is withdrawn.
            let is_strict = self.settings == Settings::StrictReplicas;
            let is_final =
                |status: &u16| *status == 201 || !(is_strict || [429, 503].contains(status));
            let retry =
                async || Some(send(ports[fastrand::usize(..2)], operation).await).filter(is_final);
            let status =
                eventually(&format!("an answer to {operation} after {blow:?}"), retry).await;
            tally.refused += usize::from(status != 201);
        }
        let second_runs = self.ledger.duplicates().len() - before;
        tally.operations += self.next_operation - first;
        tally.second_runs += second_runs;
        tally.rounds_with_second_runs += usize::from(second_runs > 0);
    }
}

async fn wait_for_service(ports: [u16; 2]) {
    for port in ports {
        eventually("service to return", async || {
            serves(port).await.then_some(())
        })
        .await;
    }
}

/// Whether fresh keys are let through.
async fn serves(port: u16) -> bool {
    for _ in 0..PROBES {
        let request = Request::post("/pay").key(unique("probe"));
        let request = request.header(OPERATION_HEADER, Ledger::PROBE.to_string());
        if request.send(port).await.status == 503 {
            return false;
        }
    }
    true
}

async fn measure(topology: Topology, settings: Settings, blows: &[Blow]) {
    let rounds: usize = std::env::var("ROUNDS").map_or(10, |text| text.parse().unwrap());
    let mut site = Site::start(topology, settings).await;
    let mut faults = Vec::new();
    for &blow in blows {
        let (rounds, limit) = match blow {
            Blow::Loss(Loss::DeadReplica) => (rounds.min(2), RECOVERY_FROM_A_DEAD_REPLICA),
            _ => (rounds, RECOVERY),
        };
        let mut tally = Tally::default();
        for _ in 0..rounds {
            site.round(blow, &mut tally).await;
        }
        let Tally {
            operations,
            refused,
            second_runs,
            rounds_with_second_runs,
            slowest_recovery,
            longest_wait,
        } = tally;
        let line = format!(
            "{topology:?}, {blow:?}, {settings:?}: {second_runs} of {operations} ran twice, in \
             {rounds_with_second_runs} of {rounds} rounds; {refused} retries refused; the last 503 \
             after {slowest_recovery:.1?}; waits ended after {longest_wait:.1?}"
        );
        println!("{line}");
        let is_as_promised = match (settings, blow) {
            (Settings::Unprotected, Blow::Failover(handover)) => {
                second_runs > 0 || !handover.loses_writes()
            }
            (Settings::Unprotected, Blow::Loss(_)) => second_runs > 0,
            // Only a record that was lost and restored refuses its retry.
            (_, Blow::Loss(loss)) => second_runs == 0 && (refused > 0 || loss == Loss::DeadReplica),
            _ => second_runs == 0,
        };
        // The short form shares the machine, so its waits say little.
        let is_late = slowest_recovery > limit
            || (settings == Settings::Defaults && rounds > 1 && longest_wait > limit);
        faults.extend((!is_as_promised || is_late).then_some(line));
    }
    assert_eq!(faults, [""; 0]);
}

/// Each line is a test. Those with tags are left out of the short form.
macro_rules! sites {
    ($($(#[$tag:meta])? $name:ident: $topology:ident, $settings:ident, $kind:ident $blows:expr;)+) => {$(
        $(#[$tag])?
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "make chaos-failover"]
        async fn $name() {
            measure(Topology::$topology, Settings::$settings, &$blows.map(Blow::$kind)).await;
        }
    )+};
}

const OF_ONE_PRIMARY: [Handover; 4] = [KilledInStep, KilledCutOff, Partitioned, Coordinated];
const OF_A_CLUSTER: [Handover; 5] = [
    KilledInStep,
    KilledCutOff,
    Elected,
    Partitioned,
    Coordinated,
];
const OF_SENTINELS: [Handover; 3] = [Ordered, KilledInStep, KilledCutOff];

sites! {
    defaults_one_primary_fails_over: Single, Defaults, Failover OF_ONE_PRIMARY;
    defaults_a_cluster_fails_over: Cluster, Defaults, Failover OF_A_CLUSTER;
    defaults_sentinels_fail_over: Sentinel, Defaults, Failover OF_SENTINELS;
    defaults_one_primary_forgets: Single, Defaults, Loss [Flush, Restart, OlderSnapshot];
    defaults_a_cluster_forgets: Cluster, Defaults, Loss [Flush, Restart, OlderSnapshot];
    defaults_sentinels_forget: Sentinel, Defaults, Loss [Flush, OlderSnapshot, Restart, StaleReplica];
    #[support::tag(long)] defaults_a_replica_dies_behind_one_address: Single, Defaults, Loss [DeadReplica];
    #[support::tag(long)] defaults_a_sentinels_replica_dies: Sentinel, Defaults, Loss [DeadReplica];
    #[support::tag(long)] strict_one_primary: Single, StrictReplicas, Failover OF_ONE_PRIMARY;
    #[support::tag(long)] strict_cluster: Cluster, StrictReplicas, Failover OF_A_CLUSTER;
    #[support::tag(long)] strict_sentinels: Sentinel, StrictReplicas, Failover OF_SENTINELS;
    #[support::tag(long)] control_one_primary: Single, Unprotected, Failover OF_ONE_PRIMARY;
    #[support::tag(long)] control_cluster: Cluster, Unprotected, Failover OF_A_CLUSTER;
    #[support::tag(long)] control_sentinels: Sentinel, Unprotected, Failover OF_SENTINELS;
    #[support::tag(long)] control_losses: Sentinel, Unprotected, Loss [Flush, OlderSnapshot, Restart, StaleReplica];
}
