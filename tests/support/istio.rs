//! A stand-in for istiod and Istio's agent: turns a manifest of `envoy/istio/` into Envoy config.
//!
//! It follows Istio's source for what the manifests use, and panics on anything else. Stock Envoy
//! has none of Istio's own filters (`istio.*`), so those are left out, and there is no mTLS.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{configuration, visit};
use super::{Config, Setup, Store, replace_file, repo_path};

const TYPES: &str = "type.googleapis.com/envoy";

impl Setup {
    pub const ISTIO_GATEWAY: Setup =
        Setup::REDIS.placed("Istio gateway", |_| Istio::read("gateway").flattened());
    pub const ISTIO_SIDECAR: Setup =
        Setup::REDIS.placed("Istio sidecar", |_| Istio::read("sidecar").flattened());
}

/// What Istio would send to the proxy that a manifest selects, whose service is on port 8080.
pub struct Istio {
    config: Config,
    /// Route tables and extension configs, which listeners refer to by name.
    resources: Vec<Value>,
}

impl Istio {
    pub const REDIS_PASSWORD: &str = "redis-password-from-a-secret";
    const RECORD_KEY: &str = "5f1e0c9a7b3d2e4f60718293a4b5c6d7e8f90a1b2c3d4e5f60718293a4b5c6d7";

    pub fn read(form: &str) -> Istio {
        Istio::read_for_version(form, 30)
    }

    /// As Istio 1.`minor` would place it.
    pub fn read_for_version(form: &str, minor: u32) -> Istio {
        let text = fs::read_to_string(repo_path(&format!("envoy/istio/{form}.yaml"))).unwrap();
        let documents = serde_norway::Deserializer::from_str(&text);
        let (mut plugins, envoy_filters): (Vec<Value>, Vec<Value>) = documents
            .map(|document| Value::deserialize(document).unwrap())
            .partition(|document| document["kind"] == "WasmPlugin");
        let gateway = form == "gateway";
        let mut istio = Istio::without_plugins(gateway);

        plugins.sort_by_key(|plugin| plugin["spec"]["priority"].as_i64());
        for plugin in &plugins {
            let mode = if gateway { "CLIENT" } else { "SERVER" };
            let traffic = json!([{"mode": mode, "ports": [{"number": 8080}]}]);
            assert_eq!(plugin["spec"]["match"], traffic);
            assert_eq!(plugin["spec"]["phase"], "STATS");
            assert_eq!(plugin["spec"]["selector"], plugins[0]["spec"]["selector"]);
            istio.add_plugin_first(plugin, minor);
        }
        for spec in envoy_filters.iter().map(|document| &document["spec"]) {
            let labels = &plugins[0]["spec"]["selector"]["matchLabels"];
            assert_eq!(&spec["workloadSelector"]["labels"], labels);
            for patch in spec["configPatches"].as_array().unwrap() {
                istio.apply(
                    patch,
                    if gateway {
                        "GATEWAY"
                    } else {
                        "SIDECAR_INBOUND"
                    },
                );
            }
        }
        istio
    }

    /// The route table of a gateway, as its VirtualServices would make it.
    pub fn edit_routes(mut self, edit: impl FnOnce(&mut Value)) -> Istio {
        edit(&mut self.resources[0]["virtual_hosts"][0]);
        self
    }

    /// Changes one member of the filter's `pluginConfig`.
    pub fn set(mut self, name: &str, value: Value) -> Istio {
        let filter = &mut self.resources[1]["typed_config"]["config"]["configuration"];
        let mut settings: Value = filter["value"].as_str().unwrap().parse().unwrap();
        assert!(settings["role"].is_null());
        settings[name] = value;
        *filter = configuration(&settings.to_string());
        self
    }

    /// Serves each resource from a file in `dir`, in place of istiod's stream. Serving from the
    /// same folder again pushes the changes to a running Envoy.
    pub fn served_from(mut self, dir: &Path) -> Config {
        let sources = &self.resources;
        visit(&mut self.config.bootstrap, &mut |value| {
            let Some((name, member)) = reference(value) else {
                return;
            };
            let index = sources
                .iter()
                .position(|item| item["name"] == name)
                .unwrap();
            let content = json!({"resources": [sources[index]]});
            let path = replace_file(dir, &format!("{index}.json"), &content);
            let source = value[member]["config_source"].as_object_mut().unwrap();
            source.remove("ads").unwrap();
            source.insert("path_config_source".into(), json!({"path": path}));
        });
        self.config.reloadable()
    }

    /// Writes each resource where it is used, and names the service's cluster `service`, so that
    /// [`Config`]'s edits reach them.
    pub fn flattened(mut self) -> Config {
        let sources = &self.resources;
        visit(&mut self.config.bootstrap, &mut |value| {
            let Some((name, member)) = reference(value) else {
                return;
            };
            let source = sources.iter().find(|item| item["name"] == name).unwrap();
            value.as_object_mut().unwrap().remove(member);
            match member {
                "rds" => value["route_config"] = json!({"virtual_hosts": source["virtual_hosts"]}),
                _ => value["typed_config"] = source["typed_config"].clone(),
            }
        });
        let text = self.config.bootstrap.to_string();
        self.config.bootstrap = text.replace("inbound|8080||", "service").parse().unwrap();
        // The suites' Redis has no users.
        let mut store = self.config.setting("store");
        if let Some(redis) = store["redis"].as_object_mut() {
            redis.retain(|name, _| name != "username" && name != "password_env");
        }
        self.config.settings(json!({"store": store}))
    }

    fn without_plugins(gateway: bool) -> Istio {
        let (cluster, retry_on) = match gateway {
            true => (
                "service",
                "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes",
            ),
            false => ("inbound|8080||", "reset-before-request"),
        };
        let hosts = json!([{"name": "service", "domains": ["*"], "routes": [{
            "match": {"prefix": "/"},
            "route": {"cluster": cluster, "timeout": "0s", "retry_policy": {"retry_on": retry_on, "num_retries": 2}},
        }]}]);
        let config = Store::Memory
            .shipped_config()
            .process_env("INSTANCE_IP", "127.0.0.1")
            .process_env("IDEMPOTENCY_RECORD_KEY", Istio::RECORD_KEY)
            .process_env("IDEMPOTENCY_REDIS_PASSWORD", Istio::REDIS_PASSWORD)
            .edit_cluster("service", |service| service["name"] = cluster.into())
            .edit_listener("public", |listener| {
                let members = listener.as_object_mut().unwrap();
                members.remove("per_connection_buffer_limit_bytes");
                let manager = &mut listener["filter_chains"][0]["filters"][0]["typed_config"];
                *manager = json!({
                    "@type": manager["@type"],
                    "stat_prefix": "public",
                    "access_log": manager["access_log"],
                    "server_name": "istio-envoy",
                    "use_remote_address": gateway,
                    "forward_client_cert_details": if gateway { "SANITIZE_SET" } else { "APPEND_FORWARD" },
                    "normalize_path": true,
                    "proxy_100_continue": true,
                    "stream_idle_timeout": "0s",
                    "http_filters": [
                        http_filter("fault", "HTTPFault"),
                        http_filter("cors", "Cors"),
                        http_filter("router", "Router"),
                    ],
                });
                match gateway {
                    true => manager["rds"] = json!({"route_config_name": "http.8080", "config_source": {"ads": {}}}),
                    false => manager["route_config"] = json!({"virtual_hosts": hosts}),
                }
            })
            .edit(|root| {
                root["bootstrap_extensions"][0]["typed_config"]["buffer_size_kb"] = 64.into();
                for kind in ["listeners", "clusters"] {
                    let list = root["static_resources"][kind].as_array_mut().unwrap();
                    list.retain(|item| item["name"] != "idempotency_origin");
                }
            });
        let table = json!({
            "@type": format!("{TYPES}.config.route.v3.RouteConfiguration"),
            "name": "http.8080",
            "virtual_hosts": hosts,
        });
        Istio {
            config,
            resources: vec![table],
        }
    }

    fn add_plugin_first(&mut self, plugin: &Value, minor: u32) {
        let (metadata, spec) = (&plugin["metadata"], &plugin["spec"]);
        let id = [&metadata["namespace"], &metadata["name"]]
            .map(|part| part.as_str().unwrap())
            .join(".");
        let name = match minor {
            ..30 => format!("extensions.istio.io/wasmplugin/{id}"),
            _ => format!("extensions.istio.io/trafficextension/{id}~istio-translated-wasmplugin"),
        };
        let variables = spec["vmConfig"]["env"].as_array().unwrap().iter();
        let from_host = variables.filter(|variable| variable["valueFrom"] == "HOST");
        let host_keys: Vec<&Value> = from_host.map(|variable| &variable["name"]).collect();
        let wasm = format!("{TYPES}.extensions.filters.http.wasm.v3.Wasm");
        self.add_extension(
            json!({"name": name, "typed_config": {"@type": wasm, "config": {
                "name": id,
                "failure_policy": spec["failStrategy"],
                "configuration": configuration(&spec["pluginConfig"].to_string()),
                "vm_config": {
                    "runtime": "envoy.wasm.runtime.v8",
                    "code": {"remote": {"http_uri": {"uri": spec["url"]}}},
                    "environment_variables": {"host_env_keys": host_keys},
                },
            }}}),
        );
        let discovery = json!({"config_source": {"ads": {}}, "type_urls": [wasm]});
        self.http_filters()
            .insert(0, json!({"name": name, "config_discovery": discovery}));
    }

    /// The agent swaps the image for the file that it downloaded.
    fn add_extension(&mut self, mut extension: Value) {
        let code = &mut extension["typed_config"]["config"]["vm_config"]["code"];
        let image = code["remote"]["http_uri"]["uri"].as_str().unwrap();
        assert!(
            image.ends_with(concat!("/envoy-idempotency:", env!("CARGO_PKG_VERSION"))),
            "{image}"
        );
        *code = json!({"local": {"filename": "dist/idempotency.wasm"}});
        extension["@type"] = format!("{TYPES}.config.core.v3.TypedExtensionConfig").into();
        self.resources.push(extension);
    }

    fn apply(&mut self, patch: &Value, context: &str) {
        let mut value = patch["patch"]["value"].clone();
        visit(&mut value, &mut |object| {
            if let Some(Value::Array(filters)) = object.get_mut("http_filters") {
                filters.retain(|filter| filter["name"] != "istio.alpn");
            }
        });
        let kind = patch["applyTo"].as_str().unwrap();
        assert!(kind == "EXTENSION_CONFIG" || patch["match"]["context"] == context);
        match (kind, patch["patch"]["operation"].as_str().unwrap()) {
            ("EXTENSION_CONFIG", "ADD") => self.add_extension(value),
            ("LISTENER", "ADD") => self.list("listeners").push(value),
            ("CLUSTER", "ADD") => self.list("clusters").push(value),
            ("HTTP_FILTER", "INSERT_BEFORE") => {
                let name =
                    &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
                let filters = self.http_filters();
                if let Some(index) = filters.iter().position(|filter| filter["name"] == *name) {
                    filters.insert(index, value);
                }
            }
            other => panic!("the stand-in for Istio does not know {other:?}"),
        }
    }

    fn list(&mut self, kind: &str) -> &mut Vec<Value> {
        self.config.bootstrap["static_resources"][kind]
            .as_array_mut()
            .unwrap()
    }

    fn http_filters(&mut self) -> &mut Vec<Value> {
        let manager = &mut self.list("listeners")[0]["filter_chains"][0]["filters"][0];
        manager["typed_config"]["http_filters"]
            .as_array_mut()
            .unwrap()
    }
}

/// The name of the resource that `value` refers to, and the member that does so.
fn reference(value: &Value) -> Option<(Value, &'static str)> {
    if value["rds"].is_object() {
        Some((value["rds"]["route_config_name"].clone(), "rds"))
    } else if value["config_discovery"].is_object() {
        Some((value["name"].clone(), "config_discovery"))
    } else {
        None
    }
}

fn http_filter(name: &str, message: &str) -> Value {
    json!({
        "name": format!("envoy.filters.http.{name}"),
        "typed_config": {"@type": format!("{TYPES}.extensions.filters.http.{name}.v3.{message}")},
    })
}
