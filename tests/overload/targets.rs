//! What must hold. The short form leaves out what depends on the machine's speed.

use crate::client::WRONG_ANSWER;
use crate::report::Row;
use crate::rig::Plan;

pub enum Target {
    /// At least this share of the capacity.
    Goodput(f64),
    /// Something is served in every second.
    Flows,
    AllServed,
    /// At least this share of the quiet caller's requests.
    QuietServed(f64),
    /// Peak resident bytes.
    EnvoyWithin(u64),
    RedisWithin(u64),
}

impl Target {
    pub fn is_of_steady_load(&self) -> bool {
        matches!(self, Target::Goodput(_) | Target::Flows)
    }

    /// Whether it is met, and what to say if not.
    fn judge(&self, row: &Row, plan: Plan) -> (bool, String) {
        let (noisy, quiet) = (&row.noisy, &row.quiet);
        match *self {
            Target::Goodput(_) | Target::Flows if plan.short => {
                (noisy.served() > 0, "nothing was served".into())
            }
            Target::Goodput(share) => (
                row.share().is_some_and(|it| it >= share),
                format!("goodput is under {share} of the capacity"),
            ),
            Target::Flows => (
                row.worst_second() > 0,
                "nothing was served for a second".into(),
            ),
            Target::AllServed => (
                noisy.served() > 0 && noisy.refusals.is_empty(),
                format!("not all were served: {:?}", noisy.refusals),
            ),
            Target::QuietServed(share) => (
                quiet.served() > 0 && quiet.served() as f64 >= share * quiet.answers() as f64,
                format!(
                    "too few of the quiet caller's were served: {:?}",
                    quiet.refusals
                ),
            ),
            Target::EnvoyWithin(bytes) => (
                row.envoy_peak <= bytes,
                format!("Envoy passed {} MiB", bytes >> 20),
            ),
            Target::RedisWithin(bytes) => (
                row.redis_peak <= bytes,
                format!("Redis passed {} MiB", bytes >> 20),
            ),
        }
    }
}

pub fn missed(row: &Row, plan: Plan) -> Vec<String> {
    let never = |code| !row.refusals().contains_key(code);
    let of_every_scenario = [
        (!row.crashed, "the module crashed"),
        (row.duplicates == 0, "an operation ran twice"),
        (never(WRONG_ANSWER), "a response was not its operation's"),
        (row.audit.stranded.count == 0, "keys were stranded"),
        (row.audit.lost.count == 0, "responses were lost"),
        (row.audit.drained, "the gauges did not return to zero"),
        (never("store-unavailable"), "a healthy store was blamed"),
    ];
    let own = row.scenario.targets.iter().map(|it| it.judge(row, plan));
    let all = (of_every_scenario
        .into_iter()
        .map(|(met, text)| (met, text.into())))
    .chain(own);
    let misses = all.filter(|(met, _)| !met).map(|(_, text)| text);
    misses.chain(row.outcome.clone().err()).collect()
}
