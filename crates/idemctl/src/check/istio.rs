//! Istio's resources: the filter in a `WasmPlugin` or a `TrafficExtension`, and what an
//! `EnvoyFilter` adds.

use idempotency_core::config::Role;
use serde_norway::Value;

use super::finding::{Findings, Place};
use super::{envoy_gateway, headers, identity, origin, origin_routes, site, tunnel};
use crate::envoy::filters::JWT_AUTHN;
use crate::envoy::plugin::EXTENSION_KINDS;
use crate::envoy::{Bootstrap, MANAGER, Message, Plugin};
use crate::resources::{self, Resource, Resources};
use crate::settings::Settings;
use crate::wiring::{self, yaml};

/// Its policies apply in every namespace.
const ROOT_NAMESPACE: &str = "istio-system";

pub fn check(all: &Resources, findings: &Findings) {
    let is_istios = |resource: &&&Value| !envoy_gateway::KINDS.contains(&resource.text("kind"));
    for resource in all.0.iter().filter(is_istios) {
        let (kind, spec) = (resource.text("kind"), resource.at("spec"));
        let is_extension = EXTENSION_KINDS.contains(&kind);
        for plugin in &Plugin::find_all(resource) {
            let place = &findings.at(format!("{kind} {}", resource.name()));
            if let Some(settings) = &site::settings_of(plugin, place) {
                let neighbours = neighbours(all, resource);
                if is_extension {
                    placement(spec, &neighbours, place);
                }
                headers::check_manager(&connection_manager(spec, &neighbours), settings, place);
                let patches_verifier = |other: &&Value| other.contains_type(JWT_AUTHN);
                if !neighbours.iter().any(patches_verifier) {
                    verifier(all, resource, settings, place);
                }
                shared_origin(spec, settings, place);
                added_wiring(&neighbours, settings, place);
            } else if is_extension && plugin.role() == Role::Bridge {
                place.error(
                    tunnel::CODE,
                    format!("a {kind} cannot have a vm_id, and the bridge needs its own"),
                    "add the bridge with an EnvoyFilter",
                );
            }
        }
    }
}

/// The resources that may apply to the same pods as this one.
fn neighbours<'a>(all: &Resources<'a>, resource: &Value) -> Vec<&'a Value> {
    let own = resource.pod_selector();
    let is_near = |other: &&Value| {
        let other = other.pod_selector();
        own.is_null() || other.is_null() || resources::overlap(own, other)
    };
    all.0.iter().copied().filter(is_near).collect()
}

fn placement(spec: &Value, neighbours: &[&Value], place: &Place) {
    fn phase(spec: &Value) -> Option<&str> {
        spec.at("phase")
            .as_str()
            .filter(|phase| !phase.starts_with("UNSPECIFIED"))
    }
    if let Some(early @ ("AUTHN" | "AUTHZ")) = phase(spec) {
        let problem =
            format!("phase {early} runs before Istio's authorization, so replays skip it");
        place.error("gate-after-filter", problem, "use phase STATS, or none");
    }
    let priority = |spec: &Value| spec.at("priority").as_i64().unwrap_or(0);
    let is_its_reader = |other: &&Value| {
        Plugin::find(other, Role::Reader).is_some()
            && phase(other.at("spec")) == phase(spec)
            && priority(other.at("spec")) > priority(spec)
    };
    if !neighbours.iter().any(is_its_reader) {
        place.error(
            "no-flag-no-reader",
            "no reader in this file runs before the filter, so keyed requests time out",
            "add a resource like this one, with pluginConfig {role: reader}, the same phase and \
             a higher priority",
        );
    }
}

/// What Istio may set on the plugin's connection manager, and this file's changes to that.
fn connection_manager(spec: &Value, neighbours: &[&Value]) -> Value {
    let modes = spec.list("match");
    let is_inbound = !modes.is_empty() && modes.iter().all(|entry| entry["mode"] == "SERVER");
    let mut manager = yaml!("{tracing: {}}");
    let merged_by = |other| resources::patch_values(other, "MERGE", "NETWORK_FILTER");
    let merged = neighbours.iter().copied().flat_map(merged_by);
    for change in merged.flat_map(|value| value.find_all(MANAGER)) {
        wiring::extend(&mut manager, change.clone());
    }
    for (setting, value) in [
        ("use_remote_address", Value::from(!is_inbound)),
        ("forward_client_cert_details", "APPEND_FORWARD".into()),
    ] {
        if !manager.has(setting) {
            manager.set(setting, value);
        }
    }
    manager
}

fn verifier(all: &Resources, ours: &Value, settings: &Settings, place: &Place) {
    const KIND: &str = "RequestAuthentication";
    // A pod may have the labels of both selectors, unless they disagree on one.
    let own = ours.pod_selector();
    let disagrees = |(name, value): (&Value, &Value)| own.get(name).is_some_and(|own| own != value);
    let verifies_here = |policy: &Value| {
        let mut labels = policy.pod_selector().as_mapping().into_iter().flatten();
        policy.has("spec.jwt_rules")
            && [ours.namespace(), ROOT_NAMESPACE].contains(&policy.namespace())
            && !labels.any(disagrees)
    };
    let policies: Vec<_> = all.all(KIND).collect();
    identity::check_resources(settings, (KIND, &policies), verifies_here, place);
}

/// A gateway has a route table for each port.
fn shared_origin(spec: &Value, settings: &Settings, place: &Place) {
    let ports = spec.each("match.ports");
    if spec.has("phase") && ports.count() != 1 && settings.config.policy.forward.is_some() {
        place.warn(
            origin_routes::CODE,
            "one origin serves every port that this selects, so a keyed request on one can take the routes of another",
            "give each port a plugin and an origin of its own, as `idemctl add` does",
        );
    }
}

fn added_wiring(neighbours: &[&Value], settings: &Settings, place: &Place) {
    let added = resources::added_by(neighbours);
    let added = Bootstrap::new(&added);
    for name in &settings.origins {
        if name.starts_with("idempotency_")
            && added.cluster(name).is_none()
            && !added.clusters().is_empty()
        {
            let problem = format!("forward.cluster names {name}, which no EnvoyFilter here adds");
            place.error("missing-cluster", problem, "add it, or correct the name");
        }
    }
    tunnel::check_added(&added, &settings.config.store, place);
    origin::check_added(&added, settings, place);
}
