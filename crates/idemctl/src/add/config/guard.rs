//! The native module's guard on a filter chain: a network filter, and without TLS a transport socket.

use serde_norway::Value;

use crate::envoy::Message;
use crate::envoy::plugin::{MODULE_SOCKET, is_guard, is_guards_socket};
use crate::wiring::part;

const MODULE: &str = "dynamic_module_config";

/// The connection manager is a chain's last filter, and the guard stands directly before it.
pub fn add(chain: &mut Value, module: &str) {
    let filters = chain.list_mut("filters");
    filters.insert(filters.len() - 1, part!("guard", module));
    update(chain, None);
}

/// Gives a chain's guard its socket, and both the module at `path`. Two copies of the module would
/// know nothing of each other's connections.
pub fn update(chain: &mut Value, path: Option<&str>) {
    let mut module = None;
    for filter in chain.items_mut("filters") {
        filter.visit_mut(&mut |config| {
            if config.has(MODULE) && is_guard(config) {
                if let Some(path) = path {
                    config.at_mut(MODULE).set("module.local.filename", path);
                }
                module = Some(config.at(MODULE).clone());
            }
        });
    }
    let Some(module) = module else { return };
    if !chain.has("transport_socket") {
        chain.set("transport_socket", part!("guard_socket"));
    }
    // Another socket can wrap it, such as one that counts.
    chain.at_mut("transport_socket").visit_mut(&mut |config| {
        if config.type_name().ends_with(MODULE_SOCKET) && is_guards_socket(config) {
            config.set(MODULE, module.clone());
        }
    });
}
