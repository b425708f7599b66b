//! Envoy stats. Changes are gathered, and sent once for each callback.

use proxy_wasm::hostcalls;
use proxy_wasm::types::MetricType;

use idempotency_core::config::Config;
use idempotency_core::metric_names::{MetricIds, MetricKind};
use idempotency_core::{Counter, Load, Tally};

pub struct Metrics {
    pub ids: MetricIds<u32>,
    unsent: Vec<(u32, i64)>,
    /// This root's share of the gauges. All workers add to them, so only changes are sent.
    sent_load: Load,
}

fn define(kind: MetricKind, name: &str) -> Option<u32> {
    let kind = match kind {
        MetricKind::Counter => MetricType::Counter,
        MetricKind::Gauge => MetricType::Gauge,
        MetricKind::Histogram => MetricType::Histogram,
    };
    hostcalls::define_metric(kind, name).ok()
}

/// Sets a gauge, or adds a value to a histogram.
pub fn record(id: Option<u32>, value: u64) {
    if let Some(id) = id {
        let _ = hostcalls::record_metric(id, value);
    }
}

impl Metrics {
    pub fn new(config: &Config) -> Self {
        Self {
            ids: MetricIds::define(config, define),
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
            let _ = hostcalls::increment_metric(id, change);
        }
    }
}
