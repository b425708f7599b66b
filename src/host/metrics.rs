//! Envoy stats. Changes are gathered, and sent once for each callback.

use idempotency_core::config::Config;
use idempotency_core::metric_names::MetricIds;
use idempotency_core::{Counter, Load, Tally};

use super::abi;

pub struct Metrics {
    pub ids: MetricIds<u32>,
    unsent: Vec<(u32, i64)>,
    /// This root's share of the gauges. All workers add to them, so only changes are sent.
    sent_load: Load,
}

impl Metrics {
    pub fn new(config: &Config) -> Self {
        Self {
            ids: MetricIds::define(config, abi::define_metric),
            unsent: Vec::new(),
            sent_load: Load::default(),
        }
    }

    pub fn count(&mut self, counter: Counter, tally: Tally) {
        let Some(&id) = self.ids.counters.get(&(counter, tally)) else {
            return;
        };
        match self.unsent.iter_mut().find(|unsent| unsent.0 == id) {
            Some(unsent) => unsent.1 += 1,
            None => self.unsent.push((id, 1)),
        }
    }

    pub fn flush(&mut self, load: Load) {
        let sent = std::mem::replace(&mut self.sent_load, load).gauges();
        for ((id, sent), value) in self.ids.gauges.iter().zip(sent).zip(load.gauges()) {
            if let Some(id) = id.filter(|_| value != sent) {
                self.unsent.push((id, value as i64 - sent as i64));
            }
        }
        for (id, change) in self.unsent.drain(..) {
            abi::add_to_metric(id, change);
        }
    }
}
