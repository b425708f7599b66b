//! The production core on a virtual clock, under faults drawn from a seed. See `docs/testing.md`.

mod callers;
mod calls;
mod checks;
mod clients;
mod coverage;
mod dialect;
mod fakes;
mod fate;
mod heap;
mod history;
mod mishaps;
mod network;
mod operations;
mod proxy;
mod scenario;
mod server;
mod service;
mod spy;
mod store;
mod streaming;
mod upstream;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use coverage::Coverage;
use world::World;

const FIXED_SEEDS: u64 = 10_000;
const RARE_SEEDS: [u64; 7] = [
    23_559,  // A restore overtakes a release.
    167_741, // Two open runs of one key are restored, the older one last.
    205_227, // A late poll holds up renewals.
    252_984, // A claim is held after its request has given up.
    424_300, // A request that follows a redirect asks about the redirect's record.
    574_552, // A late claim finds again the marker that it read.
    655_698, // A lookup frees a run that a rollback brought back.
];

/// Adds what the seed reached to `coverage`. Returns what went wrong, and the trace if it was kept.
fn simulate(seed: u64, traced: bool, coverage: &mut Coverage) -> (Vec<String>, String) {
    let mut world = World::new(seed, traced);
    world.coverage = std::mem::take(coverage);
    let failures = match catch_unwind(AssertUnwindSafe(|| world.run())) {
        Ok(()) => checks::all(&world.history, &mut world.coverage),
        Err(_) => vec!["the run panicked".into()],
    };
    *coverage = world.coverage;
    coverage.add("total", "requests", world.history.requests.len() as u64);
    (failures, world.trace.unwrap_or_default())
}

fn check(seeds: impl Iterator<Item = u64>) -> Coverage {
    let mut coverage = Coverage::default();
    for seed in seeds {
        if !simulate(seed, false, &mut coverage).0.is_empty() {
            let (failures, trace) = simulate(seed, true, &mut coverage);
            let failures = failures.join("\n");
            panic!(
                "{trace}\nseed {seed} failed; `make simulate SEED={seed}` runs it again\n{failures}"
            );
        }
        coverage.reach("total", "seeds");
    }
    coverage
}

fn number_from_environment(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")),
    )
}

#[test]
fn the_promise_holds_on_the_fixed_seeds_and_they_reach_every_path() {
    let coverage = check((0..FIXED_SEEDS).chain(RARE_SEEDS));
    println!("{coverage}");
    assert_eq!(coverage.rarer_than(10), [], "these paths are barely tested");
}

#[test]
fn a_seed_always_gives_the_same_trace() {
    let trace = |seed| simulate(seed, true, &mut Coverage::default()).1;
    for seed in 0..20 {
        assert_eq!(trace(seed), trace(seed));
        assert_ne!(trace(seed), trace(seed + 1));
    }
}

#[test]
#[ignore = "long: `make simulate` runs it"]
fn the_promise_holds_on_many_seeds() {
    if let Some(seed) = number_from_environment("SEED") {
        check(seed..seed + 1);
        println!("{}", simulate(seed, true, &mut Coverage::default()).1);
    } else {
        println!(
            "{}",
            check(0..number_from_environment("SEEDS").unwrap_or(1_000_000))
        );
    }
}
