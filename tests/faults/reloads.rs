//! Listeners replaced while requests run.

use std::fs;
use std::time::Duration;

use serde_json::json;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::held::{Held, LEASE, when_served, with_short_lease};
use crate::standard::operation;
use crate::support::{Config, Envoy, MODULE, Setup, Stack, repo_path};

async fn reloadable(setup: Setup, drain_seconds: &str) -> Stack {
    let args = ["--drain-time-s", drain_seconds];
    setup
        .start(|config| with_short_lease(config).reloadable().args(&args))
        .await
}

/// Returns once Envoy has destroyed the old listeners, and so retired their plugins.
async fn replace(envoy: &mut Envoy, edit: impl FnOnce(Config) -> Config) {
    const MODIFIED: &str = "listener_manager.listener_modified";
    let modified = envoy.stat(MODIFIED).await;
    envoy.reload(edit).await;
    assert!(envoy.stat(MODIFIED).await > modified);
    for draining in ["total_listeners_draining", "total_filter_chains_draining"] {
        let gauge = format!("listener_manager.{draining}");
        envoy.wait_for_stat(&gauge, 0).await;
    }
}

fn ttl(ttl: &str) -> impl FnOnce(Config) -> Config {
    move |config| config.settings(json!({"ttl": ttl}))
}

fn another_vm_id(config: Config) -> Config {
    config.edit_plugin(|plugin| plugin["vm_config"]["vm_id"] = json!("another"))
}

/// The same code with an empty custom section, which Envoy takes for another module.
fn another_module() -> NamedTempFile {
    let mut code = fs::read(repo_path(MODULE)).unwrap();
    code.extend(b"\x00\x02\x01x");
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, code).unwrap();
    file
}

fn module(file: &NamedTempFile) -> impl FnOnce(Config) -> Config {
    |config| {
        config.edit_plugin(|plugin| {
            plugin["vm_config"]["code"]["local"]["filename"] = json!(file.path());
        })
    }
}

fn touch(listener: &str) -> impl FnOnce(Config) -> Config {
    |config| {
        config.edit_listener(listener, |listener| {
            let filters = listener["filter_chains"][0]["filters"].as_array_mut();
            filters.unwrap().last_mut().unwrap()["typed_config"]["stat_prefix"] = json!("changed");
        })
    }
}

async fn abandoned(stack: &Stack) -> Held {
    let mut held = Held::start(stack, "").await;
    held.client().hang_up().await;
    held
}

async fn assert_leases_hold_and_records_complete(stack: &Stack, requests: &[Held]) {
    sleep(LEASE * 2).await;
    for held in requests {
        held.assert_in_progress(&stack.envoy).await;
        held.gate.open();
        held.assert_stored(stack).await;
    }
    stack.envoy.wait_until_idle().await;
}

#[support::tag(slow)]
#[tokio::test]
async fn a_ten_second_request_keeps_its_two_second_lease_through_a_reload() {
    let mut stack = reloadable(Setup::REDIS, "600").await;
    let requests = Held::in_each_mode(&stack).await;
    stack.envoy.reload(ttl("1h")).await;
    sleep(Duration::from_secs(10)).await;
    for mut held in requests {
        held.assert_in_progress(&stack.envoy).await;
        held.finish().await;
        held.assert_stored(&stack).await;
    }
}

async fn assert_unknown(stack: &Stack, held: &Held) {
    let retry = when_served(&stack.envoy, &held.request).await;
    retry.assert_problem(502, "outcome-unknown");
    assert_eq!(stack.upstream.runs(&held.path), 1);
}

#[support::tag(slow, wasm_only)]
#[tokio::test]
async fn a_retired_plugin_finishes_requests_whose_clients_have_gone() {
    let mut stack = reloadable(Setup::REDIS, "1").await;
    let mut requests = Vec::new();
    for life in ["1h", "2h", "1h"] {
        requests.push(abandoned(&stack).await);
        replace(&mut stack.envoy, ttl(life)).await;
    }
    assert_leases_hold_and_records_complete(&stack, &requests).await;

    // Envoy keeps one retired plugin for each text of the settings: the newest.
    let displaced = abandoned(&stack).await;
    replace(&mut stack.envoy, ttl("2h")).await;
    replace(&mut stack.envoy, ttl("1h")).await;
    let newest = abandoned(&stack).await;
    replace(&mut stack.envoy, ttl("2h")).await;
    assert_leases_hold_and_records_complete(&stack, &[newest]).await;
    assert_unknown(&stack, &displaced).await;
}

/// Envoy destroys a VM with its last listener, whatever the plugin still has to do.
#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_new_module_or_vm_id_finishes_requests_only_within_the_drain_time() {
    let mut patient = reloadable(Setup::REDIS, "600").await;
    let upgrade = another_module();
    let mut requests = vec![abandoned(&patient).await];
    patient.envoy.reload(module(&upgrade)).await;
    requests.push(abandoned(&patient).await);
    patient.envoy.reload(another_vm_id).await;
    assert_leases_hold_and_records_complete(&patient, &requests).await;

    let mut hasty = reloadable(Setup::REDIS, "1").await;
    let held = abandoned(&hasty).await;
    replace(&mut hasty.envoy, module(&upgrade)).await;
    assert_unknown(&hasty, &held).await;
    let held = abandoned(&hasty).await;
    replace(&mut hasty.envoy, another_vm_id).await;
    assert_unknown(&hasty, &held).await;
    hasty.envoy.wait_until_idle().await;
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn a_request_that_outlasts_the_drain_of_its_route_ends_unknown() {
    let mut stack = reloadable(Setup::REDIS, "1").await;
    let [detached, inline] = Held::in_each_mode(&stack).await;
    replace(&mut stack.envoy, ttl("1h")).await;
    replace(&mut stack.envoy, touch("idempotency_store")).await;
    assert_leases_hold_and_records_complete(&stack, &[detached]).await;

    let rerouted = Held::start(&stack, "").await;
    replace(&mut stack.envoy, touch("idempotency_origin")).await;
    assert_unknown(&stack, &inline).await;
    assert_unknown(&stack, &rerouted).await;
}

#[support::tag(long, wasm_only)]
#[tokio::test]
async fn the_memory_store_outlives_new_settings_and_a_new_module_but_not_a_new_vm_id() {
    let mut stack = reloadable(Setup::MEMORY, "1").await;
    let upgrade = another_module();
    let (path, request) = operation("");
    let first = stack.send(&request).await;
    let running = [abandoned(&stack).await];

    replace(&mut stack.envoy, ttl("1h")).await;
    assert_leases_hold_and_records_complete(&stack, &running).await;
    stack.send(&request).await.assert_replay_of(&first);
    replace(&mut stack.envoy, module(&upgrade)).await;
    stack.send(&request).await.assert_replay_of(&first);

    replace(&mut stack.envoy, another_vm_id).await;
    stack.send(&request).await.assert_fresh(201);
    assert_eq!(stack.upstream.runs(&path), 2);
}
