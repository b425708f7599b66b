//! Ways for a client to reach a cluster that only the filter should call.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use idempotency_core::config::{Store, Topology};
use serde_norway::Value;

use super::finding::Findings;
use super::site::FilterSite;
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, TABLE};
use crate::envoy::{clusters, compare, mutations};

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

pub fn check(
    bootstrap: &Bootstrap,
    sites: &[FilterSite],
    stores: &[&FilterSite],
    findings: &mut Findings,
) {
    let names: BTreeSet<_> = sites
        .iter()
        .flat_map(|site| &site.settings.origins)
        .collect();
    let mut origins = Vec::new();
    for name in names {
        let listener = bootstrap.listener_behind(name).into_iter();
        let managers = listener.flat_map(|listener| listener.find_all(MANAGER));
        origins.extend(managers.map(|manager| (name.as_str(), manager)));
    }
    // An origin gets its requests, and its routes, from a public listener.
    let hidden: HashSet<_> = origins
        .iter()
        .map(|(_, origin)| std::ptr::from_ref(*origin))
        .collect();
    let mut public = Vec::new();
    for listener in bootstrap.listeners() {
        let managers = listener
            .find_all(MANAGER)
            .filter(|manager| !hidden.contains(&std::ptr::from_ref(*manager)));
        public.extend(managers.map(|manager| (listener, manager)));
    }
    for site in stores {
        check_store(bootstrap, &site.settings.config.store, &public, findings);
    }
    check_origins(&origins, &public, findings);
}

/// `public` has each listener with each of its connection managers.
fn check_store(
    bootstrap: &Bootstrap,
    store: &Store,
    public: &[(&Value, &Value)],
    findings: &mut Findings,
) {
    let (Store::Redis(redis), Some(name)) = (store, store.cluster()) else {
        return;
    };
    for (listener, manager) in public {
        findings.place = listeners::label(listener);
        for choice in client_choices(manager) {
            let opening = if redis.topology != Some(Topology::Single) {
                "the tunnel has a cluster that connects to any host that a request names".into()
            } else if choice.passes_raw_bytes {
                "connect_config passes on raw bytes".into()
            } else if [*manager]
                .into_iter()
                .chain(bootstrap.cluster(name))
                .any(hides_routing)
            {
                format!("without {ROUTED} the bridge takes it for the filter")
            } else {
                continue;
            };
            let problem = format!("a client can reach the store through {choice}, and {opening}");
            findings.error(STORE_EXPOSED, problem, CLOSE_IT);
        }
    }
    let doors = doors_to(bootstrap, name);
    for listener in bootstrap.listeners() {
        findings.place = listeners::label(listener);
        routes_to_store(listener, &doors, findings);
    }
}

fn check_origins(origins: &[(&str, &Value)], public: &[(&Value, &Value)], findings: &mut Findings) {
    let mut routings = None;
    for (listener, manager) in public {
        let Some(choice) = client_choices(manager).pop_first() else {
            continue;
        };
        // Most configs have no such choice, and most origins of one that has are alike.
        let routings = routings.get_or_insert_with(|| {
            let mut seen = HashSet::new();
            let all = origins
                .iter()
                .map(|(name, origin)| (name, routes::routing(origin)));
            Vec::from_iter(all.filter(|(_, routing)| seen.insert(routing.clone())))
        });
        let own = routes::routing(manager);
        if let Some((name, _)) = routings
            .iter()
            .find(|(_, other)| !compare::same(&own, other))
        {
            findings.place = listeners::label(listener);
            findings.error(
                "origin-exposed",
                format!(
                    "a client can reach {name} through {choice}, and so another listener's routes \
                     without its authentication"
                ),
                CLOSE_IT,
            );
        }
    }
}

/// The names of the clusters that lead where this one does.
fn doors_to<'a>(bootstrap: &Bootstrap<'a>, name: &'a str) -> Vec<&'a str> {
    let target = bootstrap.cluster(name).and_then(clusters::internal_target);
    let leads_there = |cluster: &&Value| {
        (target.is_some() && clusters::internal_target(cluster) == target)
            || cluster
                .at("cluster_type")
                .descendants()
                .any(|member| member == name)
    };
    let others = bootstrap.clusters().iter().filter(leads_there);
    others
        .map(|cluster| cluster.text("name"))
        .chain([name])
        .collect()
}

fn routes_to_store(listener: &Value, doors: &[&str], findings: &mut Findings) {
    let tables = listener.find_all(MANAGER).map(|manager| manager.at(TABLE));
    for part in tables
        .chain(listener.find_all(".TcpProxy"))
        .flat_map(Value::descendants)
    {
        let weighted = part.list("weighted_clusters.clusters").iter();
        let names = weighted.map(|cluster| cluster.text("name"));
        let fixed = ["cluster", "default_cluster"].map(|field| part.text(field));
        for name in names.chain(fixed).filter(|name| doors.contains(name)) {
            let problem = format!("a route leads to {name}, which opens the store to clients");
            findings.error(STORE_EXPOSED, problem, "remove that route");
        }
    }
    let mut filters = listeners::filter_chains(listener).flat_map(|chain| chain.list("filters"));
    if filters.any(|filter| {
        filter.text("name").ends_with(".sni_cluster") || filter.contains_type(".SniCluster")
    }) {
        findings.error(
            STORE_EXPOSED,
            "sni_cluster lets a client name the store's cluster, and send it raw bytes",
            "name the clusters in filter chains that match on server_names",
        );
    }
}

fn client_choices(manager: &Value) -> BTreeSet<ClientChoice<'_>> {
    let (table, mut choices) = (manager.at(TABLE), BTreeSet::new());
    for part in table.descendants().filter(|part| part.is_mapping()) {
        let mut upgrades = part.list("upgrade_configs").iter();
        let passes_raw_bytes = upgrades.any(|upgrade| upgrade.has("connect_config"));
        let choice = |header| ClientChoice {
            header,
            passes_raw_bytes,
        };
        let headers =
            routes::cluster_headers(part).filter(|header| !is_out_of_reach(manager, header));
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
