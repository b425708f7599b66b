//! Running a test on the native module. A test describes the Wasm wiring, and this turns it into
//! the native one as Envoy starts, so that one suite proves both. `MODULE=native` selects it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::Config;
use super::config::{configuration, filter_position, settings_of, visit};

/// The built module, relative to the repository's root.
pub const NATIVE_MODULE: &str = "dist/libidempotency.so";

static SHIPPED: LazyLock<Value> = LazyLock::new(|| Config::shipped("envoy/native.yaml").bootstrap);

/// Whether this run is on the native module.
pub fn is_native() -> bool {
    std::env::var("MODULE").as_deref() == Ok("native")
}

impl Config {
    pub fn native(mut self) -> Config {
        self.native = true;
        self
    }

    pub fn wasm(mut self) -> Config {
        self.native = false;
        self
    }

    /// The config as Envoy gets it, so that a test can edit the native wiring itself.
    pub fn wired(mut self) -> Config {
        if !self.native {
            return self;
        }
        let clusters = self.bootstrap["static_resources"]["clusters"].clone();
        let mut changed = false;
        visit(&mut self.bootstrap, &mut |chain| {
            if let Some(filters) = chain.get_mut("filters").and_then(Value::as_array_mut)
                && let Some(manager) = filters.last_mut().map(|last| &mut last["typed_config"])
                && let Some(position) = filter_position(manager)
                && manager["http_filters"][position]["typed_config"]["config"].is_object()
            {
                super::reader::remove_reader(manager);
                let position = filter_position(manager).unwrap();
                replace_filter(&mut manager["http_filters"], position, &clusters);
                filters.insert(filters.len() - 1, shipped_filters()[0].clone());
                add_guards_socket(chain);
                changed = true;
            }
        });
        if changed {
            remove_hops(&mut self.bootstrap);
            remove_buffer_limits(&mut self.bootstrap);
            self.bootstrap["layered_runtime"] = SHIPPED["layered_runtime"].clone();
        }
        self
    }
}

/// Unless the filter chain has TLS.
pub(super) fn add_guards_socket(chain: &mut Value) {
    if chain["transport_socket"].is_null() {
        chain["transport_socket"] = shipped_chain()["transport_socket"].clone();
    }
}

fn shipped_chain() -> &'static Value {
    &SHIPPED["static_resources"]["listeners"][0]["filter_chains"][0]
}

fn shipped_filters() -> &'static Value {
    &shipped_chain()["filters"]
}

fn replace_filter(filters: &mut Value, position: usize, clusters: &Value) {
    let plugin = &filters[position]["typed_config"]["config"];
    let text = plugin["configuration"]["value"]
        .as_str()
        .unwrap_or_default();
    let text = match serde_json::from_str::<Value>(text) {
        Ok(Value::Object(_)) => translate(settings_of(plugin), clusters).to_string(),
        _ => text.into(),
    };
    let mut filter = shipped_filters()[1]["typed_config"]["http_filters"][0].clone();
    filter["name"] = filters[position]["name"].clone();
    filter["typed_config"]["filter_config"] = configuration(&text);
    let mut namespaces = BTreeSet::from(["envoy.filters.http.jwt_authn".to_owned()]);
    visit(&mut settings_of(plugin), &mut |source| {
        if source["property"][0] == "metadata" {
            namespaces.extend(source["property"][2].as_str().map(Into::into));
        }
    });
    let mut copier = Config::shipped("envoy/filters/copy-claims.yaml").bootstrap[0].take();
    let copies = &mut copier["typed_config"]["on_request_headers"];
    let example = copies[0].to_string();
    let copy = |namespace: &String| {
        example
            .replace("envoy.filters.http.jwt_authn", namespace)
            .parse::<Value>()
            .unwrap()
    };
    *copies = namespaces.iter().map(copy).collect();
    // With no filter before it, there is no metadata.
    let new = (position > 0).then_some(copier).into_iter().chain([filter]);
    (filters.as_array_mut().unwrap()).splice(position..=position, new);
}

/// A policy that was detached is guarded.
fn translate(mut settings: Value, clusters: &Value) -> Value {
    settings.as_object_mut().unwrap().remove("max_inline_size");
    if settings.get("forward").is_none() && settings.get("guard").is_none() {
        settings["guard"] = json!(false);
    }
    visit(&mut settings, &mut |policy| {
        if let Some(forward) = policy.as_object_mut().unwrap().remove("forward") {
            policy["guard"] = json!(!forward.is_null());
        }
    });
    if let Some(redis) = settings
        .pointer_mut("/store/redis")
        .and_then(Value::as_object_mut)
        && let Some(store) = redis
            .get("cluster")
            .and_then(Value::as_str)
            .map(String::from)
    {
        redis.remove("cluster");
        redis.remove("seed_host");
        if store != "idempotency_store" {
            redis.insert("url".into(), json!("redis://127.0.0.1:1"));
            return settings;
        }
        let mut clusters = clusters.as_array().unwrap().iter();
        let cluster = clusters.find(|cluster| cluster["name"] == "idempotency_redis");
        let cluster = cluster.expect("the config has no cluster for Redis");
        let hosts = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"].as_array();
        let url = |host: &Value| {
            let port = &host["endpoint"]["address"]["socket_address"]["port_value"];
            format!("redis://127.0.0.1:{port}")
        };
        redis.insert("url".into(), hosts.unwrap().iter().map(url).collect());
    }
    settings
}

fn remove_hops(bootstrap: &mut Value) {
    for list in ["listeners", "clusters"] {
        let parts = bootstrap["static_resources"][list].as_array_mut().unwrap();
        parts.retain(|part| {
            let name = part["name"].as_str().unwrap_or_default();
            !name.starts_with("idempotency_")
        });
    }
}

/// Only the Wasm configs limit the buffers of the service's connections.
fn remove_buffer_limits(bootstrap: &mut Value) {
    for cluster in bootstrap["static_resources"]["clusters"]
        .as_array_mut()
        .unwrap()
    {
        (cluster.as_object_mut().unwrap()).remove("per_connection_buffer_limit_bytes");
    }
}
