//! Where a config uses the filter, and whether the settings there and the names in them are sound.

use idempotency_core::config::{ConfigError, Policy};
use serde_norway::Value;

use super::finding::Findings;
use crate::envoy::bootstrap::{self, Bootstrap};
use crate::envoy::filters;
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::routes::Route;
use crate::envoy::xds::ASSUMED;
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
    pub plugin: Plugin<'a>,
    pub settings: Settings,
}

/// The routes that take keys, each with the policies that a request on it may get.
pub type RoutePolicies<'a> = [(Route<'a>, Vec<&'a Policy>)];

impl FilterSite<'_> {
    /// A route for gRPC calls matters only if the policy takes calls, or a later filter makes them.
    pub fn protects(&self, route: &Route, policy: &Policy) -> bool {
        let converts = |filter: &Value| filters::converter(filter).is_some();
        !route.is_for_calls() || policy.grpc || self.after.iter().any(converts)
    }
}

/// Those on one listener whose settings are valid.
pub fn on_listener<'a>(
    bootstrap: &'a Bootstrap<'a>,
    listener: &'a Value,
    findings: &mut Findings,
) -> Vec<FilterSite<'a>> {
    let mut sites = Vec::new();
    let managers = listeners::filter_chains(listener)
        .flat_map(|chain| chain.find_all(MANAGER).map(move |manager| (chain, manager)));
    for (chain, manager) in managers {
        let of_upgrades = manager
            .list("upgrade_configs")
            .iter()
            .map(|upgrade| upgrade.list("filters"));
        for filters in [manager.list("http_filters")]
            .into_iter()
            .chain(of_upgrades)
        {
            for (index, entry) in filters.iter().enumerate() {
                sites.extend(Plugin::find_all(entry).into_iter().filter_map(|plugin| {
                    Some(FilterSite {
                        bootstrap,
                        listener,
                        chain,
                        manager,
                        before: &filters[..index],
                        entry,
                        after: &filters[index + 1..],
                        settings: settings_of(&plugin, findings)?,
                        plugin,
                    })
                }));
            }
        }
    }
    sites
}

/// `None` if they are invalid, or for a role other than `filter`.
pub fn validate(
    parsed: Result<Option<Settings>, ConfigError>,
    findings: &mut Findings,
) -> Option<Settings> {
    let fix = "correct the setting; `idemctl schema` describes them all";
    let settings = parsed
        .map_err(|error| findings.error("invalid-setting", error, fix))
        .ok()??;
    for fault in &settings.config.ineffective {
        findings.error("ineffective-setting", fault, "remove it, or what hides it");
    }
    Some(settings)
}

/// As `validate`, for a plugin, which must also be given the variables that they name.
pub fn settings_of(plugin: &Plugin, findings: &mut Findings) -> Option<Settings> {
    let settings = validate(Settings::of(plugin), findings)?;
    for name in settings.variables() {
        if !plugin.gets_variable(name) {
            findings.error(
                "variable-not-passed",
                format!("the settings name the variable {name}, which the VM is not given"),
                "list it in vm_config.environment_variables.host_env_keys (Istio: vmConfig.env)",
            );
        }
    }
    Some(settings)
}

/// The cluster that a setting names, if the config defines it.
pub fn cluster<'a>(
    bootstrap: &Bootstrap<'a>,
    setting: &str,
    name: &str,
    findings: &mut Findings,
) -> Option<&'a Value> {
    let cluster = bootstrap.cluster(name);
    let problem = format!("{setting} names the cluster {name}, which is not in this file");
    match cluster {
        Some(_) => {}
        None if bootstrap.config.has("dynamic_resources.cds_config") => {
            findings.warn("not-checked", problem, "make sure that CDS delivers it");
        }
        None => findings.error(
            "missing-cluster",
            problem,
            "add the cluster, or correct the name",
        ),
    }
    cluster
}

/// The internal listener that a cluster leads to, if the config defines it.
pub fn internal_listener<'a>(
    bootstrap: &Bootstrap<'a>,
    name: &str,
    findings: &mut Findings,
) -> Option<&'a Value> {
    const CODE: &str = "missing-listener";
    if !bootstrap.config.has(ASSUMED) && !bootstrap::allows_internal_listeners(bootstrap.config) {
        let fix = "add envoy.bootstrap.internal_listener to bootstrap_extensions";
        findings.error(CODE, "internal listeners are not switched on", fix);
    }
    let listener = bootstrap
        .listener(name)
        .filter(|listener| listener.has("internal_listener"));
    let problem = format!("a cluster leads to {name}, which is no internal listener here");
    match listener {
        Some(_) => {}
        None if bootstrap.config.has("dynamic_resources.lds_config") => {
            findings.warn("not-checked", problem, "make sure that LDS delivers it");
        }
        None => findings.error(CODE, problem, "copy it from envoy/redis.yaml"),
    }
    listener
}
