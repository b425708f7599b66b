//! The Wasm module's way to Redis, fitted to the options.

use anyhow::Result;
use idempotency_core::config::Topology;
use serde_norway::Value;

use super::parts::{Hop, Parts, REDIS, STORE, network_filters, point};
use super::store;
use crate::envoy::CLUSTERS;
use crate::envoy::message::Message;

const NODES: &str = "idempotency_redis_nodes";

/// The bridge, and the clusters behind it.
pub fn wiring(module: &str, args: &store::Args) -> Result<(Hop, Vec<Value>)> {
    let is_single = args.topology() == Topology::Single;
    let parts = match is_single {
        true => Parts::load(module)?,
        false => Parts::with_named_servers(module)?,
    };
    let mut hop = parts.hop(STORE)?;
    parts.plugin_of(&mut network_filters(&mut hop.listener)[0]);

    let mut seed = parts.named(CLUSTERS, REDIS)?;
    point(
        &mut seed,
        REDIS,
        args.addresses().iter().map(store::Address::to_envoy),
    );
    let hosts: Vec<_> = args.addresses().iter().map(|it| &it.host[..]).collect();
    args.tls.secure(&mut seed, &hosts);
    if is_single {
        return Ok((hop, vec![seed]));
    }

    let mut nodes = parts.named(CLUSTERS, NODES)?;
    args.tls.secure(&mut nodes, &[]);
    if args.tls.tls_name.is_some() {
        // Otherwise the name that a node is announced by would replace the given one.
        nodes.set(
            "cluster_type.typed_config.allow_insecure_cluster_options",
            true,
        );
        nodes.set("upstream_http_protocol_options.auto_sni", false);
    }
    Ok((hop, vec![seed, nodes]))
}
