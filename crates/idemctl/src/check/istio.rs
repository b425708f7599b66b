//! Kubernetes manifests: Istio's `WasmPlugin` and `TrafficExtension`, and what an `EnvoyFilter` adds.

use idempotency_core::config::Role;
use serde_norway::Value;

use super::headers::{self, Approach};
use super::{Findings, by_host, envoy_gateway, identity, marks, retries};
use crate::envoy::message::Message;
use crate::envoy::plugin::{EXTENSION_KINDS, Plugin};
use crate::envoy::{self, CLUSTERS, JWT_AUTHN, LISTENERS, MANAGER, routes};
use crate::resources::{Resource, Resources, selects};
use crate::settings::Settings;

/// Its policies apply in every namespace.
const ROOT_NAMESPACE: &str = "istio-system";

struct Manifests<'a> {
    resources: Vec<&'a Value>,
    /// The listeners and clusters that patches add, laid out as a bootstrap config.
    added: Value,
}

pub fn check(all: &Resources, found: &mut Findings) {
    let is_istios = |it: &&&Value| !envoy_gateway::KINDS.contains(&it.text("kind"));
    for resource in all.0.iter().filter(is_istios) {
        let (kind, manifests) = (resource.text("kind"), Manifests::around(all, resource));
        let is_extension = EXTENSION_KINDS.contains(&kind);
        for plugin in &Plugin::find_all(resource) {
            found.place = format!("{kind} {}", resource.text("metadata.name"));
            if let Some(settings) = &super::parse_plugin(plugin, found) {
                if is_extension {
                    manifests.placement(resource.at("spec"), found);
                }
                manifests.identity(resource.at("spec"), settings, found);
                manifests.verifier(all, resource, settings, found);
                shared_origin(resource.at("spec"), settings, found);
                manifests.origins(settings, found);
            } else if is_extension && plugin.role() == Role::Bridge {
                found.error(
                    "bridge-shares-vm",
                    format!("a {kind} cannot have a vm_id, and the bridge needs its own"),
                    "add the bridge with an EnvoyFilter",
                );
            }
        }
    }
}

/// A gateway has a route table for each port.
fn shared_origin(spec: &Value, settings: &Settings, found: &mut Findings) {
    let ports = spec.list("match").iter().flat_map(|it| it.list("ports"));
    if spec.has("phase") && ports.count() != 1 && settings.config.policy.forward.is_some() {
        found.warn(
            "origin-routes-differ",
            "one origin serves every port that this selects, so a keyed request on one can take the routes of another",
            "give each port a plugin and an origin of its own, as `idemctl add` does",
        );
    }
}

/// Those of the pods that a resource selects. Null if it has no selector.
fn labels(resource: &Value) -> &Value {
    match resource.at("spec.selector.match_labels") {
        Value::Null => resource.at("spec.workload_selector.labels"),
        labels => labels,
    }
}

fn phase(spec: &Value) -> &str {
    Some(spec.text("phase"))
        .filter(|phase| !phase.starts_with("UNSPECIFIED"))
        .unwrap_or_default()
}

impl<'a> Manifests<'a> {
    /// Those that may apply to the same pods as this one.
    fn around(all: &Resources<'a>, resource: &Value) -> Self {
        let own = labels(resource);
        let is_near = |other: &&Value| {
            let other = labels(other);
            own.is_null() || other.is_null() || selects(own, other) || selects(other, own)
        };
        let mut manifests = Self {
            resources: all.0.iter().copied().filter(is_near).collect(),
            added: Value::Null,
        };
        for (target, list) in [("LISTENER", LISTENERS), ("CLUSTER", CLUSTERS)] {
            let parts: Vec<_> = manifests.patches(target, "ADD").cloned().collect();
            manifests.added.set(list, parts);
        }
        manifests
    }

    fn patches(&self, target: &str, operation: &str) -> impl Iterator<Item = &'a Value> {
        let all = self.resources.iter();
        all.flat_map(|resource| resource.list("spec.config_patches"))
            .filter(move |it| it.text("apply_to") == target)
            .filter(move |it| it.text("patch.operation") == operation)
            .map(|it| it.at("patch.value"))
    }

    fn placement(&self, spec: &Value, found: &mut Findings) {
        if matches!(phase(spec), "AUTHN" | "AUTHZ") {
            found.error(
                "gate-after-filter",
                format!(
                    "phase {} runs before Istio's authorization, so replays skip it",
                    phase(spec)
                ),
                "use phase STATS, or none",
            );
        }
        let priority = |spec: &Value| spec.at("priority").as_i64().unwrap_or(0);
        let runs_just_before = |other: &&Value| {
            (Plugin::find_all(other).iter()).any(|plugin| plugin.role() == Role::Reader)
                && phase(other.at("spec")) == phase(spec)
                && priority(other.at("spec")) > priority(spec)
        };
        if !self.resources.iter().any(runs_just_before) {
            found.error(
                "no-flag-no-reader",
                "no reader in this file runs before the filter, so keyed requests time out",
                "add a resource like this one, with pluginConfig {role: reader}, the same phase \
                 and a higher priority",
            );
        }
    }

    fn identity(&self, spec: &Value, settings: &Settings, found: &mut Findings) {
        let approach = Approach {
            manager: &self.connection_manager(spec),
            filters: &[],
            header_prefix: "",
        };
        headers::check(&approach, settings, found);
    }

    fn verifier(&self, all: &Resources, ours: &Value, settings: &Settings, found: &mut Findings) {
        const KIND: &str = "RequestAuthentication";
        let is_patched_in = |resource: &&Value| !resource.find_all(JWT_AUTHN).is_empty();
        if self.resources.iter().any(is_patched_in) {
            return;
        }
        // A pod may have the labels of both selectors, unless they disagree on one.
        let own = labels(ours);
        let disagrees =
            |(name, value): (&Value, &Value)| own.get(name).is_some_and(|other| other != value);
        let verifies_here = |policy: &Value| {
            policy.has("spec.jwt_rules")
                && [ours.namespace(), ROOT_NAMESPACE].contains(&policy.namespace())
                && !labels(policy)
                    .as_mapping()
                    .into_iter()
                    .flatten()
                    .any(disagrees)
        };
        let policies: Vec<_> = all.all(KIND).collect();
        identity::check_resources(settings, (KIND, &policies), verifies_here, found);
    }

    /// What Istio may set on the plugin's connection manager, and this file's changes to that.
    fn connection_manager(&self, spec: &Value) -> Value {
        let modes = spec.list("match");
        let is_inbound = !modes.is_empty() && modes.iter().all(|it| it.text("mode") == "SERVER");
        let merged = self.patches("NETWORK_FILTER", "MERGE");
        let changes = merged.flat_map(|value| value.find_all(MANAGER));
        let fields = changes.filter_map(Value::as_mapping).flat_map(Clone::clone);
        let mut manager = Value::Mapping(fields.collect());
        for (setting, value) in [
            ("use_remote_address", Value::from(!is_inbound)),
            ("tracing", Value::Mapping(Default::default())),
            ("forward_client_cert_details", "APPEND_FORWARD".into()),
        ] {
            if !manager.has(setting) {
                manager.set(setting, value);
            }
        }
        manager
    }

    fn origins(&self, settings: &Settings, found: &mut Findings) {
        let behind = |cluster: &str| envoy::managers_behind(&self.added, cluster).pop();
        let clusters = settings.forward_clusters();
        // Each HTTPS server has a table of its own, while a plugin serves all on its port.
        let adds_routes = |cluster: &str| {
            let differs = |other: &&str| match behind(cluster).zip(behind(other)) {
                Some((ours, theirs)) => !routes::are_alike(ours.config, theirs.config),
                None => *other != cluster,
            };
            let table = behind(cluster).map(|it| it.config.text("rds.route_config_name"));
            clusters.iter().any(differs) || table.is_some_and(|name| name.starts_with("https."))
        };
        by_host::check(settings, adds_routes, found);
        let is_absent = |it: &&&str| {
            it.starts_with("idempotency_") && envoy::named(&self.added, CLUSTERS, it).is_none()
        };
        for name in clusters.iter().filter(is_absent) {
            if !self.added.list(CLUSTERS).is_empty() {
                let problem =
                    format!("forward.cluster names {name}, which no EnvoyFilter here adds");
                found.error("missing-cluster", problem, "add it, or correct the name");
            }
        }
        for name in &clusters {
            let Some(origin) = behind(name) else {
                continue;
            };
            found.place = origin.place();
            marks::check(origin.config, &[], found);
            marks::cluster(origin.config, name, settings, found);
            retries::of_unseen(origin.config, found);
        }
    }
}
