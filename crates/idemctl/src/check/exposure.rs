//! Ways for a client to reach a cluster that only the filter should call.

use idempotency_core::config::{StoreSettings, Topology};
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, CLUSTERS, LISTENERS, Manager, mutations, routes};
use crate::settings::Settings;

/// The bridge hangs up on a request with this header, which every routed request has.
const ROUTED: &str = "x-forwarded-proto";
const CLOSE_IT: &str = "name the clusters in the routes, or list the header in \
                        internal_only_headers so that only a filter can set it";

/// A route, mirror or weighted cluster whose cluster the client may choose.
struct Choice<'a> {
    /// `None` for a cluster specifier plugin.
    header: Option<&'a str>,
    /// Passes on the body as raw bytes.
    tunnels: bool,
}

impl Choice<'_> {
    fn means(&self) -> String {
        match self.header {
            Some(header) => format!("the header {header}"),
            None => "a cluster specifier plugin".into(),
        }
    }
}

pub fn check(site: &Site, found: &mut Findings) {
    let listeners = site.bootstrap.list(LISTENERS);
    let origins = origins(site.bootstrap);
    // An origin gets its requests, and its routes, from a public listener.
    let is_public = |manager: &Manager| {
        let is_it = |origin: &Origin| std::ptr::eq(origin.manager.config, manager.config);
        !origins.iter().any(is_it)
    };
    let managers = listeners.iter().flat_map(envoy::managers);
    for manager in managers.filter(is_public) {
        found.place = manager.place();
        for choice in &choices(manager.config) {
            chosen_store(site, manager.config, choice, found);
            for origin in &origins {
                chosen_origin(manager.config, choice, origin, found);
            }
        }
    }
    if let Some(cluster) = site.settings.config.store.cluster() {
        let doors = doors_to(site.bootstrap, cluster);
        for listener in listeners {
            found.place = envoy::place(listener);
            named_store(listener, &doors, found);
        }
    }
    found.place = site.manager.place();
}

/// The names of the clusters that lead where this one does.
fn doors_to<'a>(bootstrap: &'a Value, name: &'a str) -> Vec<&'a str> {
    let target = envoy::named(bootstrap, CLUSTERS, name).and_then(envoy::internal_target);
    let leads_there = |cluster: &&Value| {
        (target.is_some() && envoy::internal_target(cluster) == target)
            || (cluster.at("cluster_type").descendants().iter()).any(|member| *member == name)
    };
    let others = bootstrap.list(CLUSTERS).iter().filter(leads_there);
    others.map(|it| it.text("name")).chain([name]).collect()
}

fn named_store(listener: &Value, doors: &[&str], found: &mut Findings) {
    let tables = envoy::managers(listener).into_iter();
    let tables = tables.map(|manager| manager.config.at("route_config"));
    let owners = tables.chain(listener.find_all(".TcpProxy"));
    for part in owners.flat_map(Value::descendants) {
        let weighted = part.list("weighted_clusters.clusters").iter();
        let names = weighted.map(|one| one.text("name"));
        let fixed = ["cluster", "default_cluster"].map(|field| part.text(field));
        for name in names.chain(fixed).filter(|name| doors.contains(name)) {
            let problem = format!("a route leads to {name}, which opens the store to clients");
            found.error("store-exposed", problem, "remove that route");
        }
    }
    let mut filters = envoy::filter_chains(listener).flat_map(|chain| chain.list("filters"));
    if filters.any(|filter| {
        filter.text("name").ends_with(".sni_cluster") || !filter.find_all(".SniCluster").is_empty()
    }) {
        found.error(
            "store-exposed",
            "sni_cluster lets a client name the store's cluster, and send it raw bytes",
            "name the clusters in filter chains that match on server_names",
        );
    }
}

fn choices(manager: &Value) -> Vec<Choice<'_>> {
    let table = manager.at("route_config");
    let mut choices = Vec::new();
    for part in table.descendants() {
        let upgrades = part.list("upgrade_configs");
        let tunnels = upgrades.iter().any(|upgrade| upgrade.has("connect_config"));
        let headers = routes::cluster_headers(part).filter(|it| !is_out_of_reach(manager, it));
        choices.extend(headers.map(|header| Choice {
            header: Some(header),
            tunnels,
        }));
        let named = part.text("cluster_specifier_plugin");
        let mut plugins = table.list("cluster_specifier_plugins").iter();
        let plugin = plugins.find(|plugin| plugin.text("extension.name") == named);
        let plugin = plugin.unwrap_or(part.at("inline_cluster_specifier_plugin"));
        // The matcher's clusters are all written out.
        if !plugin.is_null() && plugin.find_all(".MatcherClusterSpecifier").is_empty() {
            choices.push(Choice {
                header: None,
                tunnels,
            });
        }
    }
    choices
}

/// Whether the client's copy of a header is gone before Envoy routes.
fn is_out_of_reach(manager: &Value, header: &str) -> bool {
    // Without use_remote_address, a client can claim an internal address.
    let knows_outsiders =
        manager.flag("use_remote_address") || !manager.has("internal_address_config");
    let table = manager.at("route_config");
    let is_removed = knows_outsiders && table.lists_name("internal_only_headers", header);
    let early = mutations::early(manager).filter(|it| mutations::touches(it, header));
    early.fold(is_removed, |is_safe, mutation| {
        let value = mutation.text("append.header.value");
        let overwrites = mutation.text("append.append_action") == mutations::OVERWRITE;
        !value.contains('%')
            && (is_safe
                || mutations::removes(mutation, header)
                || (overwrites && !value.is_empty()))
    })
}

fn chosen_store(site: &Site, manager: &Value, choice: &Choice, found: &mut Findings) {
    let store = &site.settings.config.store;
    let Some(cluster) = store.cluster() else {
        return;
    };
    let (cluster, opening) = match store {
        StoreSettings::Memory(_) => return,
        StoreSettings::Redis(it)
            if matches!(it.topology, Some(Topology::Sentinel | Topology::Cluster)) =>
        {
            (
                "the store's dynamic_forward_proxy cluster",
                "that connects to the host that a request names".into(),
            )
        }
        StoreSettings::Redis(_) if choice.tunnels => {
            (cluster, "connect_config passes on raw bytes".into())
        }
        StoreSettings::Redis(_) => {
            let store = envoy::named(site.bootstrap, CLUSTERS, cluster);
            if ![manager].into_iter().chain(store).any(hides_routing) {
                return;
            }
            let opening = format!("without {ROUTED} the bridge takes it for the filter");
            (cluster, opening)
        }
    };
    let means = choice.means();
    let problem = format!("a client can reach {cluster} through {means}, and {opening}");
    found.error("store-exposed", problem, CLOSE_IT);
}

fn hides_routing(owner: &Value) -> bool {
    let removes = |part: &Value| {
        let script = part.as_str().unwrap_or_default().to_lowercase();
        part.lists_name("request_headers_to_remove", ROUTED)
            || (script.contains(":remove(") && script.contains(ROUTED))
    };
    owner.descendants().into_iter().any(removes)
        || mutations::of_requests(owner).any(|mutation| mutations::removes(mutation, ROUTED))
}

struct Origin<'a> {
    cluster: &'a str,
    manager: Manager<'a>,
}

/// Those of every filter in the file.
fn origins(bootstrap: &Value) -> Vec<Origin<'_>> {
    let plugins = Plugin::find_all(bootstrap.at(LISTENERS));
    let all = plugins.iter().map(|it| it.parse());
    let all: Vec<_> = all.flatten().flatten().collect();
    let names: Vec<_> = all.iter().flat_map(Settings::forward_clusters).collect();
    let clusters = bootstrap.list(CLUSTERS).iter().map(|it| it.text("name"));
    let origins_of = |cluster| {
        let managers = envoy::managers_behind(bootstrap, cluster).into_iter();
        managers.map(move |manager| Origin { cluster, manager })
    };
    clusters
        .filter(|name| names.contains(name))
        .flat_map(origins_of)
        .collect()
}

fn chosen_origin(public: &Value, choice: &Choice, origin: &Origin, found: &mut Findings) {
    let (cluster, means) = (origin.cluster, choice.means());
    if !routes::are_alike(public, origin.manager.config) {
        found.error(
            "origin-exposed",
            format!(
                "a client can reach {cluster} through {means}, and so another listener's routes \
                 without its authentication"
            ),
            CLOSE_IT,
        );
    } else if let Some(header) = choice.header.filter(|it| !refuses(origin, it)) {
        found.warn(
            "origin-loops",
            format!(
                "a request with `{header}: {cluster}` goes round that origin until a circuit \
                 breaker opens"
            ),
            format!(
                "give the origin an rbac filter that denies a {header} with the prefix {cluster}, \
                 as `idemctl add` does"
            ),
        );
    }
}

fn refuses(origin: &Origin, header: &str) -> bool {
    let denies = |permission: &Value| {
        let prefix = permission.at("header.string_match.prefix").as_str();
        permission.text("header.name").eq_ignore_ascii_case(header)
            && prefix.is_some_and(|prefix| origin.cluster.starts_with(prefix))
    };
    let guards = origin.manager.config.at("http_filters").find_all(".RBAC");
    let mut rules = guards.iter().map(|guard| guard.at("rules"));
    rules.any(|rules| rules.text("action") == "DENY" && rules.descendants().into_iter().any(denies))
}
