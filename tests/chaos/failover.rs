//! Failovers of each kind, over and over, with `replicas` and, as the control, without.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::handovers::{Handover, LONG_NODE_TIMEOUT, hand_over};
use crate::ledger::{Ledger, OPERATION_HEADER};
use crate::support::{Config, Envoy, Replicated, Request, Topology, eventually, unique};

const BETWEEN_OPERATIONS: Duration = Duration::from_millis(25);
const RECOVERY: Duration = Duration::from_secs(5);
/// Enough fresh keys to meet every shard.
const PROBES: usize = 12;

#[derive(Default)]
struct Tally {
    operations: u64,
    second_runs: usize,
    rounds_with_second_runs: usize,
    slowest_recovery: Duration,
}

struct Site {
    store: Replicated,
    envoys: [Envoy; 2],
    ledger: Arc<Ledger>,
    replicas: u8,
    next_operation: u64,
}

async fn send(port: u16, operation: u64) -> u16 {
    let request = Request::post("/pay").key(operation.to_string());
    let request = request.header(OPERATION_HEADER, operation.to_string());
    request.send(port).await.status
}

impl Site {
    async fn start(topology: Topology, replicas: u8) -> Site {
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
            let options = format!("{} --replicas {replicas}", store.options(address));
            Config::added(&options).upstream(ledger.port)
        };
        Site {
            envoys: [config(0).start().await, config(1).start().await],
            store,
            ledger,
            replicas,
            next_operation: 0,
        }
    }

    /// New operations all through one failover, and then a retry of each.
    async fn round(&mut self, handover: Handover, tally: &mut Tally) {
        let (first, before) = (self.next_operation, self.ledger.duplicates().len());
        let ports = self.envoys.each_ref().map(|envoy| envoy.port);
        let mut attempts = JoinSet::new();
        let traffic = async {
            loop {
                let status = send(ports[fastrand::usize(..2)], self.next_operation);
                let sent = Instant::now();
                attempts.spawn(async move { (status.await == 503).then_some(sent) });
                self.next_operation += 1;
                sleep(BETWEEN_OPERATIONS).await;
            }
        };
        let failover = async {
            sleep(Duration::from_millis(fastrand::u64(300..600))).await;
            let moments = hand_over(&mut self.store, handover).await;
            for port in ports {
                eventually("service to return", async || {
                    serves(port).await.then_some(())
                })
                .await;
            }
            moments
        };
        let moments =
            tokio::select! { moments = failover => moments, () = traffic => unreachable!() };
        let able = if self.replicas > 0 {
            moments.paired
        } else {
            moments.promoted
        };
        let last_refused = attempts.join_all().await.into_iter().flatten().max();
        let recovery = last_refused.map_or(Duration::ZERO, |at| at.saturating_duration_since(able));

        for operation in first..self.next_operation {
            // With replicas, every result is kept and every refused claim is withdrawn.
            let is_final =
                |status| status == 201 || (self.replicas == 0 && ![429, 503].contains(&status));
            let retry =
                async || is_final(send(ports[fastrand::usize(..2)], operation).await).then_some(());
            eventually(
                &format!("an answer to {operation} after {handover:?}"),
                retry,
            )
            .await;
        }
        let second_runs = self.ledger.duplicates().len() - before;
        tally.operations += self.next_operation - first;
        tally.second_runs += second_runs;
        tally.rounds_with_second_runs += usize::from(second_runs > 0);
        tally.slowest_recovery = tally.slowest_recovery.max(recovery);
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

async fn measure(topology: Topology, replicas: u8, handovers: &[Handover]) {
    let rounds: usize = std::env::var("ROUNDS").map_or(10, |it| it.parse().unwrap());
    let mut site = Site::start(topology, replicas).await;
    let mut faults = Vec::new();
    for &handover in handovers {
        let mut tally = Tally::default();
        for _ in 0..rounds {
            site.round(handover, &mut tally).await;
        }
        let Tally {
            operations,
            second_runs,
            rounds_with_second_runs,
            slowest_recovery,
        } = tally;
        let line = format!(
            "{topology:?}, {handover:?}, replicas {replicas}: {second_runs} of {operations} ran \
             twice, in {rounds_with_second_runs} of {rounds} rounds; served again within \
             {slowest_recovery:.1?}"
        );
        println!("{line}");
        let is_as_promised = match replicas {
            0 => second_runs > 0 || !handover.loses_writes(),
            _ => second_runs == 0,
        };
        faults.extend((!is_as_promised || slowest_recovery > RECOVERY).then_some(line));
    }
    assert_eq!(faults, [""; 0]);
}

macro_rules! failovers {
    ($($name:ident: $topology:ident [$($handover:ident),+];)+) => {$(
        mod $name {
            use super::*;

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "make chaos-failover"]
            async fn nothing_runs_twice_with_replicas() {
                measure(Topology::$topology, 1, &[$(Handover::$handover),+]).await;
            }

            #[support::tag(long)]
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "make chaos-failover"]
            async fn lost_records_run_twice_without() {
                measure(Topology::$topology, 0, &[$(Handover::$handover),+]).await;
            }
        }
    )+};
}

failovers! {
    one_primary: Single [KilledInStep, KilledCutOff, Partitioned, Coordinated];
    cluster: Cluster [KilledInStep, KilledCutOff, Elected, Partitioned, Coordinated];
    sentinel: Sentinel [Ordered, KilledInStep, KilledCutOff];
}
