//! Buffer limits, retries and redirects on the routes that keyed requests take.

use idempotency_core::config::{Module, Policy};
use serde_norway::Value;

use super::{Findings, Site, chain, retries};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::routes::{self, Route};
use crate::envoy::{self, BUFFER_LIMIT, CLUSTERS, DEFAULT_BUFFER_LIMIT, LISTENERS, order};

pub fn check(site: &Site, found: &mut Findings) {
    let listener_limit = site
        .manager
        .listener
        .number(BUFFER_LIMIT)
        .unwrap_or(DEFAULT_BUFFER_LIMIT);
    let listener_fix = format!("raise the listener's {BUFFER_LIMIT}");
    if !site.manager.config.has("route_config") {
        found.warn(
            "not-checked",
            "the routes are not in this file",
            "check the running Envoy, with --admin",
        );
        for policy in site.settings.active() {
            buffer(site, policy, listener_limit, &listener_fix, found);
        }
    }
    retries::twins(site, site.manager.config.at("route_config"), found);
    retries::missing_twins(site, found);
    let converts = site.after.iter().any(|it| order::converter(it).is_some());
    for route in &routes::with_calls(site.manager.config.at("route_config")) {
        for policy in site.settings.for_route(route) {
            let is_call = route.config.has("match.grpc");
            if is_call && !policy.grpc && !converts {
                continue;
            }
            match route.buffer_limit() {
                Some(limit) => {
                    let fix = format!("raise the buffer limit of {}", route.label());
                    buffer(site, policy, limit, &fix, found);
                }
                None => buffer(site, policy, listener_limit, &listener_fix, found),
            }
            // A request that gets its route only once it is converted goes inline.
            if policy.forward.is_none() || is_call {
                retries::of_inline(site, route, policy.send_once, found);
                internal_redirects(route, found);
            }
            second_meeting(site, route, found);
        }
    }
}

fn buffer(site: &Site, policy: &Policy, limit: u64, fix: &str, found: &mut Findings) {
    // The reader takes a detached request's body out of Envoy's buffer as it arrives.
    let is_drained = policy.forward.is_some() && chain::has_reader(site);
    let size = policy.max_request_size as u64;
    // The native module raises the limit by itself.
    if limit < size && !is_drained && site.plugin.module == Module::Wasm {
        found.error(
            "buffer-too-small",
            format!("Envoy buffers {limit} bytes of a request, but max_request_size is {size}"),
            format!("{fix}, or lower max_request_size"),
        );
    }
}

/// Envoy sends the redirected request through the filters again, with the same key.
fn internal_redirects(route: &Route, found: &mut Findings) {
    if route.follows_redirects() {
        found.error(
            "inline-redirect",
            format!(
                "{} follows redirects, so a keyed request meets its own record and is refused",
                route.label()
            ),
            "remove its internal redirects, or use the Wasm module with `forward` (`idemctl add` \
             without --inline)",
        );
    }
}

/// A route that leads back into this Envoy, to a filter that would find the first one's claim.
fn second_meeting(site: &Site, route: &Route, found: &mut Findings) {
    let names = route.clusters();
    let clusters = names
        .iter()
        .filter_map(|name| envoy::named(site.bootstrap, CLUSTERS, name));
    let addresses: Vec<_> = clusters.flat_map(envoy::endpoints).collect();
    let namespace = &site.settings.config.namespace;
    for listener in site.bootstrap.list(LISTENERS) {
        let leads_there = |address: &&Value| {
            let port = address.number("socket_address.port_value");
            let host = address.text("socket_address.address");
            let is_local = ["127.0.0.1", "::1", "localhost"].contains(&host);
            let internal = address.at("envoy_internal_address.server_listener_name");
            (is_local && port == listener.number("address.socket_address.port_value"))
                || (internal.is_string() && internal == listener.at("name"))
        };
        let shares_namespace = |plugin: &Plugin| {
            let settings = plugin.parse().ok().flatten();
            settings.is_some_and(|settings| settings.config.namespace == *namespace)
        };
        if addresses.iter().any(leads_there)
            && Plugin::find_all(listener).iter().any(shares_namespace)
        {
            let (route, listener) = (route.label(), envoy::place(listener));
            found.error(
                "namespace-met-twice",
                format!("{route} leads to {listener}, whose filter has the same namespace"),
                "keep the filter on one of the two (`idemctl add --listener`)",
            );
        }
    }
}
