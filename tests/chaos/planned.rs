//! Every fault that the promise covers.

use serde_json::json;

use crate::clients::{MISMATCH, UNKNOWN, WRONG};
use crate::faults::Fault;
use crate::ledger::LOOKUP_PATH;
use crate::world::World;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make chaos"]
async fn no_operation_runs_twice_and_no_replay_is_wrong() {
    let wanted = std::env::var("OPERATIONS").unwrap_or("100000".into());
    let wanted: u64 = wanted.parse().expect("OPERATIONS must be a whole number");
    let lookup = json!({"cluster": "service", "path": LOOKUP_PATH, "not_run_after": null});
    let mut world = World::start(json!({"lookup": lookup})).await;

    let mut rounds = 0;
    while rounds == 0 || world.traffic.operations_with_random_keys() < wanted {
        let mut faults = Fault::ALL;
        fastrand::shuffle(&mut faults);
        for fault in faults {
            world.progress((wanted / 50).clamp(500, 2000)).await;
            let evidence = fault.strike(&mut world).await;
            let operations = world.traffic.operations();
            println!("{operations:>7} {fault:?}: {evidence}");
        }
        rounds += 1;
    }

    let audit = world.audit().await;
    let (asked, fenced) = world.ledger.lookups();
    println!("{asked} lookups, of which {fenced} were answered not-run");
    assert!(asked > fenced);
    let (operations, duplicates) = (world.traffic.operations(), world.ledger.duplicates());
    let (wrong, tally) = (world.traffic.count(WRONG), world.traffic.tally());
    let changing = world.traffic.operations_with_random_keys();
    println!("{operations} operations, {changing} with changing credentials");
    println!("each fault {rounds} times\n{tally:#?}\n{audit:#?}");
    println!(
        "{} duplicate runs, {wrong} wrong responses",
        duplicates.len()
    );
    assert_eq!((duplicates, wrong, audit.forgotten), (vec![], 0, 0));
    assert!(world.traffic.count(MISMATCH) > changing);
    for impossible in ["key-reused", "record-unreadable", "response-not-kept"] {
        assert_eq!(world.traffic.count(impossible), 0, "{impossible}");
    }
    assert_eq!(
        (audit.replayed, world.traffic.count(UNKNOWN)),
        (operations, 0)
    );
    for envoy in &world.envoys {
        envoy.wait_until_idle().await;
    }
}

#[support::tag(long)]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "make chaos"]
async fn the_checks_catch_settings_that_break_the_promise() {
    let mut world = World::start(json!({"routes": [
        {"match": {"path": "/inline"}, "mode": "off"},
        {"match": {"path": "/wait"}, "caller": []},
    ]}))
    .await;
    world.progress(500).await;
    let audit = world.audit().await;
    let (operations, duplicates) = (world.traffic.operations(), world.ledger.duplicates());
    assert!(!duplicates.is_empty() && audit.forgotten > 0);
    // Those that never ran were given another caller's response.
    let robbed = (0..operations).filter(|it| !world.ledger.has_run(*it));
    assert!((1..=world.traffic.count(WRONG)).contains(&(robbed.count() as u64)));
}
