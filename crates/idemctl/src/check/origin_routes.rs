//! Finds a filter's origins, and holds their routes against the public listener's: they must be
//! the same, and must work without the client's connection.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_norway::Value;

use super::finding::Findings;
use super::origin::{self, Origin};
use super::site::{self, FilterSite};
use super::{generated, keyed, retries};
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::routes::{self, Route};
use crate::envoy::{clusters, compare, filters};

pub const CODE: &str = "origin-routes-differ";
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

pub fn check(site: &FilterSite, findings: &mut Findings) {
    let policies = site
        .settings
        .for_server(site.listener, site.chain)
        .into_iter();
    let names: BTreeSet<_> = policies
        .filter_map(|policy| Some(&*policy.forward.as_ref()?.cluster))
        .collect();
    for name in names {
        findings.place = listeners::label(site.listener);
        let Some(origin) = find(site, name, findings) else {
            continue;
        };
        origin::check(
            site.bootstrap,
            &site.settings,
            site.manager,
            &origin,
            findings,
        );
        keyed::check_origin(site, origin.manager, findings);
        retries::check_twins(site, origin.manager, findings);
        if has_same_routes(site, origin.manager, findings) {
            timeouts(site, &origin, findings);
        }
        for (route, _) in &origin.routes {
            retries::check_edited_limit(site, route, findings);
        }
        for need in client_needs(site, &origin) {
            findings.error(
                "origin-lacks-client",
                format!(
                    "{need} depends on the client's connection or stream, which the origin lacks"
                ),
                "remove it, or do without `forward` (`idemctl add --inline`)",
            );
        }
    }
}

fn find<'a>(site: &'a FilterSite, name: &str, findings: &mut Findings) -> Option<Origin<'a>> {
    let cluster = site::cluster(site.bootstrap, "forward.cluster", name, findings)?;
    let Some(target) = clusters::internal_target(cluster) else {
        findings.warn(
            "no-origin",
            format!(
                "{name} leads to no internal listener, so keyed requests skip the routes' \
                 rewrites, and a refused connection counts as an unknown outcome"
            ),
            "forward through an origin listener, as envoy/envoy.yaml does",
        );
        return None;
    };
    let listener = site::internal_listener(site.bootstrap, target, findings)?;
    findings.place = listeners::label(listener);
    match Vec::from_iter(listener.find_all(MANAGER))[..] {
        [manager] if !Plugin::is_in(listener) => {
            Some(Origin::new(cluster, manager, &site.settings))
        }
        _ => {
            let problem = format!("forward.cluster {name} leads here, but this is not an origin");
            let fix = "give it one HTTP connection manager, without the idempotency filter";
            findings.error(origin::CODE, problem, fix);
            None
        }
    }
}

fn has_same_routes(site: &FilterSite, origin: &Value, findings: &mut Findings) -> bool {
    // Istio writes a sidecar's table, and `add` only the part of it that matters.
    if routes::is_sidecar_inbound(site.manager)
        && routes::services(site.manager) == routes::services(origin)
    {
        return true;
    }
    let differences =
        compare::differences(&routes::routing(site.manager), &routes::routing(origin));
    if let Some(first) = differences.first() {
        let (what, public) = (generated::describe(first), listeners::label(site.listener));
        findings.error(
            CODE,
            format!("the origin {what}, unlike {public}, so keyed requests are routed differently"),
            format!(
                "{}; only timeouts and retries may differ",
                generated::fix(first)
            ),
        );
    }
    differences.is_empty()
}

fn timeouts(site: &FilterSite, origin: &Origin, findings: &mut Findings) {
    // Both have the same routes in the same order, and `origin.routes` has some of them.
    let mut pairs = routes::keyed(origin.manager).zip(routes::keyed(site.manager));
    for (route, policies) in &origin.routes {
        let public = pairs.find(|(own, _)| std::ptr::eq(own.config, route.config));
        let own = route.first_attempt_timeout();
        let wanted = public.map_or(own, |(_, public)| public.first_attempt_timeout());
        let forwards = policies.iter().filter_map(|policy| policy.forward.as_ref());
        let forward = forwards.map(|forward| forward.timeout).min();
        let forward = forward.map_or(Duration::MAX, Duration::from_millis);
        if own < wanted.min(forward) {
            findings.error(
                CODE,
                format!(
                    "{} has a timeout of {own:?}, shorter than on the public listener",
                    route.label()
                ),
                "give both the same timeout and per_try_timeout",
            );
        } else if own.min(forward) != wanted && wanted != Duration::MAX {
            findings.warn(
                keyed::CODE,
                format!(
                    "{} waits {wanted:?}, but {:?} for a keyed request",
                    route.label(),
                    own.min(forward)
                ),
                "give the origin the same timeout, and keep forward.timeout above it",
            );
        }
    }
}

/// The routes' conditions, clusters and headers, and the earlier filters, that need the client.
fn client_needs(site: &FilterSite, origin: &Origin) -> Vec<String> {
    let on_origin = origin.manager.at("http_filters");
    let sets_destination = on_origin
        .descendants()
        .any(|part| part.text("object_key") == DESTINATION);
    let mut needs = Vec::new();
    for service in site.bootstrap.services(origin.manager) {
        let name = service.text("name");
        let follows_client = (service.variant("type") == "ORIGINAL_DST" && !sets_destination)
            || clusters::follows_client_protocol(service)
            || service.contains_type(".ProxyProtocolUpstreamTransport");
        if follows_client
            && origin
                .routes
                .iter()
                .any(|(route, _)| route.clusters().contains(&name))
        {
            needs.push(format!("cluster {name}"));
        }
    }
    for (route, _) in &origin.routes {
        let own = needs_of_route(site.manager, route).into_iter();
        needs.extend(own.map(|need| format!("{need} in {}", route.label())));
    }
    let copied: Vec<_> = origin
        .manager
        .list("http_filters")
        .iter()
        .flat_map(filters::kinds)
        .collect();
    for filter in site.before {
        let sets_subset = filter.descendants().any(|part| part == "envoy.lb");
        let is_needed = |kind: &&str| {
            (sets_subset || STEERING_FILTERS.contains(kind)) && !copied.contains(kind)
        };
        let kinds = filters::kinds(filter).into_iter().filter(is_needed);
        needs.extend(kinds.map(|kind| format!("the {kind} filter")));
    }
    needs
}

fn needs_of_route(public: &Value, route: &Route) -> Vec<String> {
    let fields = [
        "match.tls_context",
        "match.dynamic_metadata",
        "match.filter_state",
    ];
    let fields = fields.into_iter().filter(|field| route.config.has(field));
    let mut needs: Vec<_> = fields.map(String::from).collect();
    let mut hashes = route.config.list("route.hash_policy").iter();
    needs.extend(
        hashes
            .any(|hash| hash.has("filter_state"))
            .then(|| "hash_policy.filter_state".into()),
    );
    // The origin learns the client's address, but no more, from X-Forwarded-For.
    let known = match public.flag("use_remote_address") && !public.flag("skip_xff_append") {
        true => "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%",
        false => "",
    };
    let lists = ["request_headers_to_add", "response_headers_to_add"];
    for added in lists.iter().flat_map(|list| route.added_headers(list)) {
        let value = added.text("header.value");
        let unknown = value.replace(known, "");
        if CLIENT_FORMATTERS
            .iter()
            .any(|start| unknown.contains(start))
        {
            needs.push(format!("the header {}: {value}", added.text("header.key")));
        }
    }
    needs
}
