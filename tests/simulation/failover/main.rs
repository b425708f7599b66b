//! Replicas and the journal under elections, losses and resharding, in a world of its own.

#[path = "../fakes.rs"]
mod fakes;
mod faults;
mod network;
mod plan;
mod servers;
mod site;

use idempotency_core::model::Millis;

use plan::Plan;
use site::{KEYS, Site};

/// A seed here costs as much as this many of the main simulation.
const COST: u64 = 20;
/// After the last fault: time for an election, a pause, and the requests that waited for it.
const RECOVERY: Millis = 6500;
/// Behind one address, a dead replica is given up only after 30 s.
const RECOVERY_BEHIND_ONE_ADDRESS: Millis = 31_500;

const RARE_SEEDS: [u64; 3] = [
    19_919, // A claim is withdrawn while a restore sends it again.
    20_934, // A replica dies while a worker is idle.
    37_261, // A slot moves before its keys are restored.
];

/// Runs the seed's faults, and then retries each key and sends a new one.
fn simulate(seed: u64, plan: Plan) -> (Result<(), String>, Site) {
    let mut site = Site::new(seed, plan);
    site.run_for(plan.calm_from() + RECOVERY);
    if site.is_behind_one_address && site.servers.all.iter().any(|server| server.down) {
        site.run_for(RECOVERY_BEHIND_ONE_ADDRESS - RECOVERY);
    }
    let is_at_rest = site.proxies.iter_mut().all(|proxy| proxy.worker.is_idle());
    let verdict = (0..=KEYS)
        .try_for_each(|key| probe(&mut site, key))
        .and_then(|()| {
            let saw_loss = site.losses_seen + site.records_restored > 0;
            match (is_at_rest, saw_loss && !plan.may_lose_responses()) {
                (false, _) => Err("a worker never came to rest".into()),
                (_, true) => Err("a worker took the store for lost, and nothing was".into()),
                _ => Ok(()),
            }
        });
    (verdict, site)
}

fn probe(site: &mut Site, key: usize) -> Result<(), String> {
    // A key that has not run must do so with either token.
    let any = usize::from(site.random_keys) * (key % 2);
    let mut status = ask(
        site,
        key,
        site.ran_with[key].first().copied().unwrap_or(any),
    );
    // A rerun can take over a claim whose withdrawal is late. That doubt stays with its token.
    if site.reruns && status == Some(422) && site.runs[key].is_empty() {
        status = ask(site, key, 1 - key % 2);
    }
    let runs = &site.runs[key];
    let is_repeated = |(index, run): (usize, &(String, u16))| {
        runs[..index]
            .iter()
            .any(|earlier| earlier.0 == run.0 || !site.reruns)
    };
    if runs.iter().enumerate().any(is_repeated) || site.ran_with[key].len() > 1 {
        return Err(format!("key {key} ran twice: {runs:?}"));
    }
    let is_unknown = !site.reruns && runs.iter().any(|run| run.1 == 504);
    // A loss can bring back a claim whose withdrawal was lost, which is then in doubt.
    let may_be_lost =
        site.plan.may_lose_responses() && key < KEYS && site.losses + site.elections > 0;
    match status {
        Some(410 | 422 | 502) if may_be_lost => Ok(()),
        _ if status == Some(if is_unknown { 502 } else { 201 }) => Ok(()),
        _ => Err(format!(
            "key {key} is stranded at {status:?} after {runs:?}"
        )),
    }
}

fn ask(site: &mut Site, key: usize, token: usize) -> Option<u16> {
    site.send(key, token);
    // A worker that has not yet met the new primary waits for its pause.
    for _ in 0..RECOVERY / 20 {
        site.run_for(20);
        if site.streams.last()?.status.is_some() {
            break;
        }
    }
    site.streams.last()?.status
}

#[derive(Debug, Default)]
struct Totals {
    elections: usize,
    losses: usize,
    records_restored: usize,
}

fn check(seeds: impl Iterator<Item = u64>) -> Totals {
    let mut totals = Totals::default();
    for seed in seeds {
        let plan = Plan::of(seed);
        let (verdict, site) = simulate(seed, plan);
        if let Err(fault) = verdict {
            panic!(
                "\nseed {seed} failed; `make simulate SEED={seed}` runs it again\nchecker failover: with {plan:?}, {fault}"
            );
        }
        totals.elections += site.elections;
        totals.losses += site.losses;
        totals.records_restored += site.records_restored;
    }
    totals
}

#[test]
fn no_election_or_loss_runs_a_key_twice_or_strands_it() {
    let totals = check((0..600).chain(RARE_SEEDS));
    assert!(
        totals.elections > 300 && totals.losses > 150 && totals.records_restored > 500,
        "too little happened: {totals:?}"
    );
}

#[test]
fn without_replicas_and_a_journal_the_same_elections_run_keys_twice() {
    let runs_twice = |seed: &u64| {
        simulate(*seed, Plan::Unprotected)
            .0
            .is_err_and(|fault| fault.contains("ran twice"))
    };
    assert!((0..50).filter(runs_twice).count() > 10);
}

#[test]
#[ignore = "long: `make simulate` runs it"]
fn the_promise_holds_through_many_elections() {
    let number = |name| {
        let text = std::env::var(name).ok().filter(|text| !text.is_empty());
        text.map(|text| text.parse::<u64>().unwrap())
    };
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SEEDS").unwrap_or(1_000_000) / COST,
    };
    println!("{:?} in {} seeds", check(seeds.clone()), seeds.count());
}
