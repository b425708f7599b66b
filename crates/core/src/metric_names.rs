//! The filter's stats. Their names are the same on both modules, below Envoy's own prefix.

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::{Counter, Tally};

/// In the order of [`Load::gauges`](crate::Load::gauges).
const GAUGES: [&str; 4] = [
    "idempotency.in_flight",
    "idempotency.bytes_held",
    "idempotency.pending_writes",
    "idempotency.queued",
];

#[derive(Clone, Copy)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

/// The id that a host has for each stat. One that Envoy refused to define has none.
pub struct MetricIds<Id> {
    pub counters: FxHashMap<(Counter, Tally), Id>,
    pub gauges: [Option<Id>; 4],
    pub store_latency: Option<Id>,
    pub memory_store: Option<Id>,
}

impl<Id> MetricIds<Id> {
    /// Defines every stat at once, so that a counter's first event shows as a rise from zero.
    pub fn define(config: &Config, define: impl Fn(MetricKind, &str) -> Option<Id>) -> Self {
        let mut counters = FxHashMap::default();
        for tally in tallies(config) {
            let route = (tally.route).and_then(|place| config.route_names.get(usize::from(place)));
            let route = route.map_or(String::new(), |name| format!("route.{name}."));
            let observed = if tally.observed { "observed." } else { "" };
            for counter in Counter::all() {
                let event = counter.name().replace('-', "_");
                let name = format!("idempotency.{route}{observed}{event}");
                if let Some(id) = define(MetricKind::Counter, &name) {
                    counters.insert((counter, tally), id);
                }
            }
        }
        Self {
            counters,
            gauges: GAUGES.map(|name| define(MetricKind::Gauge, name)),
            store_latency: define(MetricKind::Histogram, "idempotency.store_latency_ms"),
            memory_store: define(MetricKind::Gauge, "idempotency.memory_store_used_percent"),
        }
    }
}

/// Each set of counters that this config can add to.
fn tallies(config: &Config) -> Vec<Tally> {
    let own = config.policies().map(Tally::of);
    let mut tallies = (own.flat_map(|tally| [tally, tally.total(), Tally::default()])).collect();
    crate::model::sort(&mut tallies);
    tallies.dedup();
    tallies
}
