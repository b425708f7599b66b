//! Envoy Gateway's resources: the filter in an `EnvoyExtensionPolicy`, or in a patch.

use idempotency_core::config::{Module, Policy, Role};

use serde_norway::Value;

use super::finding::{Findings, Place};
use super::{identity, origin, origin_routes, site, tunnel};
use crate::envoy::text::render;
use crate::envoy::{Bootstrap, Message, Plugin};
use crate::resources::{self, Resource, Resources, is_whole_gateway};
use crate::settings::Settings;

const EXTENSION: &str = "EnvoyExtensionPolicy";
const PATCH: &str = "EnvoyPatchPolicy";
pub const KINDS: [&str; 2] = [EXTENSION, PATCH];
const USE_ADD: &str = "or use what `idemctl add` prints";
/// Those that Envoy Gateway puts after an extension, unless `filterOrder` moves them.
const LATE_GATES: [&str; 3] = ["rbac", "local_ratelimit", "ratelimit"];

pub fn check(all: &Resources, findings: &Findings) {
    let added = resources::added_by(&Vec::from_iter(all.all(PATCH)));
    let added = Bootstrap::new(&added);
    for resource in KINDS.iter().flat_map(|kind| all.all(kind)) {
        let plugins = Plugin::find_all(resource);
        for (index, plugin) in plugins.iter().enumerate() {
            let place = &findings.at(resource.label());
            let Some(settings) = &site::settings_of(plugin, place) else {
                continue;
            };
            if resource.text("kind") == EXTENSION {
                placement(all, plugin, &plugins[..index], place);
                replacements(all, resource, place);
                shared_origin(all, resource, settings, place);
            }
            claims(all, resource, settings, place);
            retries(all, settings, place);
            if !added.listeners().is_empty() {
                internal_listeners(all, place);
            }
            tunnel::check_added(&added, &settings.config.store, place);
            origin::check_added(&added, settings, place);
        }
    }
}

fn placement(all: &Resources, plugin: &Plugin, earlier: &[Plugin], place: &Place) {
    let own = match plugin.module {
        Module::Wasm => "envoy.filters.http.wasm",
        Module::Native => "envoy.filters.http.dynamic_modules",
    };
    let is_late = |gate: &&str| {
        let gate = format!("envoy.filters.http.{gate}");
        let mut moves = all.each("EnvoyProxy", "spec.filter_order");
        !moves.any(|entry| {
            (entry["name"] == own && entry["after"] == gate)
                || (entry["name"] == gate && entry["before"] == own)
        })
    };
    let late = Vec::from_iter(LATE_GATES.into_iter().filter(is_late)).join(", ");
    if !late.is_empty() {
        place.error(
            "gate-after-filter",
            format!("no EnvoyProxy here moves {late} before the filter, so keyed requests skip authorization and rate limits"),
            format!("give its filterOrder {{name: envoy.filters.http.NAME, before: {own}}} for each, {USE_ADD}"),
        );
    }
    if plugin.module == Module::Wasm && !earlier.iter().any(|other| other.role() == Role::Reader) {
        place.error(
            "no-flag-no-reader",
            "no reader stands before the filter, so keyed requests time out",
            format!("list the module first with the config {{role: reader}}, {USE_ADD}"),
        );
    }
    if plugin.config.flag("fail_open") {
        let problem = "with failOpen, a module that is down lets every retry run";
        place.error("gate-after-filter", problem, "remove failOpen");
    }
}

/// A policy on a route or a listener takes the place of its Gateway's.
fn replacements(all: &Resources, ours: &Value, place: &Place) {
    let replaces = |other: &&Value| {
        ours.targets().into_iter().any(is_whole_gateway)
            && !other.targets().into_iter().all(is_whole_gateway)
            && !other.has("spec.merge_type")
            && !Plugin::is_in(other)
    };
    for other in all.all(EXTENSION).filter(replaces).map(Value::label) {
        place.error(
            "route-unprotected",
            format!(
                "{other} replaces this policy where it applies, so requests there are not protected"
            ),
            format!("add the reader and the filter to it, {USE_ADD}"),
        );
    }
}

fn shared_origin(all: &Resources, policy: &Value, settings: &Settings, place: &Place) {
    let targets = policy
        .targets()
        .into_iter()
        .filter(|target| is_whole_gateway(target));
    let mut gateways =
        targets.filter_map(|target| all.get("Gateway", policy.namespace(), target.text("name")));
    let has_several_tables = |gateway: &Value| {
        let mut pairs = gateway.list("spec.listeners").windows(2);
        pairs.any(|pair| pair[0]["port"] != pair[1]["port"] || pair[1]["protocol"] == "HTTPS")
    };
    if settings.config.policy.forward.is_some() && gateways.any(has_several_tables) {
        place.error(
            origin_routes::CODE,
            "one origin serves several listeners, so a keyed request on one takes the routes of another",
            format!("give each listener a policy and an origin of its own, {USE_ADD}"),
        );
    }
}

fn claims(all: &Resources, resource: &Value, settings: &Settings, place: &Place) {
    const KIND: &str = "SecurityPolicy";
    let gateway = |target: &Value| all.get("Gateway", resource.namespace(), target.text("name"));
    let every: Vec<_> = all.all(KIND).collect();
    let policies = match Vec::from_iter(resource.targets().into_iter().filter_map(gateway))[..] {
        [only] => all.policies(KIND, only),
        _ => every.clone(),
    };
    let mut added = all.each(PATCH, "spec.json_patches.operation.value.name");
    let is_renamed = added.any(|name| name == "idempotency_claims");
    let reads_payload = settings.caller_sources().any(identity::is_claim);
    let providers = policies
        .iter()
        .map(|policy| policy.each("spec.jwt.providers"));
    for name in providers.flatten().map(|provider| provider.text("name")) {
        if reads_payload && name != "payload" && !is_renamed {
            place.error(
                "jwt-strips-identity",
                format!("the claims of provider {name} are under its own name, where `caller` does not look"),
                format!("name them in `caller` as properties, {USE_ADD}"),
            );
        }
    }
    let verifies_here = |policy: &Value| policy.has("spec.jwt") && policies.contains(&policy);
    identity::check_resources(settings, (KIND, &every), verifies_here, place);
}

fn retries(all: &Resources, settings: &Settings, place: &Place) {
    let is_retried = all.each("BackendTrafficPolicy", "spec.retry").count() > 0;
    let allows_it = |policy: &Policy| policy.forward.is_none() && !policy.send_once;
    if is_retried && settings.active().any(allows_it) {
        let problem = "a retry policy can send a keyed request twice";
        place.error("unsafe-retry", problem, "remove \"send_once\": false");
    }
}

fn internal_listeners(all: &Resources, place: &Place) {
    let problem = "no EnvoyProxy here switches internal listeners on, so keyed requests get 503";
    let fix = "merge envoy.bootstrap.internal_listener into its bootstrap";
    let allows_them =
        |proxy: &Value| render::flow(proxy.at("spec.bootstrap")).contains("InternalListener");
    if all.all("EnvoyProxy").next().is_none() {
        place.warn("not-checked", problem, fix);
    } else if !all.all("EnvoyProxy").any(allows_them) {
        place.error("missing-listener", problem, fix);
    }
}
