//! The ways in which a replica becomes the primary.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::shards::wait_for_agreement;
use crate::support::{Fault, Node, Replicated, Topology};

/// How long a primary goes on taking writes that will be lost.
const DOOMED_FOR: Duration = Duration::from_millis(1200);
/// With so long a node timeout, a primary that is cut off from its cluster stays writable.
pub const LONG_NODE_TIMEOUT: &str = "60000";
const SHORT_NODE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handover {
    KilledInStep,
    /// The replica has heard nothing for a while when its primary is killed.
    KilledCutOff,
    /// The same, and the cluster notices and votes by itself.
    Elected,
    /// The old primary does not hear that it has been replaced, and Envoy can still reach it.
    Partitioned,
    /// `FAILOVER` or `CLUSTER FAILOVER`, which stop writes until the replica has them all.
    Coordinated,
    /// `SENTINEL FAILOVER`, which does not.
    Ordered,
}

impl Handover {
    /// For certain. A replica that is in step misses a write only by chance.
    pub fn loses_writes(self) -> bool {
        !matches!(self, Self::KilledInStep | Self::Coordinated)
    }
}

pub struct Moments {
    /// From then on, whoever asks is led to the new primary.
    pub promoted: Instant,
    /// The old primary has become its replica.
    pub paired: Instant,
}

pub async fn hand_over(store: &mut Replicated, handover: Handover) -> Moments {
    let (old, new) = store.pair().await;
    let nodes = &store.redis.nodes;
    let promoted;
    match (handover, store.topology) {
        (Handover::KilledInStep | Handover::KilledCutOff | Handover::Elected, topology) => {
            if handover != Handover::KilledInStep {
                nodes[new].cut_off();
                sleep(DOOMED_FOR).await;
            }
            nodes[old].process.kill();
            match handover {
                Handover::Elected => elect(nodes, &nodes[new], || {}).await,
                _ => promote(store, &nodes[new]).await,
            }
            move_addresses(store, &nodes[new]);
            promoted = Instant::now();
            nodes[new].reconnect();
            store.redis.nodes[old].restart().await;
            if topology != Topology::Cluster {
                store.redis.nodes[old].follow(&store.redis.nodes[new]);
            }
        }
        (Handover::Partitioned, Topology::Cluster) => {
            let bus = nodes[old].bus_proxy.as_ref().unwrap();
            // Others reach it through its proxy, and answer its own pings with PONG, type 1.
            bus.set(Fault::Blackhole);
            nodes[old].command::<()>(&["DEBUG", "DROP-CLUSTER-PACKET-FILTER", "1"]);
            promote(store, &nodes[new]).await;
            sleep(DOOMED_FOR).await;
            nodes[old]
                .wait_for_text(&["INFO", "replication"], "role:master")
                .await;
            nodes[old].command::<()>(&["DEBUG", "DROP-CLUSTER-PACKET-FILTER", "-1"]);
            bus.set(Fault::None);
            promoted = Instant::now();
        }
        (Handover::Partitioned, _) => {
            promote(store, &nodes[new]).await;
            store.addresses[0].lead_to(nodes[new].port);
            sleep(DOOMED_FOR).await;
            nodes[old].follow(&nodes[new]);
            move_addresses(store, &nodes[new]);
            promoted = Instant::now();
        }
        (Handover::Coordinated, Topology::Cluster) => {
            // A node stands for election only once in four node timeouts.
            sleep(4 * SHORT_NODE_TIMEOUT).await;
            // The shorter timeout can make the cluster look down for a moment, and then it gives up.
            let keep_asking = async {
                loop {
                    nodes[new].command::<()>(&["CLUSTER", "FAILOVER"]);
                    sleep(5 * SHORT_NODE_TIMEOUT).await;
                }
            };
            tokio::select! {
                biased;
                () = elect(nodes, &nodes[new], || {}) => {}
                () = keep_asking => {}
            }
            promoted = Instant::now();
        }
        (Handover::Coordinated, _) => {
            nodes[old].command::<()>(&["FAILOVER"]);
            nodes[new]
                .wait_for_text(&["INFO", "replication"], "role:master")
                .await;
            move_addresses(store, &nodes[new]);
            promoted = Instant::now();
        }
        (Handover::Ordered, _) => {
            store.sentinels[0].fail_over().await;
            promote(store, &nodes[new]).await;
            promoted = Instant::now();
        }
    }
    let nodes = &store.redis.nodes;
    nodes[old]
        .wait_for_text(&["INFO", "replication"], "role:slave")
        .await;
    assert_eq!(store.pair().await, (new, old));
    let paired = Instant::now();
    if store.topology == Topology::Cluster {
        wait_for_agreement(&store.redis, &nodes[new]).await;
    }
    Moments { promoted, paired }
}

async fn elect(nodes: &[Node], replica: &Node, begin: impl FnOnce()) {
    let set_node_timeout = |millis: &str| {
        for node in nodes.iter().filter(|it| it.process.exit_status().is_none()) {
            node.command::<()>(&["CONFIG", "SET", "cluster-node-timeout", millis]);
        }
    };
    set_node_timeout(&SHORT_NODE_TIMEOUT.as_millis().to_string());
    begin();
    replica
        .wait_for_text(&["INFO", "replication"], "role:master")
        .await;
    set_node_timeout(LONG_NODE_TIMEOUT);
}

async fn promote(store: &Replicated, replica: &Node) {
    match store.topology {
        Topology::Single => replica.command::<()>(&["REPLICAOF", "NO", "ONE"]),
        Topology::Cluster => replica.command::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]),
        Topology::Sentinel => {
            for sentinel in &store.sentinels {
                sentinel
                    .wait_for(&format!("address=127.0.0.1:{}", replica.port))
                    .await;
            }
        }
    }
}

/// Connections that are open stay where they are.
fn move_addresses(store: &Replicated, primary: &Node) {
    store
        .addresses
        .iter()
        .for_each(|it| it.lead_to(primary.port));
}
