//! What keeps outcomes known, and lets the service be asked about those that are not.

use std::time::Duration;

use idempotency_core::model::{RECORD_HEADER, RUN_HEADER};
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, Route};
use crate::envoy::{self, IDLE_TIMEOUT};

/// gunicorn's, which is the shortest among common servers.
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(2);

pub fn check(site: &Site, found: &mut Findings) {
    for cluster in envoy::http1_services(site.bootstrap, site.manager.config) {
        idle_connections(cluster, found);
    }
    for lookup in site.settings.config.lookups() {
        site.cluster("lookup.cluster", &lookup.cluster, found);
    }
    for route in &routes::keyed(site.manager.config.at("route_config")) {
        skipped_filter(site, route, found);
    }
}

fn idle_connections(cluster: &Value, found: &mut Findings) {
    let (name, options) = (cluster.text("name"), envoy::http_options(cluster));
    let is_early = |timeout: Duration| !timeout.is_zero() && timeout < SHORTEST_KEEP_ALIVE;
    if !options.duration(IDLE_TIMEOUT).is_some_and(is_early)
        && options.number(envoy::limits::MAX_REQUESTS) != Some(1)
    {
        found.warn(
            "service-closes-idle",
            format!(
                "cluster {name} keeps idle connections for longer than some servers do (gunicorn: \
                 2 s), and a request written to one as it closes has an unknown outcome"
            ),
            format!("set its {IDLE_TIMEOUT} under the server's keep-alive time, such as 1s"),
        );
    }
}

fn skipped_filter(site: &Site, route: &Route, found: &mut Findings) {
    let name = site.manager.filters().get(site.before.len());
    let name = name.map(|it| it.text("name")).unwrap_or_default();
    let skips = |owner: &Value| owner.at("typed_per_filter_config")[name].flag("disabled");
    if !skips(route.config) && !skips(route.host) {
        return;
    }
    let lacks = |name: &&str| {
        let mut conditions = route.config.list("match.headers").iter();
        conditions.any(|it| {
            it.text("name").eq_ignore_ascii_case(name) && *it.at("present_match") == false
        })
    };
    let (config, route) = (&site.settings.config, route.label());
    if config.lookups().next().is_some() {
        found.warn(
            "route-skips-filter",
            format!("{route} skips the filter, so it does not refuse clients the lookup's path"),
            "remove that route, or have the service demand the token of lookup.token_env",
        );
    }
    if config.sends_ids() && ![RECORD_HEADER, RUN_HEADER].iter().all(lacks) {
        found.warn(
            "route-skips-filter",
            format!(
                "{route} skips the filter, so a client's own Idempotency-Run reaches the service"
            ),
            "match only requests without it, as envoy/routes/skip-unkeyed.yaml does",
        );
    }
}
