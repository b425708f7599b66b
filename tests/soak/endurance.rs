//! Envoy's memory levels off. wrk sends the load, and nginx is the service.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Config, Envoy, PATIENCE, Process, Request, Store, free_port, repo_path};
use crate::{Deployment, MIB};

async fn nginx(dir: &TempDir, port: u16) -> Process {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let settings = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{ access_log off; keepalive_requests 100000000; {temp_paths}
                 server {{ listen 127.0.0.1:{port}; return 201 $request_id; }} }}"
    );
    fs::write(dir.path().join("nginx.conf"), settings).unwrap();
    let mut command = Command::new("nginx");
    command
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(dir.path());
    let process = Process::spawn(command);
    process.wait_for_port(port).await.unwrap();
    process
}

fn wrk(envoy: &Envoy, copies: u64, key_format: &str) -> Process {
    let mut command = Command::new("wrk");
    command
        .args(["-t1", "-c64", "-d1h", "--timeout", "60s", "-s"])
        .arg(repo_path("tests/soak/keys.lua"))
        .arg(format!("http://127.0.0.1:{}", envoy.port))
        .args(["--", &copies.to_string(), key_format]);
    Process::spawn(command)
}

async fn answered(envoy: &Envoy) -> u64 {
    envoy.stat("http.public.downstream_rq_2xx").await
}

async fn wait_for_answers(envoy: &Envoy, wanted: u64) {
    let (mut count, mut progressed) = (0, Instant::now());
    while count < wanted {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let now = answered(envoy).await;
        if std::mem::replace(&mut count, now) < now {
            progressed = Instant::now();
        }
        assert!(progressed.elapsed() < PATIENCE, "stuck at {count} answers");
    }
}

/// After the first three tenths of the run, Envoy may grow by `slack` MiB.
async fn levels_off(store: Store, requests: u64, copies: u64, slack: f64) {
    let (dir, port) = (TempDir::new().unwrap(), free_port());
    let _service = nginx(&dir, port).await;
    // Records must expire during the run, or the memory store would only be filling up.
    let settings = json!({"ttl": "1s"});
    let deployment = Deployment::start(store, port, |config| config.settings(settings)).await;
    let envoy = &deployment.envoy;

    let load = wrk(envoy, copies, "key%d");
    let mut sizes = Vec::new();
    for tenth in 1..=10 {
        wait_for_answers(envoy, requests * tenth / 10).await;
        sizes.push(envoy.process.rss() as f64 / MIB);
    }
    drop(load);

    envoy.wait_until_idle().await;
    let (stored, replayed) = (envoy.metric("stored").await, envoy.metric("replayed").await);
    println!("{store:?}: {stored} stored, {replayed} replayed; MiB after each tenth: {sizes:.1?}");
    assert!(stored + replayed >= requests && stored >= requests / copies);
    assert_eq!(envoy.stat("http.public.downstream_rq_5xx").await, 0);
    assert!(sizes[9] - sizes[2] < slack);
}

#[tokio::test]
#[ignore = "make soak"]
async fn a_hundred_thousand_keys_through_the_memory_store() {
    levels_off(Store::Memory, 100_000, 1, 4.0).await;
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn a_million_requests_on_memory() {
    levels_off(Store::Memory, 1_000_000, 2, 8.0).await;
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn a_million_requests_on_one_redis() {
    levels_off(Store::Redis, 1_000_000, 2, 8.0).await;
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn a_million_requests_on_redis_cluster() {
    levels_off(Store::RedisCluster, 1_000_000, 2, 8.0).await;
}

/// How many MiB Envoy grows by, under more new keys than a journal holds.
async fn growth_under_new_keys(envoy: &Envoy) -> f64 {
    // These leave only one key in the journal.
    let load = wrk(envoy, 1 << 40, "warm-up");
    wait_for_answers(envoy, 5000).await;
    drop(load);

    let before = envoy.process.rss();
    let load = wrk(envoy, 1, "00000000-0000-4000-8000-%012d");
    wait_for_answers(envoy, answered(envoy).await + 120_000).await;
    drop(load);
    envoy.wait_until_idle().await;
    envoy.process.rss().saturating_sub(before) as f64 / MIB
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make soak"]
async fn a_full_journal_takes_under_20_mib_and_is_restored_whole() {
    let (dir, port) = (TempDir::new().unwrap(), free_port());
    let _service = nginx(&dir, port).await;
    // Envoy's own buffers and connections to the service grow too.
    let no_journal = |config: Config| config.redis_settings(json!({"journal": null}));
    let control = Deployment::start(Store::Redis, port, no_journal).await;
    let without = growth_under_new_keys(&control.envoy).await;
    drop(control);
    let deployment = Deployment::start(Store::Redis, port, |config| config).await;
    let envoy = &deployment.envoy;
    let growth = growth_under_new_keys(envoy).await;

    deployment
        .redis
        .as_ref()
        .unwrap()
        .command::<()>(&["FLUSHALL", "ASYNC"]);
    let (flushed, request) = (Instant::now(), Request::post("/").key("new"));
    support::held::when_served(envoy, &request)
        .await
        .assert_fresh(201);
    println!(
        "Envoy grew by {growth:.1} MiB, and {without:.1} with no journal; a new key was served {:.1?} after a flush",
        flushed.elapsed()
    );
    assert_eq!(envoy.metric("records_restored").await, 100_000);
    assert!(growth - without < 20.0);
}
