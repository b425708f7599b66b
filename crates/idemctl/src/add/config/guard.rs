//! The native module's guard on a filter chain: a network filter, and without TLS a transport socket.

use serde_norway::Value;

use crate::envoy::Message;
use crate::envoy::plugin::{is_guard, is_guards_socket};
use crate::wiring::part;

const MODULE: &str = "typed_config.dynamic_module_config";

/// The connection manager is a chain's last filter, and the guard stands directly before it.
pub fn add(chain: &mut Value, module: &str) {
    let filters = chain.list_mut("filters");
    filters.insert(filters.len() - 1, part!("guard", module));
    update(chain, None);
}

/// Gives a chain's guard its socket, and both the module at `path`. Two copies of the module would
/// know nothing of each other's connections.
pub fn update(chain: &mut Value, path: Option<&str>) {
    let mut filters = chain.items_mut("filters").iter_mut();
    let Some(guard) = filters.find(|filter| is_guard(filter)) else {
        return;
    };
    if let Some(path) = path {
        guard.at_mut(MODULE).set("module.local.filename", path);
    }
    let module = guard.at(MODULE).clone();
    if !chain.has("transport_socket") {
        chain.set("transport_socket", part!("guard_socket"));
    }
    if is_guards_socket(chain.at("transport_socket")) {
        chain.at_mut("transport_socket").set(MODULE, module);
    }
}
