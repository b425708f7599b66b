//! Envoy Gateway's resources: the filter in an `EnvoyExtensionPolicy`, or in a patch.

use idempotency_core::config::{Module, Role};
use idempotency_core::model::caller::CallerSource;
use serde_norway::Value;

use super::{Findings, identity, marks, retries};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, CLUSTERS, LISTENERS, render};
use crate::resources::{Resource, Resources};
use crate::settings::Settings;

const EXTENSION: &str = "EnvoyExtensionPolicy";
pub const KINDS: [&str; 2] = [EXTENSION, "EnvoyPatchPolicy"];
const USE_ADD: &str = "or use what `idemctl add` prints";
/// Those that Envoy Gateway puts after an extension, unless `filterOrder` moves them.
const LATE_GATES: [&str; 3] = ["rbac", "local_ratelimit", "ratelimit"];

pub fn check(all: &Resources, found: &mut Findings) {
    let patches = || {
        all.all(KINDS[1])
            .flat_map(|it| it.list("spec.json_patches"))
    };
    let mut added = Value::Null;
    for (kind, list) in [(".Listener", LISTENERS), (".Cluster", CLUSTERS)] {
        let whole = patches()
            .filter(|it| it.text("type").ends_with(kind) && it.has("operation.value.name"));
        let whole = whole
            .filter(|it| it.text("operation.path").is_empty() && !it.has("operation.json_path"));
        added.set(
            list,
            whole
                .map(|it| it.at("operation.value").clone())
                .collect::<Vec<_>>(),
        );
    }
    let names_claims = patches().any(|it| it.text("operation.value.name") == "idempotency_claims");
    for resource in KINDS.iter().flat_map(|kind| all.all(kind)) {
        let plugins = Plugin::find_all(resource);
        for (index, plugin) in plugins.iter().enumerate() {
            found.place = resource.label();
            let Some(settings) = &super::parse_plugin(plugin, found) else {
                continue;
            };
            if resource.text("kind") == EXTENSION {
                let has_reader = plugins[..index].iter().any(|it| it.role() == Role::Reader);
                placement(all, plugin, has_reader, found);
                replacements(all, resource, found);
                shared_origin(all, resource, settings, found);
            }
            identity(all, resource, settings, names_claims, found);
            wiring(all, &added, settings, found);
        }
    }
}

fn placement(all: &Resources, plugin: &Plugin, has_reader: bool, found: &mut Findings) {
    let own = match plugin.module {
        Module::Wasm => "envoy.filters.http.wasm",
        Module::Native => "envoy.filters.http.dynamic_modules",
    };
    let moves: Vec<_> = all
        .all("EnvoyProxy")
        .flat_map(|it| it.list("spec.filter_order"))
        .collect();
    let is_moved = |gate: &&str| {
        let gate = format!("envoy.filters.http.{gate}");
        let says = |it: &Value, name: &str, side, other: &str| {
            it.text("name") == name && it.text(side) == other
        };
        moves
            .iter()
            .any(|it| says(it, own, "after", &gate) || says(it, &gate, "before", own))
    };
    let late: Vec<_> = LATE_GATES.into_iter().filter(|it| !is_moved(it)).collect();
    if !late.is_empty() {
        found.error(
            "gate-after-filter",
            format!("no EnvoyProxy here moves {} before the filter, so keyed requests skip authorization and rate limits", late.join(", ")),
            format!("give its filterOrder {{name: envoy.filters.http.NAME, before: {own}}} for each, {USE_ADD}"),
        );
    }
    if plugin.module == Module::Wasm && !has_reader {
        found.error(
            "no-flag-no-reader",
            "no reader stands before the filter, so keyed requests time out",
            format!("list the module first with the config {{role: reader}}, {USE_ADD}"),
        );
    }
    if plugin.config.flag("fail_open") {
        found.error(
            "gate-after-filter",
            "with failOpen, a module that is down lets every retry run",
            "remove failOpen",
        );
    }
}

/// A policy on a route or a listener takes the place of its Gateway's.
fn replacements(all: &Resources, ours: &Value, found: &mut Findings) {
    let is_whole = |it: &&Value| it.text("kind") == "Gateway" && !it.has("section_name");
    let others = all
        .all(EXTENSION)
        .filter(|it| Plugin::find_all(it).is_empty() && !it.has("spec.merge_type"));
    for other in others
        .filter(|it| ours.targets().iter().any(is_whole) && !it.targets().iter().all(is_whole))
    {
        found.error(
            "route-unprotected",
            format!(
                "{} replaces this policy where it applies, so requests there are not protected",
                other.label()
            ),
            format!("add the reader and the filter to it, {USE_ADD}"),
        );
    }
}

fn shared_origin(all: &Resources, policy: &Value, settings: &Settings, found: &mut Findings) {
    for target in policy
        .targets()
        .iter()
        .filter(|it| it.text("kind") == "Gateway" && !it.has("section_name"))
    {
        let gateway = all.get("Gateway", policy.namespace(), target.text("name"));
        let listeners = gateway
            .map(|it| it.list("spec.listeners"))
            .unwrap_or_default();
        let differs =
            |it: &Value| it["port"] != listeners[0]["port"] || it.text("protocol") == "HTTPS";
        if settings.config.policy.forward.is_some() && listeners.iter().skip(1).any(differs) {
            found.error(
                "origin-routes-differ",
                "one origin serves several listeners, so a keyed request on one takes the routes of another",
                format!("give each listener a policy and an origin of its own, {USE_ADD}"),
            );
        }
    }
}

fn identity(
    all: &Resources,
    resource: &Value,
    settings: &Settings,
    names_claims: bool,
    found: &mut Findings,
) {
    let gateway = |it: &&Value| all.get("Gateway", resource.namespace(), it.text("name"));
    let policies: Vec<_> = match resource
        .targets()
        .iter()
        .filter_map(gateway)
        .collect::<Vec<_>>()[..]
    {
        [only] => all.policies("SecurityPolicy", only).collect(),
        _ => all.all("SecurityPolicy").collect(),
    };
    let providers: Vec<_> = policies
        .iter()
        .flat_map(|it| it.list("spec.jwt.providers"))
        .collect();
    let mut sources = (settings.active()).flat_map(|policy| policy.caller.iter().flatten());
    let reads_payload = sources.any(|source| matches!(source, CallerSource::JwtClaim(_)));
    for name in providers.iter().map(|provider| provider.text("name")) {
        if reads_payload && name != "payload" && !names_claims {
            found.error(
                "jwt-strips-identity",
                format!("the claims of provider {name} are under its own name, where `caller` does not look"),
                format!("name them in `caller` as properties, {USE_ADD}"),
            );
        }
    }
    let every: Vec<_> = all.all("SecurityPolicy").collect();
    let verifies_here = |policy: &Value| policy.has("spec.jwt") && policies.contains(&policy);
    identity::check_resources(settings, ("SecurityPolicy", &every), verifies_here, found);
}

fn wiring(all: &Resources, added: &Value, settings: &Settings, found: &mut Findings) {
    let proxies: Vec<_> = all
        .all("EnvoyProxy")
        .map(|it| render::flow(it.at("spec.bootstrap")))
        .collect();
    if added.has(LISTENERS)
        && !added.list(LISTENERS).is_empty()
        && !proxies.iter().any(|it| it.contains("InternalListener"))
    {
        let problem =
            "no EnvoyProxy here switches internal listeners on, so keyed requests get 503";
        let fix = "merge envoy.bootstrap.internal_listener into its bootstrap";
        match proxies.is_empty() {
            true => found.warn("not-checked", problem, fix),
            false => found.error("missing-listener", problem, fix),
        }
    }
    let has_retries = all
        .all("BackendTrafficPolicy")
        .any(|it| it.has("spec.retry"));
    if has_retries
        && settings
            .active()
            .any(|it| it.forward.is_none() && !it.send_once)
    {
        found.error(
            "unsafe-retry",
            "a retry policy can send a keyed request twice",
            "remove \"send_once\": false",
        );
    }
    for name in settings.forward_clusters() {
        for origin in envoy::managers_behind(added, name) {
            found.place = origin.place();
            marks::check(origin.config, &[], found);
            marks::cluster(origin.config, name, settings, found);
            retries::of_unseen(origin.config, found);
        }
    }
}
