//! Moving a filter to the tunnel from a wiring of earlier releases: `redis_proxy` or Webdis.

use anyhow::Result;
use idempotency_ops::Failure;
use serde_json::Value as Json;
use serde_norway::Value;

use super::store;
use crate::envoy::{Bootstrap, CLUSTERS, LISTENERS, Message, Plugin, clusters};

const REDIS_PROXY: &str = ".RedisProxy";
const REDIS_CLUSTER: &str = "prefix_routes.catch_all_route.cluster";

/// The names of the parts that led to the store.
#[derive(Default)]
pub struct OldWiring {
    /// Each with its list, and before those that it leads to.
    parts: Vec<(&'static str, String)>,
    pub notes: Vec<String>,
}

impl OldWiring {
    /// Fails if the options would not find the records that the old wiring did.
    pub fn of(whole: &Bootstrap, options: &store::Args) -> Result<Self> {
        let mut old = Self::default();
        for plugin in Plugin::find_all(whole.config) {
            let settings: Json = serde_json::from_str(&plugin.settings).unwrap_or_default();
            let store = &settings["store"];
            if let Some(name) = store["webdis"]["cluster"].as_str() {
                old.add(CLUSTERS, name);
            } else if let Some(name) = store["redis"]["cluster"].as_str()
                && store["redis"]["topology"].is_null()
                && old.add(CLUSTERS, name)
                && let Some(listener) = whole.listener_behind(name)
            {
                old.add(LISTENERS, listener.text("name"));
                for proxy in listener.find_all(REDIS_PROXY) {
                    old.add(CLUSTERS, proxy.text(REDIS_CLUSTER));
                }
                old.notes.extend(compare(listener, whole, options)?);
            }
        }
        Ok(old)
    }

    /// Whether it is new.
    fn add(&mut self, list: &'static str, name: &str) -> bool {
        let part = (list, name.to_owned());
        let is_new = !self.parts.contains(&part);
        self.parts.extend(is_new.then_some(part));
        is_new
    }

    /// Removes each part that nothing names any longer, here or in the `discovered` listeners.
    pub fn remove_from(&mut self, bootstrap: &mut Value, discovered: &[Value]) {
        for (list, name) in &self.parts {
            if bootstrap.each(list).all(|part| part["name"] != **name) {
                continue;
            }
            let mut without = bootstrap.clone();
            without.list_mut(list).retain(|part| part["name"] != **name);
            let is_user = |config| refers_to(config, name);
            if !is_user(&without) && !discovered.iter().any(is_user) {
                *bootstrap = without;
                self.notes.push(format!("removed {name} from {list}"));
            }
        }
    }
}

/// Any filter may name a cluster, so this goes by the names of the fields.
fn refers_to(config: &Value, name: &str) -> bool {
    let in_settings = format!(r#""cluster":"{name}""#);
    let refers = |(field, value): (&Value, &Value)| {
        let field = field.as_str().unwrap_or_default().to_lowercase();
        let is_weighted = |item: &Value| item.has("weight") && item["name"] == name;
        match value {
            Value::String(text) if text.replace(' ', "").contains(&in_settings) => true,
            _ if !field.contains("cluster") && !field.contains("listener") => false,
            Value::Sequence(items) => items.iter().any(|item| item == name || is_weighted(item)),
            _ => value == name,
        }
    };
    let parts = config.descendants();
    parts.filter_map(Value::as_mapping).flatten().any(refers)
}

/// Holds the options against the `redis_proxy` on this listener, if it has one. Returns warnings.
pub fn compare(listener: &Value, config: &Bootstrap, options: &store::Args) -> Result<Vec<String>> {
    let Some(proxy) = listener.find_all(REDIS_PROXY).next() else {
        return Ok(Vec::new());
    };
    let name = proxy.text(REDIS_CLUSTER);
    let redis = config.cluster(name).unwrap_or(&Value::Null);
    let has = |field| redis.has_below(field);
    let is_sharded = redis.text("cluster_type.name") == "envoy.clusters.redis";
    let moves_keys = !proxy.list("prefix_routes.routes").is_empty()
        || proxy.has("prefix_routes.catch_all_route.key_formatter");
    let mut faults = Vec::new();
    if moves_keys {
        faults.push("routes or renames keys, so the tunnel would not find their records; take that out of it first, once no client is retrying");
    }
    if is_sharded && !options.redis_cluster {
        faults.push("leads to a Redis Cluster; give --redis-cluster");
    }
    if has("auth_password") && options.password_env.is_none() {
        faults.push("logs in to Redis; give --password-env");
    }
    if has("auth_username") && options.username.is_none() {
        faults.push("logs in as an ACL user; give --username");
    }
    if has("transport_socket") && !options.tls.is_on() {
        faults.push("reaches Redis over TLS; give --tls, or --tls-ca for a private CA");
    }
    if !faults.is_empty() {
        let cause = format!("the config's redis_proxy {}", faults.join(". It "));
        return Err(Failure::Refused.because(cause));
    }
    let moves =
        !redis.is_null() && !clusters::endpoints(redis).any(|endpoint| options.names(endpoint));
    let warning = format!(
        "warning: cluster {name} has another address than the options; unless both lead to one Redis, its records are left behind, and their retries run again"
    );
    Ok(Vec::from_iter(moves.then_some(warning)))
}
