//! Our filter in each module, and the small ones that serve it.

use idempotency_core::model::caller::METADATA_COPY;
use serde_norway::Value;

use super::{part, yaml};
use crate::envoy::Message;
use crate::envoy::plugin::{HOLD_FLAG, HOST_ENV_KEYS};
use crate::settings::Settings;

/// The runtime flag that the native module's metrics need.
pub const METRIC_NAMES_FLAG: &str =
    "envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix";
pub const COPIER: &str = "idempotency_metadata";

pub fn wasm(module: &str, settings: &Settings) -> Value {
    let text = &settings.text;
    let mut filter = part!("wasm_filter", module, text);
    for name in settings.variables() {
        filter
            .at_mut("typed_config.config")
            .push(HOST_ENV_KEYS, name);
    }
    filter
}

/// The reader for a Wasm filter, in the same VM.
pub fn reader(filter: &Value) -> Value {
    let mut reader = filter.clone();
    reader.set("name", "idempotency_reader");
    let plugin = reader.at_mut("typed_config.config");
    plugin.set("name", "idempotency_reader");
    plugin.unset(HOLD_FLAG);
    plugin.set("configuration.value", r#"{"role": "reader"}"#);
    reader
}

pub fn native(module: &str, settings: &Settings) -> Value {
    let text = &settings.text;
    part!("native_filter", module, text)
}

/// Copies the metadata that the native module reads to where it can, if it reads any.
pub fn copier(settings: &Settings, verifies_jwt: bool) -> Option<Value> {
    let example = include_str!("../../../../envoy/filters/copy-claims.yaml");
    let mut copier = yaml!(example)[0].clone();
    let copies = copier.list_mut("typed_config.on_request_headers");
    let example = copies.remove(0);
    for namespace in settings.metadata_namespaces(verifies_jwt) {
        let copy = copies.push_mut(example.clone());
        copy.set("object_key", format!("{METADATA_COPY}{namespace}"));
        let format = format!("%DYNAMIC_METADATA({namespace})%");
        copy.set("format_string.text_format_source.inline_string", format);
    }
    (!copies.is_empty()).then_some(copier)
}
