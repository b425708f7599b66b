//! Compares the way from the filter to Redis with the tunnel that `add` would write.

use std::collections::HashSet;

use idempotency_core::config::{Role, StoreSettings};
use idempotency_core::store::redis::CONFIGURED_NODE;
use serde_norway::Value;

use super::finding::Place;
use super::generated::GeneratedPart;
use super::site;
use crate::envoy::compare::{self, Difference};
use crate::envoy::{Bootstrap, MANAGER, Message, Plugin, clusters, listeners};
use crate::settings::Settings;
use crate::wiring::tunnel;

pub const CODE: &str = "tunnel-differs";
const REWRITE: &str = "run `idemctl add --update` with --redis or --sentinel";

const TUNNEL: GeneratedPart = GeneratedPart {
    code: CODE,
    rewrite: REWRITE,
    warnings: &["max_connection_duration", "delayed_close_timeout"],
    effect,
};

fn effect(path: &str) -> &'static str {
    match path.rsplit('.').next().unwrap_or_default() {
        "auto_sni" => "Envoy mixes up the connections to different servers",
        "max_connection_duration" => "connections can stay on an old primary once its name moves",
        "delayed_close_timeout" => "a call can fail after Redis has hung up",
        "transport_socket" => "the servers that a Sentinel or a node names are reached without TLS",
        _ => "the filter cannot reach its store",
    }
}

/// These name a part, or tune it.
const FREE_FIELDS: [&str; 7] = [
    "circuit_breakers",
    "cluster",
    "codec_type",
    "connect_timeout",
    "dns_cache_config",
    "name",
    "stat_prefix",
];

/// For a tunnel that Kubernetes resources add. It may also be in another file.
pub fn check_added(added: &Bootstrap, store: &StoreSettings, place: &Place) {
    if store
        .cluster()
        .is_some_and(|name| added.cluster(name).is_some())
    {
        check(added, store, place);
    }
}

pub fn check(bootstrap: &Bootstrap, store: &StoreSettings, place: &Place) -> Option<()> {
    let (StoreSettings::Redis(redis), Some(name)) = (store, store.cluster()) else {
        return None;
    };
    let cluster = site::cluster(bootstrap, name, place)?;
    let manager = behind_bridge(bootstrap, cluster, place)?;
    let mut written = tunnel::write(redis.topology?, Value::Null, Vec::new());

    TUNNEL.check_options(written.hop.options(), cluster, place);
    // The router may be given by its name alone, and Envoy loads no listener without it.
    written.hop.manager().list_mut("http_filters").pop();
    let differences = compare::missing(written.hop.manager(), manager, &FREE_FIELDS);
    TUNNEL.report("the tunnel", differences, place);

    let seeds = site::cluster(bootstrap, target(manager, CONFIGURED_NODE)?, place)?;
    if let Some(wanted) = &written.nodes {
        let nodes = site::cluster(bootstrap, target(manager, "*")?, place)?;
        let mut differences = compare::missing(wanted, nodes, &FREE_FIELDS);
        if seeds.has("transport_socket") && !nodes.has("transport_socket") {
            let tls = seeds.at("transport_socket");
            differences.push(Difference::new("transport_socket", tls, &Value::Null));
        }
        let owner = format!("cluster {}", nodes.text("name"));
        TUNNEL.report(&owner, differences, place);
    } else if clusters::endpoints(seeds).count() > 1 {
        let name = seeds.text("name");
        let problem =
            format!("cluster {name} has several endpoints, so two requests could both win");
        let fix = "list one primary, or use a Redis Cluster as envoy/redis-cluster.yaml does";
        place.error(CODE, problem, fix);
    }
    Some(())
}

/// The connection manager that follows the bridge, on the listener that a cluster leads to.
fn behind_bridge<'a>(
    bootstrap: &Bootstrap<'a>,
    cluster: &Value,
    place: &Place,
) -> Option<&'a Value> {
    let listener = match clusters::internal_target(cluster) {
        Some(name) => site::listener(bootstrap, name, place)?,
        None => &Value::Null,
    };
    // Istio delivers the bridge apart from its listener.
    let is_bridge = |filter: &Value| {
        Plugin::find(filter, Role::Bridge).is_some()
            || (filter.has("config_discovery") && !filter.has("typed_config"))
    };
    let pairs =
        listeners::filter_chains(listener).flat_map(|chain| chain.list("filters").windows(2));
    let mut after_bridge = pairs.filter(|pair| is_bridge(&pair[0]));
    let manager = after_bridge.find_map(|pair| pair[1].find_all(MANAGER).next());
    if manager.is_none() {
        let name = cluster.text("name");
        let problem = format!(
            "cluster {name} does not lead to an internal listener with the bridge and the tunnel"
        );
        place.error(CODE, problem, REWRITE);
    }
    manager
}

/// The cluster to which a `CONNECT` for this domain is tunnelled.
fn target<'a>(manager: &'a Value, domain: &str) -> Option<&'a str> {
    let mut hosts = manager.list("route_config.virtual_hosts").iter();
    let host = hosts.find(|host| host.lists_name("domains", domain))?;
    let mut routes = host.list("routes").iter();
    let route = routes.find(|route| route.has("match.connect_matcher"))?;
    Some(route.text("route.cluster"))
}

/// Every bridge, whether or not a filter uses it.
pub fn check_bridges(bootstrap: &Bootstrap, place: &Place) {
    let (mut bridges, mut other_vms) = (Vec::new(), HashSet::new());
    for owner in bootstrap.listeners().iter().chain(bootstrap.clusters()) {
        for plugin in Plugin::find_all(owner) {
            match plugin.role() {
                Role::Bridge => bridges.push((owner, plugin)),
                _ => _ = other_vms.insert(plugin.vm_id()),
            }
        }
    }
    for (listener, bridge) in bridges {
        let place = &place.listener(listener);
        site::validate(Settings::of(&bridge), place);
        if !listener.has("internal_listener") {
            let problem =
                "the bridge is on a listener with an address, which opens Redis to its clients";
            let fix = "replace the address with `internal_listener: {}`";
            place.error("store-exposed", problem, fix);
        }
        if other_vms.contains(bridge.vm_id()) {
            let problem =
                "the bridge has the filter's vm_id, so the first store call crashes their VM";
            place.error(CODE, problem, "give it a vm_config.vm_id of its own");
        }
    }
}
