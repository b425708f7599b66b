//! The shipped configs with a reader in place of `allow_on_headers_stop_iteration`.

use serde_json::{Value, json};

use super::config::is_reader_plugin;
use super::{Config, Setup};

impl Setup {
    pub const fn reader_in_shared_vm(self) -> Setup {
        self.placed("reader in a shared VM", |store| {
            store.shipped_config().without_flag().reader(None)
        })
    }

    pub const fn reader_in_own_vm(self) -> Setup {
        self.placed("reader in its own VM", |store| {
            store.shipped_config().without_flag().reader(Some("reader"))
        })
    }
}

pub(super) fn remove_reader(manager: &mut Value) {
    let filters = manager["http_filters"].as_array_mut().unwrap();
    filters.retain(|filter| !is_reader_plugin(&filter["typed_config"]["config"]));
}

impl Config {
    pub fn without_flag(self) -> Config {
        self.edit_plugin(|plugin| {
            let members = plugin.as_object_mut().unwrap();
            members.remove("allow_on_headers_stop_iteration").unwrap();
        })
    }

    /// Puts a new reader before the filter, in the filter's VM unless `vm_id` is given.
    pub fn reader(self, vm_id: Option<&str>) -> Config {
        let mut vm = json!(null);
        let config = self
            .edit_http(remove_reader)
            .edit_plugin(|plugin| vm = plugin["vm_config"].clone());
        if let Some(id) = vm_id {
            vm["vm_id"] = id.into();
        }
        config.before_filter(json!({
            "name": "idempotency_reader",
            "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
                "config": {
                    "name": "idempotency_reader",
                    "failure_policy": "FAIL_RELOAD",
                    "vm_config": vm,
                    "configuration": super::config::configuration(r#"{"role": "reader"}"#),
                },
            },
        }))
    }
}
