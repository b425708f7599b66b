//! What keeps outcomes known, and lets the service be asked about those that are not.

use std::time::Duration;

use idempotency_core::model::caller::CallerSource;
use idempotency_core::model::{RECORD_HEADER, RUN_HEADER};
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, Route};
use crate::envoy::{self, IDLE_TIMEOUT};
use crate::settings::Settings;

/// gunicorn's, which is the shortest among common servers.
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(2);

pub fn check(site: &Site, found: &mut Findings) {
    for cluster in envoy::http1_services(site.bootstrap, site.manager.config) {
        idle_connections(cluster, found);
    }
    for lookup in site.settings.config.lookups() {
        site.cluster("lookup.cluster", &lookup.cluster, found);
    }
    shared_lookup(site, found);
    for route in &routes::keyed(site.manager.config.at("route_config")) {
        skipped_filter(site, route, found);
    }
}

fn shared_lookup(site: &Site, found: &mut Findings) {
    let config = &site.settings.config;
    let Some(lookup) = &config.policy.lookup else {
        return;
    };
    let mut services = routes::services(site.manager.config.at("route_config"));
    services.sort_unstable();
    services.dedup();
    if services.len() > 1
        && config
            .policies()
            .all(|it| it.lookup == config.policy.lookup)
    {
        found.warn(
            "lookup-of-another-service",
            format!(
                "cluster {} is asked about runs on all of {}; if it says not-run of another's, \
                 that one runs twice",
                lookup.cluster,
                services.join(", ")
            ),
            "unless they share their run ids, set `lookup` for each service under `routes`",
        );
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

pub fn label(settings: &Settings, found: &mut Findings) {
    let callers = || {
        settings
            .active()
            .filter_map(|it| it.caller.as_ref())
            .flatten()
    };
    let labels = settings.active().flat_map(|policy| &policy.label).flatten();
    for header in labels.filter_map(CallerSource::header) {
        if callers()
            .filter_map(CallerSource::header)
            .any(|it| it == header)
        {
            found.warn(
                "label-may-be-secret",
                format!(
                    "`label` stores the header {header}, which `caller` names too; if it is a \
                     credential, operators can read it"
                ),
                "label by a customer id that is no secret, such as a JWT claim",
            );
        }
    }
}
