//! Where a config loads our module, and with which settings.

use idempotency_core::config::{Module, Role};
use serde_norway::Value;

use super::message::Message;

pub const HOLD_FLAG: &str = "allow_on_headers_stop_iteration";
pub const HOST_ENV_KEYS: &str = "vm_config.environment_variables.host_env_keys";
/// The type of a dynamic module's transport socket.
pub const MODULE_SOCKET: &str = ".DynamicModuleTransportSocket";
/// Istio's resources that load a Wasm module.
pub const EXTENSION_KINDS: [&str; 2] = ["WasmPlugin", "TrafficExtension"];

pub struct Plugin<'a> {
    pub module: Module,
    /// Envoy's `PluginConfig` or `DynamicModuleFilter`, the `spec` of a `WasmPlugin`, or the `wasm`
    /// of a `TrafficExtension`.
    pub config: &'a Value,
    /// The JSON that the module is given.
    pub settings: String,
}

impl<'a> Plugin<'a> {
    /// Every use of the module at or below `value`, however it is wrapped.
    pub fn find_all(value: &'a Value) -> Vec<Self> {
        let mut plugins = Vec::new();
        for part in value.descendants().filter(|part| part.is_mapping()) {
            plugins.extend(Self::at(part));
            plugins.extend(Self::listed_in(part, Module::Wasm, "spec.wasm"));
            plugins.extend(Self::listed_in(part, Module::Native, "spec.dynamic_module"));
        }
        plugins
    }

    /// The first at or below `value` that has this role.
    pub fn find(value: &'a Value, role: Role) -> Option<Self> {
        let mut plugins = Self::find_all(value).into_iter();
        plugins.find(|plugin| plugin.role() == role)
    }

    pub fn is_in(value: &Value) -> bool {
        !Plugin::find_all(value).is_empty()
    }

    /// Those of an `EnvoyExtensionPolicy`.
    fn listed_in(policy: &'a Value, module: Module, list: &str) -> impl Iterator<Item = Self> {
        let is_policy = policy.text("kind") == "EnvoyExtensionPolicy";
        let entries = if is_policy { policy.list(list) } else { &[] }.iter();
        entries.filter_map(move |entry| Self::new(module, entry, entry, &entry["config"]))
    }

    pub fn at(value: &'a Value) -> Option<Self> {
        let (config, settings) = match (value.type_name(), value.text("kind")) {
            (name, _) if name.ends_with(".DynamicModuleFilter") => {
                let settings = &value.at("filter_config")["value"];
                return Self::new(Module::Native, value, value, settings);
            }
            (name, _) if name.ends_with(".wasm.v3.Wasm") => (
                value.at("config"),
                &value.at("config.configuration")["value"],
            ),
            (_, "WasmPlugin") => (value.at("spec"), value.at("spec.plugin_config")),
            (_, "TrafficExtension") if value.has("spec.wasm") => {
                (value.at("spec.wasm"), value.at("spec.wasm.plugin_config"))
            }
            _ => return None,
        };
        Self::new(Module::Wasm, value, config, settings)
    }

    /// `None` if it is some other module.
    fn new(module: Module, owner: &Value, config: &'a Value, settings: &Value) -> Option<Self> {
        let settings = match settings {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            fields => serde_json::to_string(fields).ok()?,
        };
        is_ours(owner, config).then_some(Self {
            module,
            config,
            settings,
        })
    }

    /// Also known when other settings are wrong.
    pub fn role(&self) -> Role {
        Role::named_in(&self.settings)
    }

    pub fn vm_id(&self) -> &'a str {
        self.config.text("vm_config.vm_id")
    }

    pub fn gets_variable(&self, name: &str) -> bool {
        let lists = ["env.host_keys", HOST_ENV_KEYS, "vm_config.env"];
        let mut listed = lists.iter().flat_map(|list| self.config.list(list));
        let fixed = self.config.at("vm_config.environment_variables.key_values");
        self.module == Module::Native
            || listed.any(|entry| entry == name || entry.text("name") == name)
            || fixed.get(name).is_some()
    }
}

/// Whether an entry of a chain's `filters` is the native module's guard.
pub fn is_guard(filter: &Value) -> bool {
    let mut modules = filter.find_all(".DynamicModuleNetworkFilter");
    modules.any(|config| is_ours(config, config))
}

pub fn is_guards_socket(socket: &Value) -> bool {
    let mut modules = socket.find_all(MODULE_SOCKET);
    modules.any(|config| is_ours(config, config))
}

/// Nothing but a name says which module a file or an image holds.
fn is_ours(resource: &Value, config: &Value) -> bool {
    let fields = [
        "url",
        "code.image.url",
        "code.http.url",
        "name",
        "vm_config.vm_id",
        "vm_config.code.local.filename",
        "vm_config.code.remote.http_uri.uri",
        "filter_name",
        "transport_socket_name",
        "dynamic_module_config.name",
        "dynamic_module_config.module.local.filename",
    ];
    let names = fields.iter().map(|field| config.text(field));
    names.chain([resource.text("metadata.name")]).any(|name| {
        let last_part = name.rsplit('/').next().unwrap_or_default();
        last_part.to_lowercase().contains("idempotency")
    })
}
