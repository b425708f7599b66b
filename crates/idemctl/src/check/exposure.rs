//! Ways for a client to reach a cluster that only the filter should call.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use idempotency_core::config::{StoreSettings, Topology};
use serde_norway::Value;

use super::finding::Place;
use super::site::FilterSite;
use crate::envoy::{
    Bootstrap, MANAGER, Message, TABLE, clusters, compare, listeners, mutations, routes,
};

const STORE_EXPOSED: &str = "store-exposed";
/// The bridge hangs up on a request with this header, which every routed request has.
const ROUTED: &str = "x-forwarded-proto";
const CLOSE_IT: &str = "name the clusters in the routes, or list the header in \
                        internal_only_headers so that only a filter can set it";

/// How a route, a mirror or a weighted cluster lets the client choose its cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ClientChoice<'a> {
    /// `None` for a cluster specifier plugin.
    header: Option<&'a str>,
    passes_raw_bytes: bool,
}

impl fmt::Display for ClientChoice<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.header {
            Some(header) => write!(out, "the header {header}"),
            None => out.write_str("a cluster specifier plugin"),
        }
    }
}

/// A config's connection managers, by whether clients reach them.
pub struct Exposure<'a> {
    bootstrap: &'a Bootstrap<'a>,
    /// Each with the name of its cluster. They get their requests from a public listener.
    origins: Vec<(&'a str, &'a Value)>,
    /// Each way for a client to choose a cluster, after its listener and its connection manager.
    choices: Vec<(&'a Value, &'a Value, ClientChoice<'a>)>,
}

impl<'a> Exposure<'a> {
    pub fn of(bootstrap: &'a Bootstrap<'a>, sites: &'a [FilterSite]) -> Self {
        let (mut origins, mut hidden, mut choices) = (Vec::new(), HashSet::new(), Vec::new());
        for name in sites.iter().flat_map(|site| &site.settings.origins) {
            let managers = bootstrap.managers_behind(name);
            let new = managers.filter(|origin| hidden.insert(std::ptr::from_ref(*origin)));
            origins.extend(new.map(|origin| (name.as_str(), origin)));
        }
        let is_public = |manager: &&Value| !hidden.contains(&std::ptr::from_ref(*manager));
        for listener in bootstrap.listeners() {
            for manager in listener.find_all(MANAGER).filter(is_public) {
                let own = client_choices(manager).into_iter();
                choices.extend(own.map(|choice| (listener, manager, choice)));
            }
        }
        Self {
            bootstrap,
            origins,
            choices,
        }
    }

    pub fn check_store(&self, store: &StoreSettings, file: &Place) {
        let (StoreSettings::Redis(redis), Some(name)) = (store, store.cluster()) else {
            return;
        };
        let cluster_hides = self.bootstrap.cluster(name).is_some_and(hides_routing);
        for (listener, manager, choice) in &self.choices {
            let opening = if redis.topology != Some(Topology::Single) {
                "the tunnel has a cluster that connects to any host that a request names".into()
            } else if choice.passes_raw_bytes {
                "connect_config passes on raw bytes".into()
            } else if cluster_hides || hides_routing(manager) {
                format!("without {ROUTED} the bridge takes it for the filter")
            } else {
                continue;
            };
            let problem = format!("a client can reach the store through {choice}, and {opening}");
            file.listener(listener)
                .error(STORE_EXPOSED, problem, CLOSE_IT);
        }
        let doors = doors_to(self.bootstrap, name);
        for listener in self.bootstrap.listeners() {
            routes_to_store(listener, &doors, &file.listener(listener));
        }
    }

    pub fn check_origins(&self, file: &Place) {
        // One origin stands for all that have the same routes.
        let (mut seen, mut distinct) = (HashSet::new(), Vec::new());
        for (name, origin) in self.origins.iter().take_while(|_| !self.choices.is_empty()) {
            let routing = routes::routing(origin);
            distinct.extend(seen.insert(routing.clone()).then_some((name, routing)));
        }
        for (listener, manager, choice) in &self.choices {
            let (own, mut origins) = (routes::routing(manager), distinct.iter());
            if let Some((name, _)) = origins.find(|(_, other)| !compare::same(&own, other)) {
                let problem = format!(
                    "a client can reach {name} through {choice}, and so another listener's routes \
                     without its authentication"
                );
                file.listener(listener)
                    .error("origin-exposed", problem, CLOSE_IT);
            }
        }
    }
}

/// The names of the clusters that lead where this one does.
fn doors_to<'a>(bootstrap: &Bootstrap<'a>, name: &'a str) -> Vec<&'a str> {
    let target = bootstrap.cluster(name).and_then(clusters::internal_target);
    let leads_there = |cluster: &&Value| {
        let mut members = cluster.at("cluster_type").descendants();
        (target.is_some() && clusters::internal_target(cluster) == target)
            || members.any(|member| member == name)
    };
    let others = bootstrap.clusters().iter().filter(leads_there);
    let names = others.map(|cluster| cluster.text("name"));
    names.chain([name]).collect()
}

fn routes_to_store(listener: &Value, doors: &[&str], place: &Place) {
    let tables = listener.find_all(MANAGER).map(|manager| manager.at(TABLE));
    let owners = tables.chain(listener.find_all(".TcpProxy"));
    for part in owners.flat_map(Value::descendants) {
        let weighted = part.list("weighted_clusters.clusters").iter();
        let names = weighted.map(|cluster| cluster.text("name"));
        let fixed = ["cluster", "default_cluster"].map(|field| part.text(field));
        for name in names.chain(fixed).filter(|name| doors.contains(name)) {
            let problem = format!("a route leads to {name}, which opens the store to clients");
            place.error(STORE_EXPOSED, problem, "remove that route");
        }
    }
    let mut filters = listeners::filter_chains(listener).flat_map(|chain| chain.list("filters"));
    if filters.any(|filter| {
        filter.text("name").ends_with(".sni_cluster") || filter.contains_type(".SniCluster")
    }) {
        place.error(
            STORE_EXPOSED,
            "sni_cluster lets a client name the store's cluster, and send it raw bytes",
            "name the clusters in filter chains that match on server_names",
        );
    }
}

fn client_choices(manager: &Value) -> BTreeSet<ClientChoice<'_>> {
    let (table, mut choices) = (manager.at(TABLE), BTreeSet::new());
    for part in table.descendants().filter(|part| part.is_mapping()) {
        let passes_raw_bytes = part.each("upgrade_configs.connect_config").len() > 0;
        let choice = |header| ClientChoice {
            header,
            passes_raw_bytes,
        };
        let owners = part.list("weighted_clusters.clusters").iter().chain([part]);
        let headers = owners.filter_map(|owner| owner.at("cluster_header").as_str());
        let headers = headers.filter(|header| !is_out_of_reach(manager, header));
        choices.extend(headers.map(Some).map(choice));
        let named = part.text("cluster_specifier_plugin");
        let mut plugins = table.list("cluster_specifier_plugins").iter();
        let plugin = plugins.find(|plugin| plugin.text("extension.name") == named);
        let plugin = plugin.unwrap_or(part.at("inline_cluster_specifier_plugin"));
        // The matcher's clusters are all written out.
        if !plugin.is_null() && !plugin.contains_type(".MatcherClusterSpecifier") {
            choices.insert(choice(None));
        }
    }
    choices
}

/// Whether the client's copy of a header is gone before Envoy routes.
fn is_out_of_reach(manager: &Value, header: &str) -> bool {
    // Without use_remote_address, a client can claim an internal address.
    let knows_outsiders =
        manager.flag("use_remote_address") || !manager.has("internal_address_config");
    let is_removed =
        knows_outsiders && manager.lists_name("route_config.internal_only_headers", header);
    let early = mutations::early(manager).filter(|mutation| mutations::touches(mutation, header));
    early.fold(is_removed, |is_safe, mutation| {
        let value = mutation.text("append.header.value");
        let overwrites = mutation.variant("append.append_action") == "OVERWRITE_IF_EXISTS_OR_ADD";
        !value.contains('%')
            && (is_safe
                || mutations::removes(mutation, header)
                || (overwrites && !value.is_empty()))
    })
}

fn hides_routing(owner: &Value) -> bool {
    let removes = |part: &Value| {
        let script = part.as_str().unwrap_or_default().to_lowercase();
        part.lists_name("request_headers_to_remove", ROUTED)
            || (script.contains(":remove(") && script.contains(ROUTED))
    };
    owner.descendants().any(removes)
        || mutations::of_requests(owner).any(|mutation| mutations::removes(mutation, ROUTED))
}
