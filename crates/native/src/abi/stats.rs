//! One config's counters and gauges, which any thread may change.
//!
//! SAFETY, for every call here: invariant 5.

use std::ptr::null;

use idempotency_core::metric_names::MetricKind;

use super::{RawBytes, RawPointer, calls};

#[derive(Clone, Copy)]
pub struct MetricId(pub(super) usize);

/// The config that owns the stats. Only `hooks` makes one, and the plugin drops it before Envoy
/// frees that config.
pub struct MetricScope(RawPointer);

// SAFETY: Envoy's counters and gauges are atomic, and their table is fixed once the config is made.
unsafe impl Send for MetricScope {}

impl MetricScope {
    pub(super) fn new(config: RawPointer) -> Self {
        Self(config)
    }

    /// Stats can be defined only while the config is being made. After that, this gives `None`.
    pub fn define(&self, kind: MetricKind, name: &str) -> Option<MetricId> {
        let define = match kind {
            MetricKind::Counter => calls::http_filter_config_define_counter,
            MetricKind::Gauge => calls::http_filter_config_define_gauge,
            MetricKind::Histogram => calls::http_filter_config_define_histogram,
        };
        let mut id = 0;
        (unsafe { define(self.0, RawBytes::of(name), null(), 0, &mut id) } == 0)
            .then_some(MetricId(id))
    }

    pub fn count(&self, counter: MetricId) {
        unsafe { calls::http_filter_config_increment_counter(self.0, counter.0, null(), 0, 1) };
    }

    pub fn shift(&self, gauge: MetricId, change: i64) {
        let shift = match change {
            0 => return,
            ..0 => calls::http_filter_config_decrement_gauge,
            1.. => calls::http_filter_config_increment_gauge,
        };
        unsafe { shift(self.0, gauge.0, null(), 0, change.unsigned_abs()) };
    }

    pub fn set(&self, gauge: MetricId, value: u64) {
        unsafe { calls::http_filter_config_set_gauge(self.0, gauge.0, null(), 0, value) };
    }
}
