//! The wiring that `store.redis.topology` needs behind the bridge.

use std::time::Duration;

use idempotency_core::config::Topology;
use idempotency_core::store::redis::CONFIGURED_NODE;
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::{self, CLUSTERS};

const FIX: &str = "let `idemctl add --update` write the store, with --redis or --sentinel";
const LIFETIME: &str = "common_http_protocol_options.max_connection_duration";
/// With the second that a name may take to be resolved again, a move is followed within five.
const LONGEST_LIFETIME: Duration = Duration::from_secs(4);

/// `cluster` leads to the bridge, and `manager` is the filter after it.
pub fn check(
    site: &Site,
    topology: Topology,
    cluster: &Value,
    manager: &Value,
    found: &mut Findings,
) {
    let (name, options) = (cluster.text("name"), envoy::http_options(cluster));
    let mut lacks = |what: &str| found.error("broken-tunnel", what, FIX);
    if !options.flag("upstream_http_protocol_options.auto_sni") {
        lacks(&format!(
            "cluster {name} has no auto_sni, so Envoy mixes up the connections to different servers"
        ));
    }
    let Some(seed) = target(manager, CONFIGURED_NODE) else {
        return lacks(&format!(
            "the store's listener has no CONNECT route for {CONFIGURED_NODE}"
        ));
    };
    if topology != Topology::Single {
        let nodes = target(manager, "*").and_then(|it| envoy::named(site.bootstrap, CLUSTERS, it));
        let filters = manager.list("http_filters").iter();
        let resolves = filters
            .flat_map(envoy::filter_kinds)
            .any(|it| it == "dynamic_forward_proxy");
        let is_dynamic = |it: &&Value| {
            !it.find_all("dynamic_forward_proxy.v3.ClusterConfig")
                .is_empty()
        };
        let Some(nodes) = nodes.filter(is_dynamic).filter(|_| resolves) else {
            return lacks(
                "the store's listener has no dynamic_forward_proxy filter, route and cluster, to \
                 reach the servers that a Sentinel or a node names",
            );
        };
        let seed = envoy::named(site.bootstrap, CLUSTERS, seed);
        if seed.is_some_and(|it| it.has("transport_socket") && !nodes.has("transport_socket")) {
            lacks("the cluster of the named servers lacks the TLS that the configured ones have");
        }
    }
    let Some(seed) = site.cluster("the store's listener", seed, found) else {
        return;
    };
    if topology != Topology::Single {
        return;
    }
    one_host(seed, found);
    let lifetime = options.duration(LIFETIME);
    if lifetime.is_none_or(|it| it.is_zero() || it > LONGEST_LIFETIME) {
        found.warn(
            "stays-on-old-primary",
            "when the primary's name or address moves and the old one stays writable, open \
             connections go on using it",
            format!("set {LIFETIME}: 2s on cluster {name}"),
        );
    }
}

fn one_host(cluster: &Value, found: &mut Findings) {
    let name = cluster.text("name");
    if envoy::endpoints(cluster).count() > 1 {
        found.error(
            "several-redis-hosts",
            format!("cluster {name} has several hosts, so two copies of a request could both win"),
            "list one primary, or use a Redis Cluster as envoy/redis-cluster.yaml does",
        );
    }
}

/// The cluster to which a `CONNECT` for this domain is tunnelled.
fn target<'a>(manager: &'a Value, domain: &str) -> Option<&'a str> {
    let hosts = manager.list("route_config.virtual_hosts");
    let host = hosts
        .iter()
        .find(|it| it.list("domains").iter().any(|name| name == domain))?;
    let mut routes = host.list("routes").iter();
    let route = routes.find(|it| it.has("match.connect_matcher"))?;
    let mut upgrades = route.list("route.upgrade_configs").iter();
    upgrades
        .any(|it| it.has("connect_config"))
        .then(|| route.text("route.cluster"))
}
