//! The pieces that `add` inserts, lifted from the shipped configs so that the two cannot drift.

use anyhow::{Context, Result};
use serde_norway::Value;

use crate::envoy::message::Message;
use crate::envoy::plugin::{HOLD_FLAG, HOST_ENV_KEYS, Plugin};
use crate::envoy::{self, CLUSTERS, LISTENERS, yaml};

pub const ORIGIN: &str = "idempotency_origin";
pub const STORE: &str = "idempotency_store";
pub const REDIS: &str = "idempotency_redis";

pub struct Parts<'a> {
    pub shipped: Value,
    module: &'a str,
}

/// A listener, and the cluster that leads to it.
pub struct Hop {
    pub listener: Value,
    pub cluster: Value,
}

impl<'a> Parts<'a> {
    pub fn load(module: &'a str) -> Result<Self> {
        Self::of(include_str!("../../../../envoy/redis.yaml"), module)
    }

    /// With the tunnel that also reaches the servers that a Sentinel or a node names.
    pub fn with_named_servers(module: &'a str) -> Result<Self> {
        Self::of(include_str!("../../../../envoy/redis-cluster.yaml"), module)
    }

    pub fn of(source: &str, module: &'a str) -> Result<Self> {
        Ok(Self {
            shipped: yaml::parse(source)?.remove(0),
            module,
        })
    }

    pub fn internal_listener_extension(&self) -> Value {
        self.shipped.at("bootstrap_extensions")[0].clone()
    }

    pub fn filter(&self, settings: &str, variables: Vec<&str>) -> Result<Value> {
        let managers = envoy::managers(self.shipped.at(LISTENERS));
        let mut entries = managers.iter().flat_map(|manager| manager.filters());
        let entry = entries.find(|entry| !Plugin::find_all(entry).is_empty());
        let mut filter = entry.context("the shipped config has no filter")?.clone();
        let plugin = self.plugin_of(&mut filter);
        plugin.set("configuration.value", settings);
        if !variables.is_empty() {
            plugin.set(HOST_ENV_KEYS, variables);
        }
        Ok(filter)
    }

    pub fn origin(&self, name: &str) -> Result<Hop> {
        let Hop {
            mut listener,
            mut cluster,
        } = self.hop(ORIGIN)?;
        listener.set("name", name);
        network_filters(&mut listener)[0].set("typed_config.stat_prefix", name);
        let mut address = Value::Null;
        address.set("envoy_internal_address.server_listener_name", name);
        point(&mut cluster, name, [address]);
        Ok(Hop { listener, cluster })
    }

    /// The plugin of a Wasm filter, set to load the user's copy of the module.
    pub fn plugin_of<'f>(&self, filter: &'f mut Value) -> &'f mut Value {
        let plugin = filter.at_mut("typed_config.config");
        plugin.set("vm_config.code.local.filename", self.module);
        plugin
    }

    pub fn hop(&self, name: &str) -> Result<Hop> {
        Ok(Hop {
            listener: self.named(LISTENERS, name)?,
            cluster: self.named(CLUSTERS, name)?,
        })
    }

    pub fn named(&self, list: &str, name: &str) -> Result<Value> {
        let part = envoy::named(&self.shipped, list, name).cloned();
        part.with_context(|| format!("the shipped config has no {name}"))
    }
}

/// Makes the store's listener, if it is among these, load the module from this file.
pub fn move_bridge(listeners: &mut [Value], module: &str) {
    const FILE: &str = "vm_config.code.local.filename";
    for listener in listeners.iter_mut().filter(|it| it.text("name") == STORE) {
        listener.visit_mut(&mut |part| {
            if part.has(FILE) {
                part.set(FILE, module);
            }
        });
    }
}

/// In the same VM as the filter.
pub fn reader_for(filter: &Value) -> Value {
    let mut reader = filter.clone();
    reader.set("name", "idempotency_reader");
    let plugin = reader.at_mut("typed_config.config");
    plugin.set("name", "idempotency_reader");
    plugin.unset(HOLD_FLAG);
    plugin.set("configuration.value", r#"{"role": "reader"}"#);
    reader
}

pub fn network_filters(listener: &mut Value) -> &mut Vec<Value> {
    listener.list_mut("filter_chains")[0].list_mut("filters")
}

/// Renames a cluster and gives it these endpoints.
pub fn point(cluster: &mut Value, name: &str, addresses: impl IntoIterator<Item = Value>) {
    cluster.set("name", name);
    cluster.set("load_assignment.cluster_name", name);
    let hosts = cluster.list_mut("load_assignment.endpoints")[0].list_mut("lb_endpoints");
    hosts.clear();
    for address in addresses {
        hosts.push_mut(Value::Null).set("endpoint.address", address);
    }
}
