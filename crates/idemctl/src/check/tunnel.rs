//! Compares the way from the filter to Redis with the tunnel that `add` would write.

use std::collections::HashSet;

use idempotency_core::config::{Role, Store};
use idempotency_core::store::direct::SEED;
use serde_norway::Value;

use super::finding::Findings;
use super::finding::Severity::{Error, Warning};
use super::generated::{self, GeneratedPart};
use super::site;
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::clusters;
use crate::envoy::compare::{self, Difference};
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::settings::Settings;
use crate::wiring::tunnel;

pub const CODE: &str = "tunnel-differs";
const REWRITE: &str = "run `idemctl add --update` with --redis or --sentinel";

const TUNNEL: GeneratedPart = GeneratedPart {
    code: CODE,
    rewrite: REWRITE,
    effects: &[
        (
            "auto_sni",
            Error,
            "Envoy mixes up the connections to different servers",
        ),
        (
            "max_connection_duration",
            Warning,
            "open connections can stay on an old primary after its name has moved",
        ),
        (
            "delayed_close_timeout",
            Warning,
            "a call can fail after Redis has hung up",
        ),
        (
            "transport_socket",
            Error,
            "the servers that a Sentinel or a node names are reached without TLS",
        ),
        ("", Error, "the filter cannot reach its store"),
    ],
};

/// These name a part, or tune it.
const FREE_FIELDS: [&str; 9] = [
    "circuit_breakers",
    "cluster",
    "codec_type",
    "connect_timeout",
    "dns_cache_config",
    "explicit_http_config",
    "idle_timeout",
    "name",
    "stat_prefix",
];

/// For a tunnel that Kubernetes resources add. It may also be in another file.
pub fn check_added(added: &Bootstrap, store: &Store, findings: &mut Findings) {
    if store
        .cluster()
        .is_some_and(|name| added.cluster(name).is_some())
    {
        check(added, store, findings);
    }
}

pub fn check(bootstrap: &Bootstrap, store: &Store, findings: &mut Findings) -> Option<()> {
    let (Store::Redis(redis), Some(name)) = (store, store.cluster()) else {
        return None;
    };
    let cluster = site::cluster(bootstrap, "store.redis.cluster", name, findings)?;
    let manager = behind_bridge(bootstrap, cluster, findings)?;
    let mut written = tunnel::write(redis.topology?, Value::Null, Value::Null);

    let mut differences = generated::http2(cluster);
    let options = clusters::http_options(cluster);
    differences.extend(compare::missing(
        written.hop.options(),
        options,
        &FREE_FIELDS,
    ));
    TUNNEL.report(&format!("cluster {name}"), differences, findings);
    // The router may be given by its name alone, and Envoy loads no listener without it.
    written.hop.manager().list_mut("http_filters").pop();
    let differences = compare::missing(written.hop.manager(), manager, &FREE_FIELDS);
    TUNNEL.report("the tunnel", differences, findings);

    let seeds = site::cluster(bootstrap, "the tunnel", target(manager, SEED)?, findings)?;
    if let Some(wanted) = &written.nodes {
        let nodes = site::cluster(bootstrap, "the tunnel", target(manager, "*")?, findings)?;
        let mut differences = compare::missing(wanted, nodes, &FREE_FIELDS);
        if seeds.has("transport_socket") && !nodes.has("transport_socket") {
            differences.push(Difference::new(
                "transport_socket",
                seeds.at("transport_socket"),
                &Value::Null,
            ));
        }
        TUNNEL.report(
            &format!("cluster {}", nodes.text("name")),
            differences,
            findings,
        );
    } else if clusters::endpoints(seeds).count() > 1 {
        findings.error(
            CODE,
            format!(
                "cluster {} has several endpoints, so two copies of a request could both win",
                seeds.text("name")
            ),
            "list one primary, or use a Redis Cluster as envoy/redis-cluster.yaml does",
        );
    }
    Some(())
}

/// The connection manager that follows the bridge, on the listener that a cluster leads to.
fn behind_bridge<'a>(
    bootstrap: &Bootstrap<'a>,
    cluster: &Value,
    findings: &mut Findings,
) -> Option<&'a Value> {
    let listener = match clusters::internal_target(cluster) {
        Some(name) => site::internal_listener(bootstrap, name, findings)?,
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
        findings.error(CODE, problem, REWRITE);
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
pub fn check_bridges(bootstrap: &Bootstrap, findings: &mut Findings) {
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
        findings.place = listeners::label(listener);
        site::validate(Settings::of(&bridge), findings);
        if !listener.has("internal_listener") {
            let problem =
                "the bridge is on a listener with an address, which opens Redis to its clients";
            findings.error(
                "store-exposed",
                problem,
                "replace the address with `internal_listener: {}`",
            );
        }
        if other_vms.contains(bridge.vm_id()) {
            let problem =
                "the bridge has the filter's vm_id, so the first store call crashes their VM";
            findings.error(
                CODE,
                problem,
                "give the bridge a vm_config.vm_id of its own",
            );
        }
    }
}
