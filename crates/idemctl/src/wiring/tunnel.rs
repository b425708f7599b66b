//! The tunnel: the Wasm module's way to Redis. Its calls go to an internal listener, where the
//! bridge unwraps them and a `CONNECT` route carries their bytes to the server.

use idempotency_core::config::Topology;
use idempotency_core::store::redis::CONFIGURED_NODE;
use serde_norway::Value;

use super::{Hop, part, yaml};
use crate::envoy::clusters::{IDLE_TIMEOUT, MAX_DURATION};
use crate::envoy::{CLUSTERS, LISTENERS, Message};

/// The name of the tunnel's listener and cluster.
pub const STORE: &str = "idempotency_store";

pub struct Tunnel {
    pub hop: Hop,
    /// The cluster of the servers that the options give.
    pub seeds: Value,
    /// The cluster of those that a Sentinel or a node names.
    pub nodes: Option<Value>,
}

/// `code` says where the bridge gets the module, and `endpoints` are the seeds' `lb_endpoints`.
pub fn write(topology: Topology, code: Value, endpoints: Vec<Value>) -> Tunnel {
    let host =
        |name: &str, domain: &str, cluster: &Value| part!("tunnel_host", name, domain, cluster);
    let mut seeds = part!("seeds", endpoints);
    let nodes = (topology != Topology::Single).then(|| part!("nodes"));
    let seed_host = host("seed", CONFIGURED_NODE, &seeds["name"]);
    let mut hop = Hop::new(STORE, part!("tunnel", seed_host));
    hop.network_filters().insert(0, part!("bridge", code));
    let options = hop.options();
    // No TLS is spoken here. This makes Envoy keep each server's connections apart.
    options.set("upstream_http_protocol_options.auto_sni", true);
    options.set(IDLE_TIMEOUT, "30s");
    if let Some(nodes) = &nodes {
        let any_host = host("nodes", "*", &nodes["name"]);
        hop.manager().push("route_config.virtual_hosts", any_host);
        let filters = hop.manager().list_mut("http_filters");
        filters.insert(0, part!("node_resolver"));
    } else {
        // New connections all go to the name's first address, and none outlives a move of the name.
        let resolver = seeds.at_mut("cluster_type.typed_config");
        resolver.set("all_addresses_in_single_endpoint", true);
        options.set(MAX_DURATION, "2s");
    }
    Tunnel { hop, seeds, nodes }
}

impl Tunnel {
    /// Each with the list of a bootstrap that it belongs in.
    pub fn into_parts(self) -> impl Iterator<Item = (&'static str, Value)> {
        let clusters = [self.hop.cluster, self.seeds].into_iter().chain(self.nodes);
        let listener = std::iter::once((LISTENERS, self.hop.listener));
        listener.chain(clusters.map(|cluster| (CLUSTERS, cluster)))
    }
}

/// The `code` of a module that is in this file.
pub fn local_code(path: &str) -> Value {
    yaml!("{local: {filename: $path}}", path)
}

/// Makes the tunnel's listener, if it is among these, load the module from this file.
pub fn move_bridge(listeners: &mut [Value], module: &str) {
    const FILE: &str = "vm_config.code.local.filename";
    let is_tunnel = |listener: &&mut Value| listener["name"] == STORE;
    for listener in listeners.iter_mut().filter(is_tunnel) {
        listener.visit_mut(&mut |part| {
            if part.has(FILE) {
                part.set(FILE, module);
            }
        });
    }
}
