//! What an operator relies on: observe mode, metrics, logs, alerts and the dashboard.

extern crate support;

mod logs;
mod metrics;
mod monitoring;
mod observe;
mod rate_limit;
mod scrape;
mod skip_route;
