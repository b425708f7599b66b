//! Two Envoys go from the released module to the built one, and one goes back, under load.

use serde_json::json;

use crate::clients::{Traffic, WRONG};
use crate::keys::Keys;
use crate::ledger::Ledger;
use crate::support::{Config, Redis, Store, wait_until};

const OPERATIONS_PER_STAGE: u64 = 2000;

async fn assert_none_runs_twice(module: fn(Config) -> Config) {
    let (redis, ledger) = (Redis::single().start().await, Ledger::start());
    let config = module(Store::Redis.shipped_config())
        .upstream(ledger.port)
        .redis(&redis.ports())
        .patient()
        .settings(json!({"lease": "3s", "routes": [
            {"match": {"path": "/inline"}, "forward": null},
            {"match": {"path": "/wait"}, "on_concurrent": "wait"},
        ]}))
        .edit_http(|manager| manager["access_log"] = json!([]))
        .workers(2)
        .own_process()
        .released_module();
    let mut envoys = [config.start().await, config.start().await];
    // The release runs a key again under each new token.
    let keys = Keys { tokens: 1 };
    let (traffic, clients) = Traffic::start(envoys.each_ref().map(|it| it.port), &ledger, keys);
    let progress = async || {
        let wanted = traffic.operations() + OPERATIONS_PER_STAGE;
        wait_until("more operations", || traffic.operations() >= wanted).await;
    };
    let (upgrade, roll_back): (fn(_) -> _, fn(_) -> _) =
        (Config::built_module, Config::released_module);
    for (envoy, change) in [(0, upgrade), (1, upgrade), (0, roll_back), (0, upgrade)] {
        progress().await;
        envoys[envoy].restart_with(change).await;
    }
    progress().await;

    let audit = traffic.audit(clients).await;
    println!(
        "{} operations\n{:#?}\n{audit:#?}",
        traffic.operations(),
        traffic.tally()
    );
    assert_eq!(
        (ledger.duplicates(), traffic.count(WRONG), audit.forgotten),
        (vec![], 0, 0)
    );
    assert!(
        traffic.count("record-unreadable") > 0,
        "the modules never met"
    );
    // Only what was in flight when an Envoy was killed is unknown.
    assert!(audit.replayed > 4 * OPERATIONS_PER_STAGE);
}

#[support::tag(long)]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "make test-upgrade"]
async fn no_operation_runs_twice_on_either_module() {
    assert_none_runs_twice(Config::wasm).await;
    assert_none_runs_twice(Config::native).await;
}
