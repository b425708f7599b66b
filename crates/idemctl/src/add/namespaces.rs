//! Which listeners share their records.
//!
//! A fingerprint has no port, so listeners of different services need different namespaces, or one
//! service's response could be replayed for the other. Those that share a service need the same
//! one, or a retry that reaches the other listener would run again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use idempotency_core::config::Role;
use serde_norway::Value;

use super::settings::{self, DEFAULT_NAMESPACE};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, AGGREGATED, CLUSTERS, LISTENERS, routes};
use crate::exit::Exit;

/// Leaves room in a namespace for its prefix and a number.
const LONGEST_NAME: usize = 100;

/// By listener name. Several means that its services' records are already in more than one.
#[derive(Default)]
pub struct Namespaces(BTreeMap<String, BTreeSet<String>>);

/// Listeners that share a service, directly or through other listeners.
#[derive(Default)]
struct Group<'a> {
    listeners: Vec<&'a Value>,
    services: BTreeSet<&'a str>,
    /// Its routes cannot be seen, or let a request choose, so it may share a service with any.
    reaches_any: bool,
}

impl Namespaces {
    /// The last `discovered` listeners of `whole` are from a file of their own. `chosen` names
    /// those of `--listener`, which only matters for an internal one.
    pub fn choose(whole: &Value, discovered: usize, chosen: &[String]) -> Self {
        let mut namespaces = Self::default();
        // `add` on that file sees nothing of the bootstrap, and both runs must agree.
        let listeners = whole.list(LISTENERS);
        let mut file = Value::Null;
        file.set(
            LISTENERS,
            listeners[listeners.len() - discovered..].to_vec(),
        );
        namespaces.assign(&file, chosen);
        namespaces.assign(whole, chosen);
        namespaces
    }

    /// For a new filter on this listener. `None` stands for the default.
    pub fn of(&self, listener: &Value) -> Result<Option<&str>> {
        let all = self.0.get(&envoy::listener_name(listener));
        let namespace = only(all.into_iter().flatten())?;
        Ok(namespace.filter(|namespace| *namespace != DEFAULT_NAMESPACE))
    }

    fn assign(&mut self, config: &Value, chosen: &[String]) {
        let mut groups = groups(config, chosen);
        groups.sort_by_cached_key(Group::name);
        let mut taken = in_use(config);
        taken.extend(self.0.values().flatten().cloned());
        for group in &groups {
            let names: Vec<_> = group
                .listeners
                .iter()
                .map(|listener| envoy::listener_name(listener))
                .collect();
            let present = group.listeners.iter().flat_map(|listener| in_use(listener));
            let earlier = names.iter().filter_map(|name| self.0.get(name)).flatten();
            let mut shared: BTreeSet<_> = present.chain(earlier.cloned()).collect();
            if shared.is_empty() {
                let stem = match groups.len() {
                    1 => DEFAULT_NAMESPACE.into(),
                    _ => format!("{DEFAULT_NAMESPACE}-{}", group.name()),
                };
                let numbered = (2..).map(|number| format!("{stem}-{number}"));
                let mut candidates = [stem.clone()].into_iter().chain(numbered);
                shared.extend(candidates.find(|name| taken.insert(name.clone())));
            }
            for name in names {
                self.0.entry(name).or_insert_with(|| shared.clone());
            }
        }
    }
}

/// The namespace that a new filter must join, if there is one.
pub fn only<'a>(namespaces: impl IntoIterator<Item = &'a String>) -> Result<Option<&'a str>> {
    let namespaces: Vec<_> = namespaces.into_iter().map(String::as_str).collect();
    match namespaces[..] {
        [] => Ok(None),
        [one] => Ok(Some(one)),
        _ => Err(Exit::Refused.because(format!(
            "it may share services with filters that have different namespaces ({}), and a retry \
             in another namespace runs again; choose its `namespace` in --config",
            namespaces.join(", ")
        ))),
    }
}

/// The namespaces of the filters at or below `part`.
pub fn in_use(part: &Value) -> BTreeSet<String> {
    let plugins = Plugin::find_all(part).into_iter();
    let filters = plugins.filter(|plugin| plugin.role() == Role::Filter);
    filters
        .filter_map(|filter| settings::object(&filter.settings).ok())
        .map(|present| settings::namespace(&present).into())
        .collect()
}

fn groups<'a>(config: &'a Value, chosen: &[String]) -> Vec<Group<'a>> {
    let is_entrance = |listener: &Value| {
        !listener.has("internal_listener")
            || chosen.contains(&envoy::listener_name(listener))
            || !in_use(listener).is_empty()
    };
    let by_name = |list| {
        let parts = config.list(list).iter();
        parts
            .map(|part| (part.text("name"), part))
            .collect::<BTreeMap<_, _>>()
    };
    let (clusters, listeners) = (by_name(CLUSTERS), by_name(LISTENERS));
    let mut groups: Vec<Group> = Vec::new();
    for listener in config
        .list(LISTENERS)
        .iter()
        .filter(|listener| is_entrance(listener))
    {
        let mut group = Group::default();
        group.listeners.push(listener);
        // An aggregate cluster, or an internal listener with no filter, only passes requests on.
        let mut unvisited = group.follow(listener);
        while let Some(name) = unvisited.pop() {
            let is_new = group.services.insert(name);
            let Some(cluster) = clusters.get(name).filter(|_| is_new) else {
                continue;
            };
            unvisited.extend(cluster.list(AGGREGATED).iter().filter_map(Value::as_str));
            let hop = envoy::internal_target(cluster).and_then(|name| listeners.get(name));
            if let Some(hop) = hop.filter(|hop| !is_entrance(hop)) {
                unvisited.extend(group.follow(hop));
                let proxies = hop.find_all(".TcpProxy").into_iter();
                unvisited.extend(proxies.filter_map(|proxy| proxy.at("cluster").as_str()));
            }
        }
        if group.services.is_empty() && !group.reaches_any {
            continue;
        }
        let linked: Vec<_> = groups
            .extract_if(.., |other| other.is_linked_to(&group))
            .collect();
        for other in linked {
            group.listeners.extend(other.listeners);
            group.services.extend(other.services);
            group.reaches_any |= other.reaches_any;
        }
        groups.push(group);
    }
    groups
}

impl<'a> Group<'a> {
    /// The clusters that a listener's routes name.
    fn follow(&mut self, listener: &'a Value) -> Vec<&'a str> {
        let mut clusters = Vec::new();
        for manager in envoy::managers(listener) {
            let table = manager.config.at("route_config");
            self.reaches_any |= table.is_null() || table.has("vhds");
            for route in routes::with_calls(table) {
                let chooses = routes::cluster_headers(route.config.at("route"))
                    .next()
                    .is_some();
                self.reaches_any |= chooses || route.clusters().is_empty();
                clusters.extend(route.clusters());
            }
        }
        clusters
    }

    fn is_linked_to(&self, other: &Self) -> bool {
        self.reaches_any || other.reaches_any || !self.services.is_disjoint(&other.services)
    }

    /// After a listener, since routes change more often. A port would differ between Envoys.
    fn name(&self) -> String {
        let names = self.listeners.iter().map(|listener| listener.text("name"));
        let name = names.filter(|name| !name.is_empty()).min();
        let name = name.or(self.services.first().copied()).unwrap_or_default();
        envoy::plain_name(name).chars().take(LONGEST_NAME).collect()
    }
}
