//! Where a config uses the filter, and whether the settings there and the names in them are sound.

use idempotency_core::config::{ConfigError, Policy};
use serde_norway::Value;

use super::finding::Place;
use crate::envoy::xds::ASSUMED;
use crate::envoy::{Bootstrap, MANAGER, Message, Plugin, Route, bootstrap, filters, listeners};
use crate::settings::Settings;

/// One use of the filter in an Envoy config.
pub struct FilterSite<'a> {
    pub bootstrap: &'a Bootstrap<'a>,
    pub listener: &'a Value,
    pub chain: &'a Value,
    pub manager: &'a Value,
    /// The HTTP filters before ours, our entry, and those after it.
    pub before: &'a [Value],
    pub entry: &'a Value,
    pub after: &'a [Value],
    pub place: Place<'a>,
    pub plugin: Plugin<'a>,
    pub settings: Settings,
}

impl FilterSite<'_> {
    /// A route for gRPC calls matters only if the policy takes calls, or a later filter makes them.
    pub fn protects(&self, route: &Route, policy: &Policy) -> bool {
        let converts = |filter: &Value| filters::converter(filter).is_some();
        !route.is_for_calls() || policy.grpc || self.after.iter().any(converts)
    }
}

/// Those on one listener whose settings are valid.
pub fn on_listener<'a>(
    bootstrap: &'a Bootstrap,
    listener: &'a Value,
    file: &Place<'a>,
) -> Vec<FilterSite<'a>> {
    let mut sites = Vec::new();
    for chain in listeners::filter_chains(listener) {
        for manager in chain.find_all(MANAGER) {
            let upgrades = manager.each("upgrade_configs");
            let of_upgrades = upgrades.map(|upgrade| upgrade.list("filters"));
            for filters in std::iter::once(manager.list("http_filters")).chain(of_upgrades) {
                for (index, entry) in filters.iter().enumerate() {
                    for plugin in Plugin::find_all(entry) {
                        let place = file.listener(listener);
                        sites.extend(settings_of(&plugin, &place).map(|settings| FilterSite {
                            bootstrap,
                            listener,
                            chain,
                            manager,
                            before: &filters[..index],
                            entry,
                            after: &filters[index + 1..],
                            place,
                            plugin,
                            settings,
                        }));
                    }
                }
            }
        }
    }
    sites
}

/// `None` if they are invalid, or for a role other than `filter`.
pub fn validate(parsed: Result<Option<Settings>, ConfigError>, place: &Place) -> Option<Settings> {
    let fix = "correct the setting; `idemctl schema` describes them all";
    let settings = parsed
        .map_err(|error| place.error("invalid-setting", error, fix))
        .ok()??;
    for fault in &settings.config.ineffective {
        place.error("ineffective-setting", fault, "remove it, or what hides it");
    }
    Some(settings)
}

/// As `validate`, for a plugin, which must also be given the variables that they name.
pub fn settings_of(plugin: &Plugin, place: &Place) -> Option<Settings> {
    let settings = validate(Settings::of(plugin), place)?;
    for name in settings.variables() {
        if !plugin.gets_variable(name) {
            place.error(
                "variable-not-passed",
                format!("the settings name the variable {name}, which the VM is not given"),
                "list it in vm_config.environment_variables.host_env_keys (Istio: vmConfig.env)",
            );
        }
    }
    Some(settings)
}

/// The cluster that a setting names, if the config defines it.
pub fn cluster<'a>(bootstrap: &Bootstrap<'a>, name: &str, place: &Place) -> Option<&'a Value> {
    let cluster = bootstrap.cluster(name);
    let problem = format!("the filter needs the cluster {name}, which is not in this file");
    if cluster.is_none() && bootstrap.config.has("dynamic_resources.cds_config") {
        place.warn("not-checked", problem, "make sure that CDS delivers it");
    } else if cluster.is_none() {
        place.error("missing-cluster", problem, "add it, or correct the name");
    }
    cluster
}

/// The internal listener that a cluster leads to, if the config defines it.
pub fn listener<'a>(bootstrap: &Bootstrap<'a>, name: &str, place: &Place) -> Option<&'a Value> {
    const CODE: &str = "missing-listener";
    if !bootstrap.config.has(ASSUMED) && !bootstrap::allows_internal_listeners(bootstrap.config) {
        let fix = "add envoy.bootstrap.internal_listener to bootstrap_extensions";
        place.error(CODE, "internal listeners are not switched on", fix);
    }
    let named = bootstrap.listener(name);
    let listener = named.filter(|listener| listener.has("internal_listener"));
    let problem = format!("a cluster leads to {name}, which is no internal listener here");
    if listener.is_none() && bootstrap.config.has("dynamic_resources.lds_config") {
        place.warn("not-checked", problem, "make sure that LDS delivers it");
    } else if listener.is_none() {
        place.error(CODE, problem, "copy it from envoy/redis.yaml");
    }
    listener
}
