//! `idemctl check`: the traps that Envoy would load without complaint.

mod by_host;
mod chain;
mod differences;
mod envoy_gateway;
mod exposure;
mod finding;
mod headers;
mod hop;
mod identity;
mod istio;
mod marks;
mod namespace;
mod native;
mod origin;
mod retries;
mod routing;
mod running;
mod service;
mod store;
mod tunnel;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use idempotency_core::config::{ConfigError, Module};
use serde_norway::Value;

use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::xds::{self, Discovered};
use crate::envoy::{self, CLUSTERS, File, LISTENERS, Manager};
use crate::exit::Exit;
use crate::output::Output;
use crate::resources::Resources;
use crate::settings::Settings;
pub use finding::{Findings, Severity};
use headers::Approach;

/// One use of the filter in an Envoy config.
struct Site<'a> {
    bootstrap: &'a Value,
    manager: &'a Manager<'a>,
    before: &'a [Value],
    after: &'a [Value],
    plugin: &'a Plugin<'a>,
    settings: &'a Settings,
}

#[derive(serde::Serialize)]
struct Report {
    ok: bool,
    #[serde(flatten)]
    found: Findings,
}

#[derive(clap::Args)]
pub struct Args {
    /// YAML or JSON; - for standard input
    #[arg(required_unless_present = "admin", conflicts_with = "admin")]
    file: Option<PathBuf>,
    /// Check what a running Envoy has loaded, through its admin interface
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let found = match &args.file {
        Some(path) => file(path)?,
        None => running::check(args.admin.as_deref().unwrap_or_default())?,
    };
    let ok = found.count(Severity::Error) == 0;
    output.print(&Report { ok, found })?;
    Ok(Exit::refused_if(!ok))
}

fn file(path: &Path) -> Result<Findings> {
    let (file, place) = (File::read(path)?, path.display().to_string());
    let mut found = Findings::at(&place);
    if file.documents.is_empty() {
        found.error(
            "empty-file",
            "the file is empty, or has only comments",
            "if `idemctl add` wrote it, see why that failed; the default settings are {}",
        );
    } else if let Some(text) = file.bare_settings() {
        if let Some(settings) = judge(Settings::parse(&text), &mut found) {
            check_alone(&settings, &mut found);
        }
    } else if let Some(listeners) = xds::listeners_in(&file.documents[0]) {
        let config = xds::with_assumed_clusters(&listeners);
        found = whole(
            &Discovered::of_files(&config, listeners, path).join(&config),
            &place,
        );
    } else if let Some(config) = file.bootstrap() {
        found = whole(
            &Discovered::of_files(config, Vec::new(), path).join(config),
            &place,
        );
    } else if Resources::of(&file.documents).has_filter() {
        found = resources(&Resources::of(&file.documents));
    } else {
        no_filter(&mut found);
    }
    Ok(found)
}

pub fn resources(all: &Resources) -> Findings {
    let mut found = Findings::default();
    istio::check(all, &mut found);
    envoy_gateway::check(all, &mut found);
    found
}

fn no_filter(found: &mut Findings) {
    found.error(
        "no-filter",
        "no Wasm plugin or dynamic module has `idempotency` in its name, vm_id or file name",
        "run `idemctl add`, or name the plugin `idempotency`",
    );
}

/// A config with all that it discovers, which must have the filter somewhere.
fn whole(config: &Value, place: &str) -> Findings {
    let mut found = Findings::at(place);
    match Plugin::find_all(config).is_empty() {
        true => no_filter(&mut found),
        false => found = bootstrap(config),
    }
    found
}

pub fn bootstrap(bootstrap: &Value) -> Findings {
    let mut found = Findings::default();
    for listener in bootstrap.list(LISTENERS) {
        found.place = envoy::place(listener);
        store::check_bridges(bootstrap, listener, &mut found);
        for manager in &envoy::managers(listener) {
            check_filters(bootstrap, manager, manager.filters(), &mut found);
            for upgrade in manager.config.list("upgrade_configs") {
                check_filters(bootstrap, manager, upgrade.list("filters"), &mut found);
            }
        }
    }
    found
}

/// Settings without the config around them.
fn check_alone(settings: &Settings, found: &mut Findings) {
    let mut manager = Value::Null;
    manager.set("generate_request_id", false);
    manager.set("forward_client_cert_details", "SANITIZE_SET");
    let harmless = Approach {
        manager: &manager,
        filters: &[],
        header_prefix: "",
    };
    headers::check(&harmless, settings, found);
    if settings.forward_clusters().len() > 1 {
        for cluster in settings.picked_by_host() {
            found.warn(by_host::CODE, by_host::problem(cluster), by_host::FIX);
        }
    }
}

fn check_filters(bootstrap: &Value, manager: &Manager, filters: &[Value], found: &mut Findings) {
    for (index, entry) in filters.iter().enumerate() {
        for plugin in &Plugin::find_all(entry) {
            found.place = manager.place();
            let Some(settings) = &parse_plugin(plugin, found) else {
                continue;
            };
            let (before, after) = (&filters[..index], &filters[index + 1..]);
            let site = Site {
                bootstrap,
                manager,
                before,
                after,
                plugin,
                settings,
            };
            chain::check(&site, found);
            identity::check(&site, found);
            let approach = Approach {
                manager: manager.config,
                filters: before,
                header_prefix: bootstrap.text("header_prefix"),
            };
            headers::check(&approach, settings, found);
            store::check(&site, found);
            exposure::check(&site, found);
            namespace::check(&site, found);
            routing::check(&site, found);
            differences::rerouting(&site, found);
            origin::check(&site, found);
            found.place = manager.place();
            service::check(&site, found);
            if plugin.module == Module::Native {
                native::check(&site, found);
            }
        }
    }
}

fn judge(parsed: Result<Option<Settings>, ConfigError>, found: &mut Findings) -> Option<Settings> {
    let fix = "correct the setting; `idemctl schema` describes them all";
    let settings = parsed
        .map_err(|error| found.error("invalid-setting", error, fix))
        .ok()??;
    for fault in &settings.config.ineffective {
        found.error("ineffective-setting", fault, "remove it, or what hides it");
    }
    Some(settings)
}

/// The settings of a plugin in the `filter` role.
fn parse_plugin(plugin: &Plugin, found: &mut Findings) -> Option<Settings> {
    let settings = judge(plugin.parse(), found)?;
    for name in settings
        .variables()
        .filter(|name| !plugin.gets_variable(name))
    {
        found.error(
            "variable-not-passed",
            format!("the settings name the variable {name}, which the VM is not given"),
            "list it in vm_config.environment_variables.host_env_keys (Istio: vmConfig.env)",
        );
    }
    Some(settings)
}

impl<'a> Site<'a> {
    /// The cluster that a setting names, if this file defines it.
    fn cluster(&self, setting: &str, name: &str, found: &mut Findings) -> Option<&'a Value> {
        let cluster = envoy::named(self.bootstrap, CLUSTERS, name);
        let problem = format!("{setting} names the cluster {name}, which is not in this file");
        match cluster {
            Some(_) => {}
            None if self.bootstrap.has("dynamic_resources.cds_config") => {
                found.warn("not-checked", problem, "make sure that CDS delivers it");
            }
            None => found.error(
                "missing-cluster",
                problem,
                "add the cluster, or correct the name",
            ),
        }
        cluster
    }

    /// The internal listener of that name, if this file defines it.
    fn internal_listener(&self, name: &str, found: &mut Findings) -> Option<&'a Value> {
        if !envoy::allows_internal_listeners(self.bootstrap) {
            found.error(
                "missing-listener",
                "internal listeners are not switched on",
                "add envoy.bootstrap.internal_listener to bootstrap_extensions",
            );
        }
        let listener = envoy::named(self.bootstrap, LISTENERS, name)
            .filter(|listener| listener.has("internal_listener"));
        let problem = format!("a cluster leads to {name}, which is no internal listener here");
        match listener {
            Some(_) => {}
            None if self.bootstrap.has("dynamic_resources.lds_config") => {
                found.warn("not-checked", problem, "make sure that LDS delivers it");
            }
            None => found.error("missing-listener", problem, "copy it from envoy/redis.yaml"),
        }
        listener
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [errors, warnings] = [Severity::Error, Severity::Warning].map(|s| self.found.count(s));
        let verdict = if self.ok { "ok" } else { "failed" };
        writeln!(
            out,
            "{}{verdict} (errors: {errors}, warnings: {warnings})",
            self.found
        )
    }
}
