//! Which listeners share their records.
//!
//! A fingerprint has no port, so listeners of different services need different namespaces, or one
//! service's response could be replayed for the other. Those that share a service need the same
//! one, or a retry that reaches the other listener would run again.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use idempotency_core::config::Role;
use idempotency_ops::Failure;
use serde_norway::Value;

use super::settings::{self, DEFAULT_NAMESPACE};
use crate::envoy::clusters::AGGREGATED;
use crate::envoy::{self, Bootstrap, LISTENERS, MANAGER, Message, Plugin, listeners, routes};

/// Leaves room in a namespace for its prefix and a number.
const LONGEST_NAME: usize = 100;

/// By listener name. Several means that its services' records are already in more than one.
#[derive(Default)]
pub struct Namespaces(BTreeMap<String, BTreeSet<String>>);

/// Listeners that share a service, directly or through other listeners.
#[derive(Default)]
struct Group<'a> {
    listeners: Vec<&'a Value>,
    /// Its clusters' names.
    services: BTreeSet<&'a str>,
    /// Those, and the clusters' destinations.
    links: BTreeSet<String>,
    /// Its routes cannot be seen, or let a request choose, so it may share a service with any.
    reaches_any: bool,
}

impl Namespaces {
    /// The last `discovered` listeners of `whole` are from a file of their own. `chosen` names
    /// those of `--listener`, which only matters for an internal one.
    pub fn choose(whole: &Bootstrap, discovered: usize, chosen: &[String]) -> Self {
        let mut namespaces = Self::default();
        // `add` on that file sees nothing of the bootstrap, and both runs must agree.
        let (all, mut file) = (whole.listeners(), Value::Null);
        file.set(LISTENERS, &all[all.len() - discovered..]);
        namespaces.assign(&Bootstrap::new(&file), chosen);
        namespaces.assign(whole, chosen);
        namespaces
    }

    /// For a new filter on this listener. `None` stands for the default.
    pub fn of(&self, listener: &Value) -> Result<Option<&str>> {
        let all = self.0.get(&listeners::name(listener));
        let namespace = only(all.into_iter().flatten())?;
        Ok(namespace.filter(|namespace| *namespace != DEFAULT_NAMESPACE))
    }

    fn assign(&mut self, bootstrap: &Bootstrap, chosen: &[String]) {
        let mut groups = groups(bootstrap, chosen);
        groups.sort_by_cached_key(Group::name);
        let mut taken = in_use(bootstrap.config);
        taken.extend(self.0.values().flatten().cloned());
        for group in &groups {
            let names = Vec::from_iter(group.listeners.iter().copied().map(listeners::name));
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
        _ => Err(Failure::Refused.because(format!(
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

fn groups<'a>(bootstrap: &Bootstrap<'a>, chosen: &[String]) -> Vec<Group<'a>> {
    let is_entrance = |listener: &Value| {
        !listener.has("internal_listener")
            || chosen.contains(&listeners::name(listener))
            || !in_use(listener).is_empty()
    };
    let all = bootstrap.listeners().iter();
    let entrances = all.filter(|listener| is_entrance(listener));
    let mut alone =
        Vec::from_iter(entrances.map(|entrance| Group::of(entrance, bootstrap, &is_entrance)));
    alone.retain(|group| group.reaches_any || !group.services.is_empty());
    let are_all_linked = alone.iter().any(|group| group.reaches_any);
    let mut users = HashMap::<_, Vec<_>>::new();
    for (index, group) in alone.iter().enumerate() {
        for link in &group.links {
            users.entry(link).or_default().push(index);
        }
    }
    let (mut groups, mut ungrouped) = (Vec::new(), BTreeSet::from_iter(0..alone.len()));
    while let Some(&first) = ungrouped.first() {
        let group = groups.push_mut(Group::default());
        let mut linked = vec![first];
        linked.extend(ungrouped.iter().take_while(|_| are_all_linked));
        while let Some(index) = linked.pop() {
            if ungrouped.remove(&index) {
                let Group {
                    services, links, ..
                } = &alone[index];
                let sharing = links.iter().filter_map(|link| users.remove(link));
                linked.extend(sharing.flatten());
                group.services.extend(services);
                group.listeners.extend(&alone[index].listeners);
            }
        }
    }
    groups
}

impl<'a> Group<'a> {
    /// One listener, with every service that it can reach.
    fn of(
        listener: &'a Value,
        bootstrap: &Bootstrap<'a>,
        is_entrance: &dyn Fn(&Value) -> bool,
    ) -> Self {
        let mut group = Self::default();
        group.listeners.push(listener);
        // An aggregate cluster, or an internal listener with no filter, only passes requests on.
        let mut unvisited = group.follow(listener);
        while let Some(name) = unvisited.pop() {
            if !group.services.insert(name) {
                continue;
            }
            group.links.extend(bootstrap.aliases(name));
            let cluster = bootstrap.cluster(name).unwrap_or(&Value::Null);
            unvisited.extend(cluster.list(AGGREGATED).iter().filter_map(Value::as_str));
            let behind = bootstrap.listener_behind(name);
            if let Some(hop) = behind.filter(|hop| !is_entrance(hop)) {
                unvisited.extend(group.follow(hop));
                let proxies = hop.find_all(".TcpProxy");
                unvisited.extend(proxies.filter_map(|proxy| proxy.at("cluster").as_str()));
            }
        }
        group
    }

    /// The clusters that a listener's routes name.
    fn follow(&mut self, listener: &'a Value) -> Vec<&'a str> {
        let mut clusters = Vec::new();
        for manager in listener.find_all(MANAGER) {
            self.reaches_any |= !routes::are_all_seen(manager);
            for route in routes::with_calls(manager) {
                let chooses = route
                    .config
                    .each("route.weighted_clusters.clusters.cluster_header")
                    .len()
                    > 0;
                self.reaches_any |= chooses || route.clusters().is_empty();
                clusters.extend(route.clusters());
            }
        }
        clusters
    }

    /// After a listener, since routes change more often. A port would differ between Envoys.
    fn name(&self) -> String {
        let names = self.listeners.iter().map(|listener| listener.text("name"));
        let name = names.filter(|name| !name.is_empty()).min();
        let name = name.or(self.services.first().copied()).unwrap_or_default();
        envoy::plain_name(name).chars().take(LONGEST_NAME).collect()
    }
}
