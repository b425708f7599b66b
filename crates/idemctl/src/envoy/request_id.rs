//! The three ways in which Envoy changes `x-request-id`, and the setting that stops each.

use serde_norway::Value;

use super::message::Message;

pub const HEADER: &str = "x-request-id";
const EXTENSION: &str = "request_id_extension.typed_config";
const UUID: &str = "type.googleapis.com/envoy.extensions.request_id.uuid.v3.UuidRequestIdConfig";
const PACK_TRACE_REASON: &str = "request_id_extension.typed_config.pack_trace_reason";

pub struct Change {
    /// What Envoy does to the header.
    pub effect: &'static str,
    /// In the connection manager.
    pub setting: &'static str,
    pub value: bool,
}

/// `must_be_sent` says that a request without the header is to be refused.
pub fn changes(manager: &Value, must_be_sent: bool) -> Vec<Change> {
    let is_on = |setting| !manager.has(setting) || manager.flag(setting);
    let generates = is_on("generate_request_id");
    let replaces =
        manager.flag("use_remote_address") && !manager.flag("preserve_external_request_id");
    let mut changes = Vec::new();
    let mut add = |effect, setting, value| {
        changes.push(Change {
            effect,
            setting,
            value,
        })
    };
    if generates && must_be_sent {
        let effect = "Envoy makes up a new one for each attempt that has none";
        add(effect, "generate_request_id", false);
    } else if generates && replaces {
        let effect = "Envoy replaces it on each attempt";
        add(effect, "preserve_external_request_id", true);
    }
    if manager.has("tracing") && is_on(PACK_TRACE_REASON) {
        let effect = "Envoy writes into it whether the attempt is traced";
        add(effect, PACK_TRACE_REASON, false);
    }
    changes
}

impl Change {
    pub fn stop(&self, manager: &mut Value) {
        if self.setting == PACK_TRACE_REASON && !manager.has(EXTENSION) {
            manager.at_mut(EXTENSION).set("@type", UUID);
        }
        manager.set(self.setting, self.value);
    }
}
