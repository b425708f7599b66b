//! Whether each shard can keep the filter's promise.

mod replicas;

use idempotency_core::config::Topology;
use idempotency_core::store::redis::{Node, SLOTS};
use redis::{Connection, InfoDict, RedisResult};
use serde::Serialize;

use crate::Deployment;

const OLDEST_VERSION: u32 = 7;
/// Uses each command that the filter's script does.
const PROBE_SCRIPT: &str = "redis.call('GET', KEYS[1]) redis.call('PTTL', KEYS[1]) \
                            return redis.call('SET', KEYS[1], 'probe', 'PX', 1000)";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

type Judgement = (Verdict, String);

#[derive(Serialize)]
pub struct Check {
    pub shard: String,
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    pub checks: Vec<Check>,
}

/// What the filter asks of Redis.
#[derive(Clone, Copy)]
pub struct Demands<'a> {
    pub namespace: &'a str,
    pub replicas: u8,
    pub topology: Option<Topology>,
}

pub fn examine(redis: &mut Deployment, demands: Demands) -> Report {
    let mut checks = Vec::new();
    let mut note = |shard: &str, check, (verdict, detail)| {
        checks.push(Check {
            shard: shard.into(),
            check,
            verdict,
            detail,
        });
    };
    let address = redis.client.address(&Node::Configured);
    if let Some(advice) = &redis.sentinel_advice {
        note(&address, "sentinel", (Verdict::Failed, advice.clone()));
    }
    let expects_cluster = demands
        .topology
        .map(|topology| topology == Topology::Cluster);
    if expects_cluster == Some(!redis.is_cluster) {
        let detail = match redis.is_cluster {
            true => r#"this is a Redis Cluster. Set store.redis.topology to "cluster""#,
            false => r#"store.redis.topology is "cluster", but this is no Redis Cluster"#,
        };
        note(&address, "topology", (Verdict::Failed, detail.into()));
    }
    if redis.is_cluster {
        note("cluster", "slots", slots(redis));
    }
    for primary in redis.primaries() {
        let address = redis.client.address(&primary);
        for (check, judgement) in examine_shard(redis, &primary, demands) {
            note(&address, check, judgement);
        }
    }
    let ok = checks.iter().all(|check| check.verdict != Verdict::Failed);
    Report { ok, checks }
}

fn examine_shard(
    redis: &mut Deployment,
    node: &Node,
    demands: Demands,
) -> Vec<(&'static str, Judgement)> {
    // In a cluster, only some keys belong to this shard.
    let mut keys = (0..).map(|number| format!("{}:doctor-{number}", demands.namespace));
    let key = keys.find(|key| redis.layout.owner_of(key.as_bytes()) == Some(node));
    let key = key.unwrap_or_default();
    let connection = match redis.connection(node) {
        Ok(connection) => connection,
        Err(error) => return vec![("reachable", (Verdict::Failed, error.to_string()))],
    };
    let mut found = vec![
        ("reachable", (Verdict::Ok, "connected".into())),
        ("scripts", scripts(connection, &key, demands.namespace)),
    ];
    match redis::cmd("INFO").query::<InfoDict>(connection) {
        Ok(info) => found.extend([
            ("version", version(&info)),
            ("eviction", eviction(&info)),
            ("persistence", persistence(&info, connection)),
            ("replicas", replicas::count(&info, demands.replicas)),
        ]),
        Err(error) => {
            let detail = format!("the other checks need the INFO command: {error}");
            found.push(("info", (Verdict::Failed, detail)));
        }
    }
    if demands.replicas > 0 {
        let confirmed = redis.replicas_in_step(node, key.as_bytes(), demands.replicas);
        found.push(("confirmation", replicas::confirmation(confirmed, demands)));
    }
    found
}

fn slots(redis: &Deployment) -> Judgement {
    let (served, shards) = (redis.served_slots(), redis.primaries().len());
    let detail = format!("{served} of {SLOTS} slots on {shards} shards");
    match redis.serves_every_slot() {
        true => (Verdict::Ok, detail),
        false => (Verdict::Failed, detail),
    }
}

fn scripts(connection: &mut Connection, key: &str, namespace: &str) -> Judgement {
    let hash = redis::Script::new(PROBE_SCRIPT).get_hash().to_owned();
    let commands: [&[&str]; 3] = [
        &["SET", key, "probe", "NX", "GET", "PX", "1000"],
        &["EVAL", PROBE_SCRIPT, "1", key],
        &["EVALSHA", &hash, "1", key],
    ];
    let run =
        |words: &&[&str]| -> RedisResult<()> { redis::Cmd::new().arg(words).exec(connection) };
    match commands.iter().try_for_each(run) {
        Ok(()) => (
            Verdict::Ok,
            format!("SET, EVAL and EVALSHA work on {namespace}:*"),
        ),
        Err(error) => (
            Verdict::Failed,
            format!("the filter needs SET, GET, PTTL, EVAL and EVALSHA on {namespace}:*: {error}"),
        ),
    }
}

fn version(info: &InfoDict) -> Judgement {
    let version: String = info.get("redis_version").unwrap_or_default();
    match version
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok())
    {
        Some(major) if major >= OLDEST_VERSION => (Verdict::Ok, version),
        _ => (
            Verdict::Failed,
            format!("{version}; the filter needs {OLDEST_VERSION} or later"),
        ),
    }
}

fn eviction(info: &InfoDict) -> Judgement {
    let policy: String = info.get("maxmemory_policy").unwrap_or_default();
    let cap = info.get::<u64>("maxmemory").unwrap_or(0);
    let used = info.get::<u64>("used_memory").unwrap_or(0);
    let usage = format!(
        "{} of {} used",
        bytesize::ByteSize(used),
        bytesize::ByteSize(cap)
    );
    if cap == 0 {
        let detail = "no memory cap, so Redis grows until the system stops it. \
                      Set maxmemory, with maxmemory-policy noeviction";
        (Verdict::Warning, detail.into())
    } else if policy != "noeviction" {
        let detail = format!(
            "{policy} drops records when memory is full, and their operations can then run \
             again. Set maxmemory-policy noeviction"
        );
        (Verdict::Failed, detail)
    } else if used > cap / 10 * 9 {
        (
            Verdict::Warning,
            format!("{usage}; when it is full, new keys get 503. Raise maxmemory"),
        )
    } else {
        (Verdict::Ok, format!("noeviction, {usage}"))
    }
}

fn persistence(info: &InfoDict, connection: &mut Connection) -> Judgement {
    if info.get("aof_enabled") != Some(1) {
        let detail = "a crash loses every record since the last snapshot, and a primary that \
                      restarts before a failover empties its replicas too. Set appendonly yes";
        return (Verdict::Warning, detail.into());
    }
    // Managed services often refuse CONFIG.
    let sync = redis::cmd("CONFIG")
        .arg("GET")
        .arg("appendfsync")
        .query(connection);
    match sync.ok().map(|(_, sync): (String, String)| sync).as_deref() {
        Some("no") => {
            let detail = "appendfsync no leaves flushing to the system. Set everysec or always";
            (Verdict::Warning, detail.into())
        }
        Some(sync) => (Verdict::Ok, format!("append-only file, appendfsync {sync}")),
        None => (
            Verdict::Ok,
            "append-only file; appendfsync could not be read".into(),
        ),
    }
}
