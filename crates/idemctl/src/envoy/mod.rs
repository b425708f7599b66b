//! Finding our way around an Envoy config.

pub mod alias;
mod bounds;
mod events;
pub mod limits;
pub mod message;
pub mod mutations;
pub mod order;
mod patch;
pub mod plugin;
pub mod render;
pub mod request_id;
pub mod routes;
mod syntax;
pub mod twins;
pub mod xds;
pub mod yaml;

use std::path::Path;

use anyhow::{Context, Result};
use serde_norway::Value;

use message::Message;

pub const LISTENERS: &str = "static_resources.listeners";
pub const CLUSTERS: &str = "static_resources.clusters";
pub const MANAGER: &str = ".HttpConnectionManager";
pub const JWT_AUTHN: &str = ".JwtAuthentication";
/// The filter, listener and cluster of `envoy/filters/trace.yaml`.
pub const TRACE: &str = "idempotency_trace";
/// On Kubernetes resources: `filter` or `wiring`, which are removed in that order.
pub const PART_LABEL: &str = "idempotency-part";
pub const AGGREGATED: &str = "cluster_type.typed_config.clusters";
pub const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
pub const IDLE_TIMEOUT: &str = "common_http_protocol_options.idle_timeout";
pub const RUNTIME_LAYERS: &str = "layered_runtime.layers";
pub const METRIC_NAMES_FLAG: &str =
    "envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix";
pub const BUFFER_LIMIT: &str = "per_connection_buffer_limit_bytes";
pub const DEFAULT_BUFFER_LIMIT: u64 = 1 << 20;

/// A YAML or JSON file: an Envoy config, Kubernetes manifests, or the filter's own settings.
pub struct File {
    pub text: String,
    pub is_json: bool,
    pub documents: Vec<Value>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let about = || format!("cannot read {}", path.display());
        let text =
            String::from_utf8(crate::read_at_most(bounds::MAX_SIZE, path)?).with_context(about)?;
        let content = text.trim_start_matches('\u{feff}');
        bounds::check(content).with_context(about)?;
        let json = serde_json::from_str::<Value>(content);
        let is_json = json.is_ok();
        let mut documents = if content.trim().is_empty() {
            Vec::new()
        } else if is_json || path.extension().is_some_and(|end| end == "json") {
            vec![json.with_context(about)?]
        } else {
            yaml::parse(content).with_context(about)?
        };
        documents.retain(|document| !document.is_null());
        Ok(Self {
            text,
            is_json,
            documents,
        })
    }

    /// Its text, changed only where it must be to mean `document`. `None` if it cannot be edited.
    pub fn edited(&self, document: &Value) -> Option<String> {
        patch::apply(&self.text, document, self.is_json)
    }

    pub fn bootstrap(&self) -> Option<&Value> {
        let marks = ["static_resources", "dynamic_resources", "admin", "node"];
        self.documents
            .first()
            .filter(|first| marks.iter().any(|field| first.has(field)))
    }

    /// The file as the filter's settings, unless it is a config that could contain them.
    pub fn bare_settings(&self) -> Option<String> {
        match &self.documents[..] {
            _ if self.bootstrap().is_some() => None,
            [] => Some(String::new()),
            [only] if !only.has("kind") && xds::listeners_in(only).is_none() => {
                serde_json::to_string(only).ok()
            }
            _ => None,
        }
    }
}

/// An HTTP connection manager, and the listener it is on.
pub struct Manager<'a> {
    pub listener: &'a Value,
    pub config: &'a Value,
}

impl Manager<'_> {
    pub fn filters(&self) -> &[Value] {
        self.config.list("http_filters")
    }

    pub fn place(&self) -> String {
        place(self.listener)
    }

    /// The TLS server names of this manager's filter chain, and those of the listener's others.
    pub fn server_names(&self) -> [Vec<&str>; 2] {
        let is_ours = |chain: &&Value| {
            (managers(chain).iter()).any(|other| std::ptr::eq(other.config, self.config))
        };
        let (ours, others): (Vec<_>, Vec<_>) = filter_chains(self.listener).partition(is_ours);
        [ours, others].map(|chains| {
            let chains = chains.into_iter();
            let names = chains.flat_map(|chain| chain.list("filter_chain_match.server_names"));
            names.filter_map(Value::as_str).collect()
        })
    }
}

pub fn managers(listener: &Value) -> Vec<Manager<'_>> {
    listener
        .find_all(MANAGER)
        .into_iter()
        .map(|config| Manager { listener, config })
        .collect()
}

pub fn filter_chains(listener: &Value) -> impl Iterator<Item = &Value> {
    listener
        .list("filter_chains")
        .iter()
        .chain(listener.list("default_filter_chain"))
}

/// A listener's name, or its port if it has none.
pub fn listener_name(listener: &Value) -> String {
    match (
        listener.text("name"),
        listener.number("address.socket_address.port_value"),
    ) {
        ("", Some(port)) => port.to_string(),
        (name, _) => name.into(),
    }
}

/// With nothing that a stat's or an anchor's name cannot have.
pub fn plain_name(name: &str) -> String {
    name.replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}

pub fn place(listener: &Value) -> String {
    format!("listener {}", listener_name(listener))
}

pub fn named<'a>(bootstrap: &'a Value, list: &str, name: &str) -> Option<&'a Value> {
    bootstrap
        .list(list)
        .iter()
        .find(|item| item["name"] == name)
}

pub fn endpoints(cluster: &Value) -> impl Iterator<Item = &Value> {
    let groups = cluster.list("load_assignment.endpoints").iter();
    groups
        .flat_map(|group| group.list("lb_endpoints"))
        .map(|host| host.at("endpoint.address"))
}

/// A cluster's `HttpProtocolOptions`, or else the cluster, which has their deprecated forms.
pub fn http_options(cluster: &Value) -> &Value {
    let options = cluster.find_all(".HttpProtocolOptions").pop();
    options.unwrap_or(cluster)
}

pub fn speaks_http2(cluster: &Value) -> bool {
    let parts = cluster.descendants();
    parts.iter().any(|part| part.has("http2_protocol_options"))
}

/// Whether a service can end a response's stream later than its last byte. The origin's connection
/// then looks free while it is not.
pub fn has_http2_service(bootstrap: &Value, manager: &Value) -> bool {
    let names = routes::services(manager.at("route_config"));
    let mut clusters = names.iter().filter_map(|it| named(bootstrap, CLUSTERS, it));
    clusters.any(speaks_http2)
}

/// The clusters whose servers may close an idle connection just as a request is written to it.
/// HTTP/2 says which requests it has not taken, so it leaves no doubt.
pub fn http1_services<'a>(bootstrap: &'a Value, manager: &Value) -> Vec<&'a Value> {
    // An aggregate cluster uses its members' connections.
    let members = |name| {
        let members = named(bootstrap, CLUSTERS, name).map(|it| it.list(AGGREGATED));
        match members.unwrap_or_default() {
            [] => vec![name],
            members => members.iter().filter_map(Value::as_str).collect(),
        }
    };
    let names = routes::services(manager.at("route_config"));
    let names: Vec<_> = names.into_iter().flat_map(members).collect();
    let may_use_http1 = |cluster: &&Value| {
        let options = http_options(cluster);
        let choices = [
            "auto_config",
            "use_downstream_protocol_config",
            "protocol_selection",
        ];
        !speaks_http2(cluster) || choices.iter().any(|it| options.has(it))
    };
    (bootstrap.list(CLUSTERS).iter())
        .filter(|it| names.contains(&it.text("name")) && internal_target(it).is_none())
        .filter(may_use_http1)
        .collect()
}

pub fn is_quic(listener: &Value) -> bool {
    listener.has("udp_listener_config.quic_options")
}

/// What the last static layer that sets it says. A name's dots may be levels.
pub fn runtime_value<'a>(bootstrap: &'a Value, name: &str) -> Option<&'a Value> {
    let layers = bootstrap.list(RUNTIME_LAYERS).iter().rev();
    let values = layers
        .map(|it| it.at("static_layer"))
        .flat_map(|it| [&it[name], it.at(name)]);
    values.into_iter().find(|it| !it.is_null())
}

pub fn allows_internal_listeners(bootstrap: &Value) -> bool {
    let extensions = bootstrap.at("bootstrap_extensions");
    bootstrap.has(xds::ASSUMED) || !extensions.find_all(".InternalListener").is_empty()
}

/// The name of the internal listener that a cluster leads to.
pub fn internal_target(cluster: &Value) -> Option<&str> {
    endpoints(cluster).find_map(|address| {
        address
            .at("envoy_internal_address.server_listener_name")
            .as_str()
    })
}

/// The connection managers of the internal listener that a cluster leads to.
pub fn managers_behind<'a>(bootstrap: &'a Value, cluster: &str) -> Vec<Manager<'a>> {
    let target = named(bootstrap, CLUSTERS, cluster).and_then(internal_target);
    let listener = target.and_then(|name| named(bootstrap, LISTENERS, name));
    listener.map(managers).unwrap_or_default()
}

/// The kinds of HTTP filter in one entry of `http_filters`, such as `jwt_authn`. A matcher or a
/// composite filter also gives the kinds it wraps.
pub fn filter_kinds(filter: &Value) -> Vec<&str> {
    fn after<'a>(prefix: &str, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(prefix)?.split('.').next()
    }
    let types = filter.descendants().into_iter().map(Value::type_name);
    types
        .filter_map(|name| after("envoy.extensions.filters.http.", name))
        .chain(after("envoy.filters.http.", filter.text("name")))
        .collect()
}
