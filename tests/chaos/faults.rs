//! The faults. Each returns only when it has evidence that it struck, and fails the run without.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::clients::{BROKEN, TIMED_OUT, UNAVAILABLE};
use crate::shards::{Migration, replication, roles, wait_for_agreement};
use crate::support::{self, Node, eventually, wait_until};
use crate::world::{LEASE, World};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillEnvoy,
    FreezeEnvoy,
    Reload,
    StallRedis,
    RestartRedis,
    FlushScripts,
    Reshard,
    PlannedFailover,
    LoseReplies,
    ResetUpstream,
}

impl Fault {
    pub const ALL: [Fault; 10] = [
        Fault::KillEnvoy,
        Fault::FreezeEnvoy,
        Fault::Reload,
        Fault::StallRedis,
        Fault::RestartRedis,
        Fault::FlushScripts,
        Fault::Reshard,
        Fault::PlannedFailover,
        Fault::LoseReplies,
        Fault::ResetUpstream,
    ];

    /// Returns the evidence.
    pub async fn strike(self, world: &mut World) -> String {
        let (envoy, mut shard) = (fastrand::usize(..2), fastrand::usize(..3));
        // A cluster will not vote twice on one primary within two node timeouts, so shards take turns.
        if matches!(self, Fault::PlannedFailover) {
            world.failovers += 1;
            shard = world.failovers % 3;
        }
        let (primary, replica) = roles(&world.redis, shard).await;
        match self {
            Fault::KillEnvoy => kill_envoy(world, envoy).await,
            Fault::FreezeEnvoy => freeze_envoy(world, envoy).await,
            Fault::Reload => reload(world, envoy).await,
            Fault::StallRedis => stall(world, &world.redis.nodes[primary]).await,
            Fault::RestartRedis => restart(world, primary).await,
            Fault::FlushScripts => flush_scripts(&world.redis.nodes[primary]).await,
            Fault::Reshard => reshard(world, primary, (shard + 1) % 3).await,
            Fault::PlannedFailover => fail_over(world, primary, replica).await,
            Fault::LoseReplies => lose_replies(world, &world.redis.nodes[primary]).await,
            Fault::ResetUpstream => reset_upstream(world).await,
        }
    }
}

/// Waits for `count` to pass `before`, and says by how much it has.
async fn rise(what: &str, before: u64, count: impl Fn() -> u64) -> String {
    wait_until(what, || count() > before).await;
    format!("{} {what}", count() - before)
}

async fn seen_by_clients(world: &World, answer: &str, fault: impl Future) -> String {
    let count = || world.traffic.count(answer);
    let before = count();
    fault.await;
    rise(answer, before, count).await
}

async fn kill_envoy(world: &mut World, index: usize) -> String {
    let envoy = &world.envoys[index];
    let busy = async || Some(envoy.metric("in_flight").await).filter(|count| *count > 0);
    let in_flight = eventually("requests in flight", busy).await;
    let broken = seen_by_clients(world, BROKEN, async { envoy.process.kill() }).await;
    world.envoys[index].restart().await;
    format!("{in_flight} in flight, {broken}")
}

async fn freeze_envoy(world: &World, index: usize) -> String {
    let process = &world.envoys[index].process;
    let freeze = async {
        process.pause();
        sleep(LEASE * 3 / 2).await;
    };
    let evidence = seen_by_clients(world, TIMED_OUT, freeze).await;
    process.resume();
    evidence
}

async fn reload(world: &mut World, index: usize) -> String {
    const MODIFIED: &str = "listener_manager.listener_modified";
    let envoy = &mut world.envoys[index];
    let before = envoy.stat(MODIFIED).await;
    let settings = json!({"ttl": 86_400 + world.traffic.operations()});
    envoy.reload(|config| config.settings(settings)).await;
    let modified = envoy.stat(MODIFIED).await - before;
    assert!(modified > 0);
    format!("{modified} listener replaced")
}

async fn stall(world: &World, node: &Node) -> String {
    let evidence = seen_by_clients(world, UNAVAILABLE, async { node.process.pause() }).await;
    sleep(Duration::from_millis(fastrand::u64(..1500))).await;
    node.process.resume();
    evidence
}

async fn restart(world: &mut World, index: usize) -> String {
    let process = &world.redis.nodes[index].process;
    let refusals = seen_by_clients(world, UNAVAILABLE, async { process.kill() }).await;
    let node = &mut world.redis.nodes[index];
    node.restart().await;
    let loaded: u64 = node.command(&["DBSIZE"]);
    assert!(loaded > 0);
    world.redis.wait_for_cluster().await;
    format!("{refusals}, {loaded} keys loaded")
}

async fn flush_scripts(node: &Node) -> String {
    let misses = || node.counter("errorstats", "errorstat_NOSCRIPT");
    let before = misses();
    node.command::<()>(&["SCRIPT", "FLUSH"]);
    rise("NOSCRIPT replies", before, misses).await
}

async fn reshard(world: &World, source: usize, target_shard: usize) -> String {
    let (redis, (target, _)) = (&world.redis, roles(&world.redis, target_shard).await);
    let (source, target) = (&redis.nodes[source], &redis.nodes[target]);
    let redirects = || source.counter("errorstats", "errorstat_ASK");
    let before = redirects();
    let migration = Migration::begin(source, target, 300);
    world.progress(300).await;
    let moved = migration.finish();
    assert!(moved > 0);
    wait_for_agreement(redis, target).await;
    let redirects = rise("ASK redirects", before, redirects).await;
    format!("{moved} keys moved, {redirects}")
}

async fn fail_over(world: &World, primary: usize, replica: usize) -> String {
    let (old, new) = (&world.redis.nodes[primary], &world.redis.nodes[replica]);
    let reads = || new.counter("commandstats", "cmdstat_get");
    let before = reads();
    new.command::<()>(&["CLUSTER", "FAILOVER"]);
    wait_until("the primary to step down", || {
        replication(old).contains("role:slave")
    })
    .await;
    wait_for_agreement(&world.redis, new).await;
    rise("reads on the new primary", before, reads).await
}

async fn lose_replies(world: &World, node: &Node) -> String {
    let lose = async { node.fault(support::Fault::DropReplies) };
    let evidence = seen_by_clients(world, UNAVAILABLE, lose).await;
    node.fault(support::Fault::None);
    evidence
}

async fn reset_upstream(world: &World) -> String {
    let resets = || world.ledger.resets.load(Relaxed);
    let before = resets();
    world.ledger.resetting.store(true, Relaxed);
    let evidence = rise("resets", before, resets).await;
    world.ledger.resetting.store(false, Relaxed);
    evidence
}
