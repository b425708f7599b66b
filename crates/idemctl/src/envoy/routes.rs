//! What a route table does to a request that must run only once.

use std::time::Duration;

use idempotency_core::config::NEVER_KEYED;
use serde_norway::Value;

use super::message::{Message, same};
use super::twins::is_twin;
use super::{CLUSTERS, mutations};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// The conditions under which the first attempt cannot have reached the service.
pub const SAFE_RETRIES: [&str; 3] = ["connect-failure", "refused-stream", "reset-before-request"];
pub const HEDGE: &str = "hedge_on_per_try_timeout";
pub const MAX_RETRIES: &str = "x-envoy-max-retries";
/// The two actions of a virtual host's `matcher`.
const ROUTE: &str = ".v3.Route";
const ROUTE_LIST: &str = ".v3.RouteList";

pub struct Route<'a> {
    table: &'a Value,
    pub host: &'a Value,
    pub config: &'a Value,
}

/// The routes that can take a keyed request to a service.
pub fn keyed(table: &Value) -> Vec<Route<'_>> {
    let mut routes = with_calls(table);
    routes.retain(|route| !route.config.has("match.grpc"));
    routes
}

/// Those, and the ones for gRPC calls alone. A route stands for its twins.
pub fn with_calls(table: &Value) -> Vec<Route<'_>> {
    let hosts = table.list("virtual_hosts").iter();
    let routes = hosts.flat_map(|host| {
        all_in(host).map(move |config| Route {
            table,
            host,
            config,
        })
    });
    routes
        .filter(|route| takes_keyed_requests(route.config) && !is_twin(route.config))
        .collect()
}

/// Each twin, and the route that it stands before.
pub fn twins(table: &Value) -> Vec<(Route<'_>, Option<Route<'_>>)> {
    let mut pairs = Vec::new();
    for host in table.list("virtual_hosts") {
        let route = |config| Route {
            table,
            host,
            config,
        };
        for list in lists_in(host) {
            for (index, twin) in list
                .iter()
                .enumerate()
                .filter(|(_, config)| is_twin(config))
            {
                let original = list[index..].iter().find(|config| !is_twin(config));
                pairs.push((route(twin), original.map(route)));
            }
        }
    }
    pairs
}

/// The clusters that keyed requests can reach.
pub fn services(table: &Value) -> Vec<&str> {
    keyed(table).iter().flat_map(Route::clusters).collect()
}

fn all_in(host: &Value) -> impl Iterator<Item = &Value> {
    let lone = host.at("matcher").find_all(ROUTE);
    lists_in(host).flatten().chain(lone)
}

fn lists_in(host: &Value) -> impl Iterator<Item = &[Value]> {
    let owners = std::iter::once(host).chain(host.at("matcher").find_all(ROUTE_LIST));
    owners.map(|owner| owner.list("routes"))
}

/// Calls `change` on each list of routes, with the `domains` of its virtual host.
pub fn change_lists(table: &mut Value, change: &mut impl FnMut(&Value, &mut Vec<Value>)) {
    let mut change_in = |domains: &Value, owner: &mut Value| {
        let mut list = owner.list("routes").to_vec();
        change(domains, &mut list);
        // A lone route that is written without its list stays so.
        if list != owner.list("routes") {
            owner.set("routes", list);
        }
    };
    let hosts = match table
        .has("virtual_hosts")
        .then(|| table.at_mut("virtual_hosts"))
    {
        Some(Value::Sequence(hosts)) => &mut hosts[..],
        Some(lone) => std::slice::from_mut(lone),
        None => return,
    };
    for host in hosts {
        let domains = host.at("domains").clone();
        change_in(&domains, host);
        host.visit_mut(&mut |part| {
            if part.type_name().ends_with(ROUTE_LIST) {
                change_in(&domains, part);
            }
        });
    }
}

/// Calls `change` on each route of a virtual host or a `RouteList`.
fn change_each(owner: &mut Value, change: &mut impl FnMut(&mut Value)) {
    if owner.has("routes") {
        owner.list_mut("routes").iter_mut().for_each(&mut *change);
    }
    if owner.has("matcher") {
        change_in_matcher(owner.at_mut("matcher"), change);
    }
}

fn change_in_matcher(part: &mut Value, change: &mut impl FnMut(&mut Value)) {
    match part {
        _ if part.type_name().ends_with(ROUTE) => change(part),
        _ if part.type_name().ends_with(ROUTE_LIST) => change_each(part, change),
        Value::Sequence(items) => items
            .iter_mut()
            .for_each(|it| change_in_matcher(it, change)),
        Value::Mapping(fields) => fields
            .values_mut()
            .for_each(|it| change_in_matcher(it, change)),
        _ => {}
    }
}

fn takes_keyed_requests(route: &Value) -> bool {
    let unkeyed_method = |header: &Value| {
        let exact = [
            header.text("string_match.exact"),
            header.text("exact_match"),
        ];
        header.text("name") == ":method"
            && !header.flag("invert_match")
            && exact.iter().any(|method| NEVER_KEYED.contains(method))
    };
    route.has("route")
        && !route.has("match.connect_matcher")
        && !route.list("match.headers").iter().any(unkeyed_method)
}

impl<'a> Route<'a> {
    pub fn label(&self) -> String {
        let names = [
            "name",
            "match.prefix",
            "match.path",
            "match.path_separated_prefix",
        ];
        let names = names.into_iter().chain(["match.safe_regex.regex"]);
        let name = names
            .map(|field| self.config.text(field))
            .find(|name| !name.is_empty());
        format!(
            "{}route {} of virtual host {}",
            if is_twin(self.config) {
                "the twin of "
            } else {
                ""
            },
            name.unwrap_or("(unnamed)"),
            self.host.text("name")
        )
    }

    /// A route's own policy replaces its virtual host's.
    pub fn policy(&self, field: &str) -> &'a Value {
        let own = self.config.at("route").at(field);
        if own.is_null() {
            self.host.at(field)
        } else {
            own
        }
    }

    /// How long its first attempt may take.
    pub fn patience(&self) -> Duration {
        let whole = self
            .config
            .duration("route.timeout")
            .unwrap_or(DEFAULT_TIMEOUT);
        let limits = self
            .policy("retry_policy")
            .duration("per_try_timeout")
            .into_iter()
            .chain([whole]);
        limits
            .filter(|it| !it.is_zero())
            .min()
            .unwrap_or(Duration::MAX)
    }

    pub fn follows_redirects(&self) -> bool {
        let action = self.config.at("route");
        let deprecated = action.at("internal_redirect_action");
        action.has("internal_redirect_policy")
            || deprecated.as_u64() == Some(1)
            || (deprecated.as_str())
                .is_some_and(|it| it.eq_ignore_ascii_case("HANDLE_INTERNAL_REDIRECT"))
    }

    /// The entries of `request_headers_to_add` or its like, wherever they apply to this route.
    pub fn added_headers(&self, list: &str) -> Vec<&'a Value> {
        let weighted = self.config.list("route.weighted_clusters.clusters");
        let owners = [self.table, self.host, self.config].into_iter();
        owners
            .chain(weighted)
            .flat_map(|it| it.list(list))
            .collect()
    }

    /// The conditions under which the router sends a request again.
    pub fn retries(&self, whole: &'a Value) -> Vec<&'a str> {
        let own = conditions(self.policy("retry_policy").text("retry_on"));
        let hedges = self.policy("hedge_policy").flag(HEDGE).then_some(HEDGE);
        let imposed = self.imposed_retries(whole);
        own.chain(hedges).chain(imposed).collect()
    }

    /// Those that come from its clusters and its headers, whatever its own policies say.
    pub fn imposed_retries(&self, whole: &'a Value) -> Vec<&'a str> {
        let clusters = self.clusters().into_iter();
        let clusters = clusters.filter_map(|name| super::named(whole, CLUSTERS, name));
        let of_clusters =
            clusters.map(|cluster| super::http_options(cluster).text("retry_policy.retry_on"));
        // The router obeys these headers even when the route itself has just added them.
        let asked = |entry: &'a Value| match &*entry.text("header.key").to_lowercase() {
            "x-envoy-retry-on" | "x-envoy-retry-grpc-on" => entry.text("header.value"),
            "x-envoy-hedge-on-per-try-timeout" => HEDGE,
            _ => "",
        };
        let added = self.added_headers("request_headers_to_add").into_iter();
        let lists = of_clusters.chain(added.map(asked));
        lists.flat_map(conditions).collect()
    }

    /// A route's own edits of that header come after any filter's.
    pub fn edits_max_retries(&self) -> bool {
        let fields = [
            "request_headers_to_add",
            "request_headers_to_remove",
            "typed_per_filter_config",
        ];
        let inherited = fields
            .iter()
            .flat_map(|field| [self.table.at(field), self.host.at(field)]);
        let parts = inherited.chain([self.config]).flat_map(Value::descendants);
        let mut texts = parts.filter_map(Value::as_str);
        texts.any(|text| text.eq_ignore_ascii_case(MAX_RETRIES))
    }

    /// Whether it is in a list, and not a matcher's action by itself.
    pub fn is_listed(&self) -> bool {
        !self.config.type_name().ends_with(ROUTE)
    }

    pub fn buffer_limit(&self) -> Option<u64> {
        let fields = [
            "request_body_buffer_limit",
            "per_request_buffer_limit_bytes",
        ];
        let limit = |owner: &Value| fields.iter().find_map(|field| owner.number(field));
        limit(self.config).or_else(|| limit(self.host))
    }

    pub fn clusters(&self) -> Vec<&'a str> {
        let action = self.config.at("route");
        let weighted = action.list("weighted_clusters.clusters").iter();
        let names = weighted
            .map(|cluster| cluster.text("name"))
            .chain([action.text("cluster")]);
        names.filter(|name| !name.is_empty()).collect()
    }
}

fn conditions(list: &str) -> impl Iterator<Item = &str> {
    let names = list.split(',').map(str::trim);
    names.filter(|name| !name.is_empty())
}

/// Whether one of a connection manager's filters allows one attempt, whatever the routes' policies.
pub fn sends_once(manager: &Value) -> bool {
    let parts = manager.at("route_config").descendants();
    let forbids = |mutation: &Value| {
        let entry = mutation.at("append");
        mutations::adds(entry, MAX_RETRIES)
            && entry.text("header.value") == "0"
            && entry.text("append_action") == mutations::OVERWRITE
    };
    let applies = |filter: &&Value| {
        let is_overridden = |part: &&Value| {
            part.at("typed_per_filter_config")
                .get(filter.text("name"))
                .is_some()
        };
        !filter.flag("disabled") && !parts.iter().any(is_overridden)
    };
    let filters = manager.list("http_filters").iter().filter(applies);
    filters.flat_map(mutations::of_requests).any(forbids)
}

/// Where a connection manager gets routes that are not in the file.
pub fn discovery(manager: &Value) -> Option<&'static str> {
    let sources = ["rds", "scoped_routes", "route_config.vhds"];
    sources.into_iter().find(|source| manager.has(source))
}

/// The headers in which a route's action or a mirror looks for the name of its cluster.
pub fn cluster_headers(action: &Value) -> impl Iterator<Item = &str> {
    let owners = action.list("weighted_clusters.clusters").iter();
    (owners.chain([action])).filter_map(|owner| owner.at("cluster_header").as_str())
}

/// A connection manager's routes, less what may differ on its origin.
pub fn comparable(manager: &Value) -> Value {
    let mut table = manager.at("route_config").clone();
    table.unset("name");
    table.unset("@type");
    table.unset("internal_only_headers");
    change_lists(&mut table, &mut |_, list| {
        list.retain(|route| !is_twin(route))
    });
    change_policies(&mut table, |owner| {
        ["timeout", "retry_policy", "hedge_policy"]
            .iter()
            .for_each(|field| owner.unset(field));
    });
    table.set("rds", manager.text("rds.route_config_name"));
    table.set("scoped_routes", manager.at("scoped_routes").clone());
    table
}

/// Whether two connection managers send every request to the same place.
pub fn are_alike(left: &Value, right: &Value) -> bool {
    same(&comparable(left), &comparable(right))
}

/// Calls `change` on each virtual host, and on each route's action.
fn change_policies(table: &mut Value, mut change: impl FnMut(&mut Value)) {
    for host in table.list_mut("virtual_hosts") {
        change(host);
        change_each(host, &mut |route| {
            if route.has("route") {
                change(route.at_mut("route"));
            }
        });
    }
}

/// An Istio sidecar's table for one port: a lone route to the service, with no policy on it.
pub fn is_sidecar_inbound(manager: &Value) -> bool {
    let table = manager.at("route_config");
    table.text("name").starts_with("inbound|") && keyed(table).len() == 1
}
