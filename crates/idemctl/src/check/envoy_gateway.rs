//! Envoy Gateway's resources: the filter in an `EnvoyExtensionPolicy`, or in a patch.

use idempotency_core::config::{Module, Policy, Role};
use idempotency_core::model::caller::CallerSource;
use serde_norway::Value;

use super::finding::Findings;
use super::{identity, origin, origin_routes, site, tunnel};
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::text::render;
use crate::resources::{self, Resource, Resources, is_whole_gateway};
use crate::settings::Settings;

const EXTENSION: &str = "EnvoyExtensionPolicy";
const PATCH: &str = "EnvoyPatchPolicy";
pub const KINDS: [&str; 2] = [EXTENSION, PATCH];
const USE_ADD: &str = "or use what `idemctl add` prints";
/// Those that Envoy Gateway puts after an extension, unless `filterOrder` moves them.
const LATE_GATES: [&str; 3] = ["rbac", "local_ratelimit", "ratelimit"];

pub fn check(all: &Resources, findings: &mut Findings) {
    let added = resources::added_by(&Vec::from_iter(all.all(PATCH)));
    let added = Bootstrap::new(&added);
    for resource in KINDS.iter().flat_map(|kind| all.all(kind)) {
        let plugins = Plugin::find_all(resource);
        for (index, plugin) in plugins.iter().enumerate() {
            findings.place = resource.label();
            let Some(settings) = &site::settings_of(plugin, findings) else {
                continue;
            };
            if resource.text("kind") == EXTENSION {
                placement(all, plugin, &plugins[..index], findings);
                replacements(all, resource, findings);
                shared_origin(all, resource, settings, findings);
            }
            claims(all, resource, settings, findings);
            retries(all, settings, findings);
            if !added.listeners().is_empty() {
                internal_listeners(all, findings);
            }
            tunnel::check_added(&added, &settings.config.store, findings);
            origin::check_added(&added, settings, findings);
        }
    }
}

fn placement(all: &Resources, plugin: &Plugin, earlier: &[Plugin], findings: &mut Findings) {
    let own = match plugin.module {
        Module::Wasm => "envoy.filters.http.wasm",
        Module::Native => "envoy.filters.http.dynamic_modules",
    };
    let is_late = |gate: &&str| {
        let gate = format!("envoy.filters.http.{gate}");
        let mut moves = all
            .all("EnvoyProxy")
            .flat_map(|proxy| proxy.list("spec.filter_order"));
        !moves.any(|entry| {
            (entry["name"] == own && entry["after"] == gate)
                || (entry["name"] == gate && entry["before"] == own)
        })
    };
    let late = Vec::from_iter(LATE_GATES.into_iter().filter(is_late)).join(", ");
    if !late.is_empty() {
        findings.error(
            "gate-after-filter",
            format!("no EnvoyProxy here moves {late} before the filter, so keyed requests skip authorization and rate limits"),
            format!("give its filterOrder {{name: envoy.filters.http.NAME, before: {own}}} for each, {USE_ADD}"),
        );
    }
    if plugin.module == Module::Wasm && !earlier.iter().any(|other| other.role() == Role::Reader) {
        findings.error(
            "no-flag-no-reader",
            "no reader stands before the filter, so keyed requests time out",
            format!("list the module first with the config {{role: reader}}, {USE_ADD}"),
        );
    }
    if plugin.config.flag("fail_open") {
        let problem = "with failOpen, a module that is down lets every retry run";
        findings.error("gate-after-filter", problem, "remove failOpen");
    }
}

/// A policy on a route or a listener takes the place of its Gateway's.
fn replacements(all: &Resources, ours: &Value, findings: &mut Findings) {
    let replaces = |other: &&Value| {
        ours.targets().into_iter().any(is_whole_gateway)
            && !other.targets().into_iter().all(is_whole_gateway)
            && !other.has("spec.merge_type")
            && !Plugin::is_in(other)
    };
    for other in all.all(EXTENSION).filter(replaces).map(Value::label) {
        findings.error(
            "route-unprotected",
            format!(
                "{other} replaces this policy where it applies, so requests there are not protected"
            ),
            format!("add the reader and the filter to it, {USE_ADD}"),
        );
    }
}

fn shared_origin(all: &Resources, policy: &Value, settings: &Settings, findings: &mut Findings) {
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
        findings.error(
            origin_routes::CODE,
            "one origin serves several listeners, so a keyed request on one takes the routes of another",
            format!("give each listener a policy and an origin of its own, {USE_ADD}"),
        );
    }
}

fn claims(all: &Resources, resource: &Value, settings: &Settings, findings: &mut Findings) {
    const KIND: &str = "SecurityPolicy";
    let gateway = |target: &Value| all.get("Gateway", resource.namespace(), target.text("name"));
    let every: Vec<_> = all.all(KIND).collect();
    let policies = match Vec::from_iter(resource.targets().into_iter().filter_map(gateway))[..] {
        [only] => all.policies(KIND, only),
        _ => every.clone(),
    };
    let mut patches = all
        .all(PATCH)
        .flat_map(|policy| policy.list("spec.json_patches"));
    let is_renamed =
        patches.any(|patch| patch.text("operation.value.name") == "idempotency_claims");
    let mut sources = settings
        .active()
        .flat_map(|policy| policy.caller.iter().flatten());
    let reads_payload = sources.any(|source| matches!(source, CallerSource::JwtClaim(_)));
    let providers = policies
        .iter()
        .flat_map(|policy| policy.list("spec.jwt.providers"));
    for name in providers.map(|provider| provider.text("name")) {
        if reads_payload && name != "payload" && !is_renamed {
            findings.error(
                "jwt-strips-identity",
                format!("the claims of provider {name} are under its own name, where `caller` does not look"),
                format!("name them in `caller` as properties, {USE_ADD}"),
            );
        }
    }
    let verifies_here = |policy: &Value| policy.has("spec.jwt") && policies.contains(&policy);
    identity::check_resources(settings, (KIND, &every), verifies_here, findings);
}

fn retries(all: &Resources, settings: &Settings, findings: &mut Findings) {
    let is_retried = all
        .all("BackendTrafficPolicy")
        .any(|policy| policy.has("spec.retry"));
    let allows_it = |policy: &Policy| policy.forward.is_none() && !policy.send_once;
    if is_retried && settings.active().any(allows_it) {
        let problem = "a retry policy can send a keyed request twice";
        findings.error("unsafe-retry", problem, "remove \"send_once\": false");
    }
}

fn internal_listeners(all: &Resources, findings: &mut Findings) {
    let problem = "no EnvoyProxy here switches internal listeners on, so keyed requests get 503";
    let fix = "merge envoy.bootstrap.internal_listener into its bootstrap";
    let allows_them =
        |proxy: &Value| render::flow(proxy.at("spec.bootstrap")).contains("InternalListener");
    if all.all("EnvoyProxy").next().is_none() {
        findings.warn("not-checked", problem, fix);
    } else if !all.all("EnvoyProxy").any(allows_them) {
        findings.error("missing-listener", problem, fix);
    }
}
