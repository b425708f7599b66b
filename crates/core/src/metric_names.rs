//! The names of the stats, which are the same on both modules below Envoy's own prefix.

use crate::config::Config;
use crate::{Counter, Tally};

/// In the order of [`Load::gauges`](crate::Load::gauges).
pub const GAUGES: [&str; 4] = [
    "idempotency.in_flight",
    "idempotency.bytes_held",
    "idempotency.pending_writes",
    "idempotency.queued",
];
pub const STORE_LATENCY: &str = "idempotency.store_latency_ms";
pub const MEMORY_STORE: &str = "idempotency.memory_store_used_percent";

/// Each counter of each tally, and its name. A host defines them all at once, so that a first event
/// shows as a rise from zero.
pub fn counters(config: &Config) -> impl Iterator<Item = ((Counter, Tally), String)> {
    let own = config.policies().map(Tally::of);
    let all = own.flat_map(|it| [it, it.total(), Tally::default()]);
    let mut tallies: Vec<_> = all.collect();
    crate::model::sort(&mut tallies);
    tallies.dedup();
    tallies.into_iter().flat_map(|tally| {
        let route = tally
            .route
            .and_then(|it| config.route_names.get(usize::from(it)));
        let route = route.map(|it| format!("route.{it}.")).unwrap_or_default();
        let observed = if tally.observed { "observed." } else { "" };
        Counter::all().map(move |counter| {
            let name = counter.name().replace('-', "_");
            (
                (counter, tally),
                format!("idempotency.{route}{observed}{name}"),
            )
        })
    })
}
