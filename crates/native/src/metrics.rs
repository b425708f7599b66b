//! One config's stats, which all of its workers add to.

use std::sync::Mutex;

use idempotency_core::config::Config;
use idempotency_core::metric_names::MetricIds;
use idempotency_core::{Counter, Load, Tally};

use crate::abi::{MetricId, MetricScope};
use crate::lock;

pub struct Metrics {
    pub ids: MetricIds<MetricId>,
    /// With how much this config has added to each gauge. `None` once Envoy has dropped the config.
    scope: Mutex<Option<(MetricScope, [i64; 4])>>,
}

impl Metrics {
    pub fn new(scope: MetricScope, config: &Config) -> Self {
        Self {
            ids: MetricIds::define(config, |kind, name| scope.define(kind, name)),
            scope: Mutex::new(Some((scope, [0; 4]))),
        }
    }

    pub fn count(&self, counter: Counter, tally: Tally) {
        if let Some(id) = self.ids.counters.get(&(counter, tally))
            && let Some((scope, _)) = &*lock(&self.scope)
        {
            scope.count(*id);
        }
    }

    pub fn set_memory_store(&self, used_percent: u64) {
        if let (Some(id), Some((scope, _))) = (self.ids.memory_store, &*lock(&self.scope)) {
            scope.set(id, used_percent);
        }
    }

    /// Moves the gauges by the change in one worker's load.
    pub fn follow(&self, old: Load, new: Load) {
        if old != new
            && let Some((scope, sums)) = &mut *lock(&self.scope)
        {
            let changes = old.gauges().into_iter().zip(new.gauges());
            for ((id, sum), (old, new)) in self.ids.gauges.iter().zip(sums).zip(changes) {
                let change = new as i64 - old as i64;
                *sum += change;
                id.iter().for_each(|id| scope.shift(*id, change));
            }
        }
    }

    /// The next config has the same gauges, so this one's part must not stay in them.
    pub fn close(&self) {
        if let Some((scope, sums)) = lock(&self.scope).take() {
            for (id, sum) in self.ids.gauges.iter().zip(sums) {
                id.iter().for_each(|id| scope.shift(*id, -sum));
            }
        }
    }
}
