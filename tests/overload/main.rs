//! `make overload`: more load than one Envoy worker can take, against a service with a ledger.
//!
//! Each scenario has a new Envoy and a new Redis. The clients and the service share one thread.

extern crate support;

mod audit;
mod client;
mod ledger;
mod report;
mod rig;
mod scenarios;
mod targets;
mod traffic;

use std::env;
use std::time::Duration;

use report::Row;
use rig::{Plan, Rig};
use scenarios::{SCENARIOS, Scenario};

/// 9,000 clients, as many connections to the service, and some to spare.
const OPEN_FILES: libc::rlim_t = 19_000;

#[test]
#[ignore = "takes the whole machine: make overload"]
fn one_worker_holds_up_under_overload() {
    let short = match env::var("SHORT").unwrap_or_default().as_str() {
        "" | "0" => false,
        "1" => true,
        other => panic!("SHORT is 1 or 0, not {other}"),
    };
    let chosen = choose(&env::var("FILTER").unwrap_or_default());
    raise_open_file_limit();

    let mut plan = Plan {
        short,
        duration: Duration::from_secs(if short { 3 } else { 30 }),
        capacity: 0.0,
    };
    plan.capacity = capacity(plan);

    let (mut rows, mut misses) = (Vec::new(), Vec::new());
    for scenario in chosen {
        eprintln!("{}", scenario.name);
        let mut row = on_new_runtime(Row::measure(scenario, plan));
        // A shared machine's speed drifts, so a share is of the capacity on both sides of the load.
        if scenario.has_share() {
            let before = plan.capacity;
            plan.capacity = capacity(plan);
            row.capacities = Some([before, plan.capacity]);
        }
        let missed = targets::missed(&row, plan);
        misses.extend(
            missed
                .iter()
                .map(|miss| format!("{}: {miss}", scenario.name)),
        );
        rows.push(row);
    }
    println!("\n{}", report::table(&rows, plan));
    assert!(misses.is_empty(), "missed:\n{}", misses.join("\n"));
}

fn capacity(plan: Plan) -> f64 {
    on_new_runtime(async { scenarios::capacity(&Rig::start(plan, |config| config).await).await })
}

/// The scenarios whose name holds one of these words, or all of them.
fn choose(filter: &str) -> Vec<&'static Scenario> {
    let names = SCENARIOS.each_ref().map(|scenario| scenario.name);
    let words: Vec<_> = filter.split_whitespace().collect();
    for word in &words {
        let is_known = names.iter().any(|name| name.contains(word));
        assert!(is_known, "FILTER: `{word}` is in none of {names:?}");
    }
    let is_chosen = |scenario: &&Scenario| {
        words.is_empty() || words.iter().any(|word| scenario.name.contains(word))
    };
    SCENARIOS.iter().filter(is_chosen).collect()
}

/// Ending the runtime closes every connection that `work` left open.
fn on_new_runtime<T>(work: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap().block_on(work)
}

/// Envoy and Redis inherit it.
fn raise_open_file_limit() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a live `rlimit`.
    assert_eq!(
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) },
        0
    );
    let allowed = limit.rlim_max;
    limit.rlim_max = allowed.max(OPEN_FILES);
    limit.rlim_cur = limit.rlim_cur.max(OPEN_FILES);
    // SAFETY: as above.
    let raised = unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } == 0;
    assert!(
        raised,
        "this needs {OPEN_FILES} open files, and `ulimit -Hn` is {allowed}"
    );
}
