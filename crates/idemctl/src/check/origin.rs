//! The origin listener, through which the filter sends detached requests.

use std::time::Duration;

use serde_norway::Value;

use super::{Findings, Site, by_host, differences, hop, marks, retries};
use crate::envoy::message::{Message, same, seconds};
use crate::envoy::plugin::Plugin;
use crate::envoy::routes::{self, Route};
use crate::envoy::{self, CLUSTERS, Manager, filter_kinds, xds};

/// Filters that steer the router through the stream's state, which does not reach the origin.
const STEERING_FILTERS: [&str; 3] = ["dynamic_forward_proxy", "original_src", "stateful_session"];
/// Filter state that tells an `ORIGINAL_DST` cluster where to connect.
const DESTINATION: &str = "envoy.network.transport_socket.original_dst_address";
/// Header formatters whose value comes from the client's connection or stream.
const CLIENT_FORMATTERS: [&str; 8] = [
    "%CONNECTION_ID",
    "%DOWNSTREAM_",
    "%DYNAMIC_METADATA",
    "%FILTER_STATE",
    "%PER_REQUEST_STATE",
    "%PROTOCOL",
    "%REQUESTED_SERVER_NAME",
    "%TLS_",
];

pub fn check(site: &Site, found: &mut Findings) {
    let public = site.manager.config;
    let adds_routes = |name: &str| match &envoy::managers_behind(site.bootstrap, name)[..] {
        [] => {
            site.settings.forward_clusters().len() > 1
                && !routes::services(public.at("route_config")).contains(&name)
        }
        origins => !(origins.iter()).all(|origin| routes::are_alike(public, origin.config)),
    };
    by_host::check(site.settings, adds_routes, found);
    let policies = site.settings.for_server(site.manager).into_iter();
    for forward in policies.filter_map(|policy| policy.forward.as_ref()) {
        let name = &forward.cluster;
        found.place = site.manager.place();
        let Some(cluster) = site.cluster("forward.cluster", name, found) else {
            continue;
        };
        let Some(target) = envoy::internal_target(cluster) else {
            found.warn(
                "no-origin",
                format!(
                    "{name} leads to no internal listener, so keyed requests skip the routes' \
                     rewrites, and a refused connection counts as an unknown outcome"
                ),
                "forward through an origin listener, as envoy/envoy.yaml does",
            );
            continue;
        };
        let Some(listener) = site.internal_listener(target, found) else {
            continue;
        };
        found.place = envoy::place(listener);
        let origins = envoy::managers(listener);
        if origins.is_empty() || !Plugin::find_all(listener).is_empty() {
            found.error(
                "not-an-origin",
                format!("forward.cluster {name} leads here, but this is not an origin"),
                "give it an HTTP connection manager without the idempotency filter",
            );
            continue;
        }
        for origin in &origins {
            if !cluster.has(xds::ASSUMED) {
                hop::check(site, cluster, origin.config, found);
            }
            differences::check(site, origin.config, found);
            let names = routes::services(origin.config.at("route_config")).into_iter();
            let services = names.filter_map(|it| envoy::named(site.bootstrap, CLUSTERS, it));
            marks::check(origin.config, &services.collect::<Vec<_>>(), found);
            retries::of_unseen(origin.config, found);
            retries::twins(site, origin.config.at("route_config"), found);
            marks::cluster(origin.config, name, site.settings, found);
            same_routes(site.manager, origin, found);
            each_route(site, name, origin, found);
        }
    }
}

fn same_routes(public: &Manager, origin: &Manager, found: &mut Findings) {
    let [ours, theirs] = [origin, public].map(|manager| routes::comparable(manager.config));
    let has_same_service = routes::services(&ours) == routes::services(&theirs);
    if same(&ours, &theirs) || (has_same_service && routes::is_sidecar_inbound(public.config)) {
        return;
    }
    let tables = [origin, public].map(|it| it.config.text("rds.route_config_name"));
    if let [ours, theirs] = tables
        && ours != theirs
        && !theirs.is_empty()
    {
        return found.error(
            "origin-routes-differ",
            format!("its route table is {ours:?}, and that of {} is {theirs:?}, so keyed requests get 404 or another listener's routes", public.place()),
            format!("set its rds.route_config_name to {theirs:?}"),
        );
    }
    let differs = |host: &&Value| {
        !ours
            .list("virtual_hosts")
            .iter()
            .any(|twin| same(host, twin))
    };
    let host = theirs.list("virtual_hosts").iter().find(differs);
    let within = host.map(|host| format!(" in virtual host {}", host.text("name")));
    found.error(
        "origin-routes-differ",
        format!(
            "the routes differ from those of {}{}, so keyed requests are routed differently",
            public.place(),
            within.unwrap_or_default()
        ),
        "give both the same route_config; only timeouts and retries may differ",
    );
}

fn each_route(site: &Site, cluster: &str, origin: &Manager, found: &mut Findings) {
    let table = origin.config.at("route_config");
    let public = routes::keyed(site.manager.config.at("route_config"));
    for (index, route) in routes::keyed(table).iter().enumerate() {
        let policies = site.settings.for_route(route);
        let forwards = policies
            .into_iter()
            .filter_map(|policy| policy.forward.as_ref());
        let forwards = forwards.filter(|forward| *forward.cluster == *cluster);
        let Some(limit) = forwards.map(|forward| forward.timeout).min() else {
            continue;
        };
        timeouts(
            route,
            public.get(index),
            Duration::from_millis(limit),
            found,
        );
        retries::of_detached(site, origin.config, route, found);
        for need in needs_of_route(site, origin, route) {
            needs_client(&format!("{need} in {}", route.label()), found);
        }
    }
    let on_origin: Vec<_> = origin.filters().iter().flat_map(filter_kinds).collect();
    for filter in site.before {
        let sets_subset = filter
            .descendants()
            .iter()
            .any(|value| *value == "envoy.lb");
        let steers = |kind: &&str| sets_subset || STEERING_FILTERS.contains(kind);
        for kind in filter_kinds(filter).into_iter().filter(steers) {
            if !on_origin.contains(&kind) {
                needs_client(&format!("the {kind} filter"), found);
            }
        }
    }
}

/// `twin` is the same route on the public listener.
fn timeouts(route: &Route, twin: Option<&Route>, forward: Duration, found: &mut Findings) {
    let (label, own) = (route.label(), route.patience());
    let wanted = twin.map_or(own, Route::patience);
    if own < wanted.min(forward) {
        found.error(
            "origin-timeout-too-short",
            format!(
                "{label} gives up after {}, sooner than on the public listener",
                seconds(own)
            ),
            "give both the same timeout and per_try_timeout",
        );
    } else if own.min(forward) != wanted && wanted != Duration::MAX {
        let (keyed, wanted) = (seconds(own.min(forward)), seconds(wanted));
        found.warn(
            "keyed-differs",
            format!("{label} waits {wanted}, but {keyed} for a keyed request"),
            "give the origin the same timeout, and keep forward.timeout above it",
        );
    }
}

fn needs_client(what: &str, found: &mut Findings) {
    found.error(
        "origin-lacks-client",
        format!("{what} depends on the client's connection or stream, which the origin lacks"),
        "remove it, or do without `forward` (`idemctl add --inline`)",
    );
}

fn needs_of_route(site: &Site, origin: &Manager, route: &Route) -> Vec<String> {
    let mut needs = Vec::new();
    let mut note = |owner: &Value, fields: &[&str]| {
        needs.extend(
            fields
                .iter()
                .filter(|field| owner.has(field))
                .map(|field| field.to_string()),
        );
    };
    note(
        route.config,
        &[
            "match.tls_context",
            "match.dynamic_metadata",
            "match.filter_state",
        ],
    );
    for policy in route.config.list("route.hash_policy") {
        note(policy, &["filter_state"]);
    }
    let mut filters = origin.filters().iter().flat_map(Value::descendants);
    let sets_destination = filters.any(|it| it.text("object_key") == DESTINATION);
    let clusters = route.clusters();
    for cluster in clusters
        .iter()
        .filter_map(|name| envoy::named(site.bootstrap, CLUSTERS, name))
    {
        let follows_client = cluster.text("type") == "ORIGINAL_DST"
            || cluster.text("protocol_selection") == "USE_DOWNSTREAM_PROTOCOL"
            || envoy::http_options(cluster).has("use_downstream_protocol_config")
            || !cluster
                .find_all(".ProxyProtocolUpstreamTransport")
                .is_empty();
        if follows_client && !(sets_destination && cluster.text("type") == "ORIGINAL_DST") {
            needs.push(format!("cluster {}", cluster.text("name")));
        }
    }
    // The origin learns the client's address, but no more, from X-Forwarded-For.
    let public = site.manager.config;
    let knows_address = public.flag("use_remote_address") && !public.flag("skip_xff_append");
    let known = match knows_address {
        true => "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%",
        false => "",
    };
    let lists = ["request_headers_to_add", "response_headers_to_add"];
    for added in lists.iter().flat_map(|list| route.added_headers(list)) {
        let value = added.text("header.value");
        if CLIENT_FORMATTERS
            .iter()
            .any(|start| value.replace(known, "").contains(start))
        {
            needs.push(format!("the header {}: {value}", added.text("header.key")));
        }
    }
    needs
}
