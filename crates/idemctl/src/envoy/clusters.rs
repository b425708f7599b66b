//! Where a cluster leads, and which HTTP it speaks.

use serde_norway::Value;

use super::message::Message;

/// In an endpoint's address.
pub const INTERNAL_NAME: &str = "envoy_internal_address.server_listener_name";
pub const AGGREGATED: &str = "cluster_type.typed_config.clusters";
pub const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
pub const TYPED_OPTIONS: &str = "typed_extension_protocol_options";
pub const IDLE_TIMEOUT: &str = "common_http_protocol_options.idle_timeout";
pub const MAX_DURATION: &str = "common_http_protocol_options.max_connection_duration";
pub const MAX_REQUESTS: &str = "common_http_protocol_options.max_requests_per_connection";

pub fn endpoints(cluster: &Value) -> impl Iterator<Item = &Value> {
    cluster.each("load_assignment.endpoints.lb_endpoints.endpoint.address")
}

/// Where it sends requests.
pub fn destinations(cluster: &Value) -> impl Iterator<Item = String> {
    let sockets = endpoints(cluster).filter_map(|address| {
        let host = address.text("socket_address.address").to_lowercase();
        Some(format!(
            "{host}:{}",
            address.number("socket_address.port_value")?
        ))
    });
    // Without a `service_name`, its endpoints are discovered under the cluster's own name.
    let discovered = cluster.at("eds_cluster_config.service_name").as_str();
    sockets.chain(discovered.map(String::from))
}

/// The name of the internal listener that a cluster leads to.
pub fn internal_target(cluster: &Value) -> Option<&str> {
    endpoints(cluster).find_map(|address| address.at(INTERNAL_NAME).as_str())
}

/// A cluster's `HttpProtocolOptions`, or else the cluster, which has their deprecated forms.
pub fn http_options(cluster: &Value) -> &Value {
    let typed = cluster.at(TYPED_OPTIONS).get(HTTP_OPTIONS);
    typed.unwrap_or(cluster)
}

pub fn speaks_http2(cluster: &Value) -> bool {
    cluster.has_below("http2_protocol_options")
}

/// Whether it speaks to the service whatever the client spoke.
pub fn follows_client_protocol(cluster: &Value) -> bool {
    cluster.variant("protocol_selection") == "USE_DOWNSTREAM_PROTOCOL"
        || http_options(cluster).has("use_downstream_protocol_config")
}

pub fn may_speak_http1(cluster: &Value) -> bool {
    !speaks_http2(cluster)
        || follows_client_protocol(cluster)
        || http_options(cluster).has("auto_config")
}
