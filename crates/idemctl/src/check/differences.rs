//! The ways in which stock Envoy makes a keyed request differ on the Wasm module.

use std::collections::BTreeSet;

use idempotency_core::config::Module;
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, CLUSTERS, TRACE, filter_kinds, mutations, routes};

const CODE: &str = "keyed-differs";
const USE_NATIVE: &str = "accept that, or use the native module (`idemctl add --native`)";
/// These can set any header, and their config does not say which.
const SCRIPTED: [&str; 6] = [
    "dynamic_modules",
    "ext_authz",
    "ext_proc",
    "golang",
    "lua",
    "wasm",
];

pub fn rerouting(site: &Site, found: &mut Findings) {
    if site.plugin.module == Module::Native {
        return;
    }
    let table = site.manager.config.at("route_config");
    let keyed = routes::keyed(table);
    let conditions = keyed.iter().flat_map(|it| it.config.list("match.headers"));
    let chosen = table
        .descendants()
        .into_iter()
        .flat_map(routes::cluster_headers);
    let names = conditions.map(|it| it.text("name")).chain(chosen);
    let names: BTreeSet<_> = names.filter(|it| *it != ":method").collect();
    for (filter, header) in setters(site, &names) {
        found.warn(
            "route-may-differ",
            format!(
                "routes depend on {header}, which {filter} may change. A keyed request is routed \
                 by the new value, and others by the client's unless that filter clears the route"
            ),
            "make that filter clear the route cache, or use the native module",
        );
    }
}

pub fn check(site: &Site, origin: &Value, found: &mut Findings) {
    let public = site.manager.config;
    if public.has("tracing") && !site.before.iter().any(|it| it.text("name") == TRACE) {
        found.warn(
            CODE,
            "a keyed request reaches the service with only the trace headers that its client sent",
            "add envoy/filters/trace.yaml, or use the native module",
        );
    }
    let names_upstream = |log: &Value| {
        let formats = log.descendants().into_iter().filter_map(Value::as_str);
        let formats: String = formats.collect();
        !formats.contains('%') || formats.contains("%UPSTREAM_HOST")
    };
    if public.list("access_log").iter().any(names_upstream) && !origin.has("access_log") {
        found.warn(
            CODE,
            "a keyed request's access log line has no upstream host and no response flags",
            "give the origin an access_log, or use the native module",
        );
    }
    let services = routes::services(public.at("route_config"));
    let services = services
        .iter()
        .filter_map(|it| envoy::named(site.bootstrap, CLUSTERS, it));
    let mut parts = services.chain([public]).flat_map(Value::descendants);
    if parts.any(|it| it.has("stateful_formatter") || it.flag("enable_trailers")) {
        let problem = "a keyed request and its response lose their trailers, and the case of their header names";
        found.warn(CODE, problem, USE_NATIVE);
    }
    let stripped = origin.list("route_config.internal_only_headers").iter();
    for (filter, header) in setters(site, &stripped.filter_map(Value::as_str).collect()) {
        found.warn(
            CODE,
            format!(
                "{filter} may set {header}, which internal_only_headers takes from a keyed request"
            ),
            "remove the client's copy with an early header mutation instead",
        );
    }
}

/// The filters before ours that may set one of these headers, each with that header.
fn setters<'a>(site: &Site<'a>, headers: &BTreeSet<&'a str>) -> Vec<(&'a str, &'a str)> {
    let sets = |filter: &Value, header: &str| {
        let is_named = |part: &Value| {
            let fields = [
                "header_name",
                "forward_payload_header",
                "forward_username_header",
            ];
            fields
                .iter()
                .any(|it| part.text(it).eq_ignore_ascii_case(header))
        };
        let parts = filter.descendants();
        !parts.iter().any(|it| it.flag("clear_route_cache"))
            && (filter_kinds(filter).iter().any(|it| SCRIPTED.contains(it))
                || mutations::of_requests(filter).any(|it| mutations::touches(it, header))
                || (filter_kinds(filter).contains(&"jwt_authn") && parts.into_iter().any(is_named)))
    };
    let is_foreign = |it: &&Value| it.text("name") != TRACE && Plugin::find_all(it).is_empty();
    let pair = |filter: &'a Value| {
        let header = headers.iter().find(|header| sets(filter, header))?;
        Some((filter.text("name"), *header))
    };
    site.before
        .iter()
        .filter(is_foreign)
        .filter_map(pair)
        .collect()
}
