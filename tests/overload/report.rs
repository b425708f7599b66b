//! A scenario's figures, and the table of them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crate::audit::{Audit, Failures, audit};
use crate::rig::{Plan, Rig, Tally};
use crate::scenarios::Scenario;
use crate::targets::Target;

pub struct Row {
    pub scenario: &'static Scenario,
    pub outcome: Result<(), String>,
    pub noisy: Tally,
    pub quiet: Tally,
    pub audit: Audit,
    pub duplicates: u32,
    pub crashed: bool,
    pub envoy_peak: u64,
    pub redis_peak: u64,
    /// Just before the load, and just after it.
    pub capacities: Option<[f64; 2]>,
    started: Instant,
    /// The time over which goodput is taken.
    window: Duration,
}

impl Row {
    pub async fn measure(scenario: &'static Scenario, plan: Plan) -> Row {
        let rig = Rig::start(plan, scenario.configure).await;
        let started = Instant::now();
        let outcome = (scenario.run)(&rig).await;
        let window = match scenario.targets.iter().any(Target::is_of_steady_load) {
            true => plan.duration,
            false => started.elapsed(),
        };
        let book = rig.book.lock().unwrap().clone();
        let audit = audit(&rig).await;
        let mut row = Row {
            scenario,
            outcome,
            noisy: book.noisy,
            quiet: book.quiet,
            audit,
            duplicates: rig.ledger.duplicates(),
            crashed: false,
            envoy_peak: rig.envoy.process.peak_rss(),
            redis_peak: rig.redis.nodes[0].process.peak_rss(),
            capacities: None,
            started,
            window,
        };
        // Dropping an Envoy panics if its log shows a crash, and the table is still wanted.
        let rig = std::sync::Arc::into_inner(rig).expect("a client still runs");
        row.crashed = catch_unwind(AssertUnwindSafe(|| drop(rig))).is_err();
        row
    }

    fn served_between(&self, from: Duration, to: Duration) -> usize {
        let span = self.started + from..self.started + to;
        let times = self.noisy.served_at.iter();
        times.filter(|time| span.contains(time)).count()
    }

    /// The noisy caller's successes a second.
    pub fn goodput(&self) -> f64 {
        self.served_between(Duration::ZERO, self.window) as f64 / self.window.as_secs_f64()
    }

    /// Of the mean capacity.
    pub fn share(&self) -> Option<f64> {
        let [before, after] = self.capacities?;
        Some(self.goodput() / before.midpoint(after))
    }

    /// Leaves out the first second, in which the clients connect.
    pub fn worst_second(&self) -> usize {
        let at = Duration::from_secs;
        let seconds = (1..self.window.as_secs()).map(|n| self.served_between(at(n), at(n + 1)));
        seconds.min().unwrap_or(0)
    }

    /// Of both callers.
    pub fn refusals(&self) -> BTreeMap<&str, usize> {
        let mut all = BTreeMap::new();
        for (code, count) in self.noisy.refusals.iter().chain(&self.quiet.refusals) {
            *all.entry(code.as_str()).or_default() += count;
        }
        all
    }

    fn cells(&self) -> [String; COLUMNS.len()] {
        let targets = self.scenario.targets;
        let is_steady = targets.iter().any(Target::is_of_steady_load);
        let only_if = |applies: bool, cell: String| if applies { cell } else { String::new() };
        let percent = |part: f64, whole: f64| format!("{}%", (part / whole * 1e3).floor() / 10.0);
        let failures = |it: Failures| format!("{} of {}", it.count, it.of);
        let refusals = self.refusals().into_iter();
        let refusals: Vec<_> = refusals.map(|(code, n)| format!("{n} `{code}`")).collect();
        let (served, sent) = (self.quiet.served(), self.quiet.answers());
        [
            format!("`{}`: {}", self.scenario.name, self.scenario.load),
            format!("{:.0}", self.goodput()),
            (self.capacities).map_or(String::new(), |[a, b]| format!("{a:.0}, {b:.0}")),
            self.share().map_or(String::new(), |it| percent(it, 1.0)),
            only_if(is_steady, self.worst_second().to_string()),
            refusals.join(", "),
            only_if(
                sent > 0,
                format!("{} of {sent}", percent(served as f64, sent as f64)),
            ),
            failures(self.audit.stranded),
            failures(self.audit.lost),
            self.duplicates.to_string(),
            (self.envoy_peak >> 20).to_string(),
            (self.redis_peak >> 20).to_string(),
        ]
    }
}

const COLUMNS: [&str; 12] = [
    "Load",
    "Goodput/s",
    "Capacity before, after",
    "Of capacity",
    "Worst second",
    "Refusals",
    "Quiet caller served",
    "Stranded keys",
    "Lost responses",
    "Duplicates",
    "Envoy MiB",
    "Redis MiB",
];

pub fn table(rows: &[Row], plan: Plan) -> String {
    let head = [COLUMNS, ["---"; _]].map(|cells| cells.map(String::from));
    let lines = head.into_iter().chain(rows.iter().map(Row::cells));
    let table: String = lines
        .map(|it| format!("| {} |\n", it.join(" | ")))
        .collect();
    format!(
        "A steady load lasts {} s.\n\n{table}",
        plan.duration.as_secs()
    )
}
