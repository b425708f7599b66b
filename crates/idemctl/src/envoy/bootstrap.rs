//! A whole config, with its listeners and clusters looked up by name.

use std::collections::HashMap;

use serde_norway::Value;

use super::clusters::{self, AGGREGATED};
use super::listeners::MANAGER;
use super::message::Message;
use super::routes;

pub const LISTENERS: &str = "static_resources.listeners";
pub const CLUSTERS: &str = "static_resources.clusters";
pub const EXTENSIONS: &str = "bootstrap_extensions";
pub const RUNTIME_LAYERS: &str = "layered_runtime.layers";

pub struct Bootstrap<'a> {
    pub config: &'a Value,
    listeners: HashMap<&'a str, &'a Value>,
    clusters: HashMap<&'a str, &'a Value>,
}

impl<'a> Bootstrap<'a> {
    pub fn new(config: &'a Value) -> Self {
        let by_name = |list| {
            let parts = config.list(list).iter();
            parts.map(|part| (part.text("name"), part)).collect()
        };
        Self {
            config,
            listeners: by_name(LISTENERS),
            clusters: by_name(CLUSTERS),
        }
    }

    pub fn listeners(&self) -> &'a [Value] {
        self.config.list(LISTENERS)
    }

    pub fn clusters(&self) -> &'a [Value] {
        self.config.list(CLUSTERS)
    }

    pub fn listener(&self, name: &str) -> Option<&'a Value> {
        self.listeners.get(name).copied()
    }

    pub fn cluster(&self, name: &str) -> Option<&'a Value> {
        self.clusters.get(name).copied()
    }

    /// A cluster's name and its destinations. Clusters with one in common lead to one service.
    pub fn aliases(&self, cluster: &str) -> impl Iterator<Item = String> + use<'a> {
        let destinations = (self.cluster(cluster).into_iter()).flat_map(clusters::destinations);
        destinations.chain([cluster.into()])
    }

    /// The internal listener that a cluster leads to.
    pub fn listener_behind(&self, cluster: &str) -> Option<&'a Value> {
        self.listener(clusters::internal_target(self.cluster(cluster)?)?)
    }

    /// The connection managers on that listener.
    pub fn managers_behind(&self, cluster: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
        let listener = self.listener_behind(cluster).unwrap_or(&Value::Null);
        listener.find_all(MANAGER)
    }

    /// The clusters that keyed requests can reach from a connection manager.
    pub fn services(&self, manager: &Value) -> Vec<&'a Value> {
        let names = routes::services(manager).into_iter();
        names.filter_map(|name| self.cluster(name)).collect()
    }

    /// Those whose servers may close an idle connection just as a request is written to it.
    /// HTTP/2 says which requests it has not taken, so it leaves no doubt.
    pub fn http1_services(&self, manager: &Value) -> Vec<&'a Value> {
        // An aggregate cluster uses its members' connections.
        let members = |service: &'a Value| match service.list(AGGREGATED) {
            [] => vec![service.text("name")],
            members => members.iter().filter_map(Value::as_str).collect(),
        };
        let names = self.services(manager).into_iter().flat_map(members);
        let services = names.filter_map(|name| self.cluster(name));
        services
            .filter(|service| clusters::internal_target(service).is_none())
            .filter(|service| clusters::may_speak_http1(service))
            .collect()
    }
}

pub fn allows_internal_listeners(config: &Value) -> bool {
    config.at(EXTENSIONS).contains_type(".InternalListener")
}

/// What the last static layer that sets it says. A name's dots may be levels.
pub fn runtime_value<'a>(config: &'a Value, name: &str) -> Option<&'a Value> {
    let layers = config.each("layered_runtime.layers.static_layer").rev();
    let mut values = layers.flat_map(|layer| [&layer[name], layer.at(name)]);
    values.find(|value| !value.is_null())
}
