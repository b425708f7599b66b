//! Listeners, and the HTTP connection managers on them.

use serde_norway::Value;

use super::message::Message;
use super::plugin::is_guards_socket;

pub const MANAGER: &str = ".HttpConnectionManager";
pub const BUFFER_LIMIT: &str = "per_connection_buffer_limit_bytes";
pub const DEFAULT_BUFFER_LIMIT: u64 = 1 << 20;

pub fn filter_chains(listener: &Value) -> impl Iterator<Item = &Value> {
    let default = listener.list("default_filter_chain");
    listener.list("filter_chains").iter().chain(default)
}

/// A listener's name, or its port if it has none.
pub fn name(listener: &Value) -> String {
    match (listener.text("name"), port(listener)) {
        ("", Some(port)) => port.to_string(),
        (name, _) => name.into(),
    }
}

/// For a message to the user.
pub fn label(listener: &Value) -> String {
    format!("listener {}", name(listener))
}

pub fn port(listener: &Value) -> Option<u64> {
    listener.number("address.socket_address.port_value")
}

pub fn is_quic(listener: &Value) -> bool {
    listener.has("udp_listener_config.quic_options")
}

/// The TLS server names of a filter chain.
pub fn server_names(chain: &Value) -> impl Iterator<Item = &str> {
    let names = chain.each("filter_chain_match.server_names");
    names.filter_map(Value::as_str)
}

/// Whether a server name, which may start with `*`, takes another.
pub fn covers(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
    let suffix = pattern.strip_prefix('*');
    suffix.map_or(pattern == name, |suffix| name.ends_with(suffix))
}

/// Any transport socket but the guard's is taken for TLS.
pub fn has_tls(chain: &Value) -> bool {
    chain.has("transport_socket") && !is_guards_socket(chain.at("transport_socket"))
}
