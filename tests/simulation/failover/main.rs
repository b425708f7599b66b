//! `store.redis.replicas` under partitions and elections, in a world of its own.

#[path = "../fakes.rs"]
mod fakes;
mod servers;
mod site;

use site::{KEYS, SETTLED_AT, Site};

/// A seed here costs as much as this many of the main simulation.
const COST: u64 = 20;

/// The first broken promise, and how many elections there were.
fn simulate(seed: u64, confirmed: bool) -> (Option<String>, usize) {
    let mut site = Site::new(seed, confirmed);
    site.run_until(SETTLED_AT);
    let is_busy = site.workers.iter_mut().any(|worker| !worker.is_idle());
    let retries = site.streams.len();
    for key in 0..KEYS {
        // A key that has not run must do so with either token.
        let any = usize::from(site.random_keys) * (key % 2);
        site.send(key, site.ran_with[key].first().copied().unwrap_or(any));
    }
    site.run_until(SETTLED_AT + 600);

    // A rerun can take over a claim whose withdrawal is late. That doubt stays with its token.
    let mut probes = site.streams[retries..].to_vec();
    for (key, status) in &mut probes {
        if site.reruns && *status == Some(422) && site.runs[*key].is_empty() {
            site.send(*key, 1 - *key % 2);
            site.run_until(site.now + 600);
            *status = site.streams.last().unwrap().1;
        }
    }

    let broken = probes.iter().find_map(|&(key, status)| {
        let runs = &site.runs[key];
        let is_repeated = |(index, run): (usize, &(String, u16))| {
            runs[..index].iter().any(|earlier| earlier.0 == run.0)
        };
        let is_unknown = !site.reruns && runs.iter().any(|run| run.1 == 504);
        if runs.iter().enumerate().any(is_repeated) || site.ran_with[key].len() > 1 {
            Some(format!("key {key} ran twice: {runs:?}"))
        } else {
            let is_right = status == Some(if is_unknown { 502 } else { 201 });
            (!is_right).then(|| format!("key {key} is stranded at {status:?} after {runs:?}"))
        }
    });
    let busy = is_busy.then(|| "a worker never came to rest".into());
    (broken.or(busy), site.elections)
}

fn check(seeds: std::ops::Range<u64>) -> usize {
    let run = |seed| match simulate(seed, true) {
        (None, elections) => elections,
        (Some(fault), _) => panic!(
            "\nseed {seed} failed; `make simulate SEED={seed}` runs it again\nchecker failover: {fault}"
        ),
    };
    seeds.map(run).sum()
}

#[test]
fn with_replicas_no_election_runs_a_key_twice_or_strands_it() {
    assert!(check(0..300) > 300, "too few elections");
}

#[test]
fn without_replicas_the_same_elections_run_keys_twice() {
    let runs_twice = |seed: &u64| {
        simulate(*seed, false)
            .0
            .is_some_and(|fault| fault.contains("ran twice"))
    };
    assert!((0..50).filter(runs_twice).count() > 10);
}

#[test]
#[ignore = "long: `make simulate` runs it"]
fn the_promise_holds_through_many_elections() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .filter(|text| !text.is_empty())
            .map(|text| text.parse::<u64>().unwrap())
    };
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SEEDS").unwrap_or(1_000_000) / COST,
    };
    println!(
        "{} elections in {} seeds",
        check(seeds.clone()),
        seeds.count()
    );
}
