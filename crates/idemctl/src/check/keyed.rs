//! The ways in which a keyed request can fare worse than one without a key.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_norway::Value;

use super::site::{self, FilterSite};
use crate::envoy::clusters::{self, IDLE_TIMEOUT, MAX_REQUESTS};
use crate::envoy::{Message, Plugin, TABLE, filters, mutations, routes};
use crate::wiring::trace::TRACE;

pub const CODE: &str = "keyed-differs";
/// gunicorn's, which is the shortest among common servers.
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(2);
/// These can set any header, and their config does not say which.
const SCRIPTED: [&str; 6] = [
    "dynamic_modules",
    "ext_authz",
    "ext_proc",
    "golang",
    "lua",
    "wasm",
];

/// What keeps outcomes known, and lets the service be asked about those that are not.
pub fn check_services(site: &FilterSite) {
    for service in site.bootstrap.http1_services(site.manager) {
        let (name, options) = (service.text("name"), clusters::http_options(service));
        let is_early = |timeout: Duration| !timeout.is_zero() && timeout < SHORTEST_KEEP_ALIVE;
        if !options.duration(IDLE_TIMEOUT).is_some_and(is_early)
            && options.number(MAX_REQUESTS) != Some(1)
        {
            site.place.warn(
                "service-closes-idle",
                format!(
                    "cluster {name} keeps idle connections for longer than some servers do \
                     (gunicorn: 2 s), and a request written to one as it closes has an unknown outcome"
                ),
                format!("set its {IDLE_TIMEOUT} under the server's keep-alive time, such as 1s"),
            );
        }
    }
    for lookup in site.settings.config.lookups() {
        site::cluster(site.bootstrap, &lookup.cluster, &site.place);
    }
}

/// The Wasm module edits a keyed request's headers, which makes Envoy choose its route again.
pub fn check_rerouting(site: &FilterSite) {
    let matched = routes::keyed(site.manager).flat_map(|route| route.config.each("match.headers"));
    let mut names = routes::cluster_headers(site.manager.at(TABLE));
    names.extend(matched.map(|condition| condition.text("name")));
    names.remove(":method");
    for (filter, header) in setters(site, &names) {
        site.place.warn(
            "route-may-differ",
            format!(
                "routes depend on {header}, which {filter} may change. A keyed request is routed \
                 by the new value, and others by the client's unless that filter clears the route"
            ),
            "make that filter clear the route cache, or use the native module",
        );
    }
}

/// What a request loses on its way through an origin.
pub fn check_origin(site: &FilterSite, origin: &Value) {
    let public = site.manager;
    if public.has("tracing") && !site.before.iter().any(|filter| filter["name"] == TRACE) {
        site.place.warn(
            CODE,
            "a keyed request reaches the service with only the trace headers that its client sent",
            "add envoy/filters/trace.yaml, or use the native module",
        );
    }
    let names_upstream = |log: &Value| {
        let formats = log.descendants().filter_map(Value::as_str);
        let formats: String = formats.collect();
        !formats.contains('%') || formats.contains("%UPSTREAM_HOST")
    };
    if public.list("access_log").iter().any(names_upstream) && !origin.has("access_log") {
        site.place.warn(
            CODE,
            "a keyed request's access log line has no upstream host and no response flags",
            "give the origin an access_log, or use the native module",
        );
    }
    let services = site.bootstrap.services(public).into_iter();
    let mut parts = services.chain([public]).flat_map(Value::descendants);
    if parts.any(|part| part.has("stateful_formatter") || part.flag("enable_trailers")) {
        let problem = "a keyed request and its response lose their trailers, and the case of their header names";
        let fix = "accept that, or use the native module (`idemctl add --native`)";
        site.place.warn(CODE, problem, fix);
    }
    let stripped = origin.list("route_config.internal_only_headers").iter();
    for (filter, header) in setters(site, &stripped.filter_map(Value::as_str).collect()) {
        site.place.warn(
            CODE,
            format!(
                "{filter} may set {header}, which internal_only_headers takes from a keyed request"
            ),
            "remove the client's copy with an early header mutation instead",
        );
    }
}

/// The filters before ours that may set one of these headers, each with that header.
fn setters<'a>(site: &FilterSite<'a>, headers: &BTreeSet<&'a str>) -> Vec<(&'a str, &'a str)> {
    let sets = |filter: &Value, header: &str| {
        let fields = [
            "header_name",
            "forward_payload_header",
            "forward_username_header",
        ];
        let mut named = fields.into_iter().flat_map(|field| filter.below(field));
        let is_it = |name: &Value| {
            name.as_str()
                .unwrap_or_default()
                .eq_ignore_ascii_case(header)
        };
        SCRIPTED.iter().any(|kind| filters::is_kind(filter, kind))
            || mutations::of_requests(filter).any(|mutation| mutations::touches(mutation, header))
            || (filters::is_kind(filter, "jwt_authn") && named.any(is_it))
    };
    let keeps_route =
        |filter: &&Value| !filter.below("clear_route_cache").any(|flag| *flag == true);
    let is_foreign = |filter: &&Value| filter["name"] != TRACE && !Plugin::is_in(filter);
    let pair = |filter: &'a Value| {
        let header = headers.iter().find(|header| sets(filter, header))?;
        Some((filter.text("name"), *header))
    };
    let filters = site.before.iter().filter(is_foreign).filter(keeps_route);
    filters.filter_map(pair).collect()
}
