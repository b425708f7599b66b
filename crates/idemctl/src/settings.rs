//! The filter's settings, and which of their policies an Envoy route can meet.

use std::collections::BTreeSet;

use idempotency_core::config::{Config, ConfigError, Mode, Module, Policy, Role, StoreSettings};
use idempotency_core::model::KeyScope;
use idempotency_core::model::caller::{CallerSource, JWT_PAYLOAD};
use serde_norway::Value;

use crate::envoy::message::Message;
use crate::envoy::routes::Route;
use crate::envoy::{JWT_AUTHN, Manager};

pub struct Settings {
    pub config: Config,
    /// The `match` of each entry in `routes`, as it was written.
    conditions: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Overlap {
    None,
    Some,
    All,
}

impl Settings {
    /// `None` for a role other than `filter`.
    pub fn parse(text: &str) -> Result<Option<Self>, ConfigError> {
        Ok(Self::of(Config::parse(text.as_bytes())?, text))
    }

    pub fn parse_for(module: Module, text: &str) -> Result<Option<Self>, ConfigError> {
        Ok(Self::of(Config::parse_for(module, text.as_bytes())?, text))
    }

    fn of(config: Config, text: &str) -> Option<Self> {
        let written: Value = serde_json::from_str(text).unwrap_or_default();
        let conditions = written
            .list("routes")
            .iter()
            .map(|it| it["match"].clone())
            .collect();
        (config.role == Role::Filter).then_some(Self { config, conditions })
    }

    /// The policies under which the filter does something.
    pub fn active(&self) -> impl Iterator<Item = &Policy> {
        self.config
            .policies()
            .filter(|policy| policy.mode != Mode::Off)
    }

    /// The environment variables that the module will read.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        let keys = self
            .config
            .protection
            .iter()
            .flat_map(|protection| &protection.keys);
        let login = match &self.config.store {
            StoreSettings::Redis(redis) => {
                let sentinel = redis.sentinel.as_ref();
                [
                    &redis.password_env,
                    sentinel.map_or(&None, |it| &it.password_env),
                ]
            }
            StoreSettings::Memory(_) => [&None; 2],
        };
        let tokens = self
            .config
            .lookups()
            .filter_map(|it| it.token_env.as_deref());
        let tokens: BTreeSet<_> = tokens.collect();
        let names = keys.map(|key| &key.env).chain(login.into_iter().flatten());
        names.map(|name| name.0.as_str()).chain(tokens)
    }

    /// The namespaces of dynamic metadata that callers and labels are read from, behind these filters.
    pub fn metadata_namespaces(&self, filters: &[Value]) -> BTreeSet<&str> {
        let verifies = filters.iter().any(|it| !it.find_all(JWT_AUTHN).is_empty());
        let claims = verifies.then_some(JWT_PAYLOAD[2]);
        let mut namespaces = BTreeSet::new();
        for policy in self.active() {
            namespaces.extend(claims.filter(|_| reads_token(policy)));
            for source in policy
                .caller
                .iter()
                .flatten()
                .chain(policy.label.iter().flatten())
            {
                namespaces.extend(match source {
                    CallerSource::JwtClaim(_) => claims,
                    CallerSource::Property(path) if path[0] == "metadata" => {
                        path.get(2).map(String::as_str)
                    }
                    _ => None,
                });
            }
        }
        namespaces
    }

    /// The clusters that `forward` names, each once.
    pub fn forward_clusters(&self) -> Vec<&str> {
        let mut clusters: Vec<_> = self.active().filter_map(forward_cluster).collect();
        clusters.sort();
        clusters.dedup();
        clusters
    }

    /// The `forward` clusters that a request gets for its host, whatever its TLS server name.
    pub fn picked_by_host(&self) -> impl Iterator<Item = &str> {
        let usual = forward_cluster(&self.config.policy);
        let entries = self.conditions.iter().zip(self.config.policies());
        entries
            .filter(|(conditions, _)| conditions.has("host") && !conditions.has("server_name"))
            .filter_map(|(_, policy)| forward_cluster(policy))
            .filter(move |cluster| Some(*cluster) != usual)
    }

    /// The active policies that a request on this route may get.
    pub fn for_route(&self, route: &Route) -> Vec<&Policy> {
        self.possible(|conditions| overlap(conditions, route))
    }

    /// The active policies that a request may get on this manager's filter chain.
    pub fn for_server(&self, manager: &Manager) -> Vec<&Policy> {
        let [ours, others] = manager.server_names();
        self.possible(|conditions| server_overlap(conditions, &ours, &others))
    }

    /// In doubt, a policy is included.
    fn possible(&self, overlap: impl Fn(&Value) -> Overlap) -> Vec<&Policy> {
        let mut possible = Vec::new();
        for (index, policy) in self.config.policies().enumerate() {
            let shared = self.conditions.get(index).map_or(Overlap::All, &overlap);
            if shared != Overlap::None && policy.mode != Mode::Off {
                possible.push(policy);
            }
            if shared == Overlap::All {
                break;
            }
        }
        possible
    }
}

/// Whether the filter reads a verified JWT that `caller` does not list: as the credentials of a caller
/// that is not named, or to tell who holds a random key.
fn reads_token(policy: &Policy) -> bool {
    // The global scope reserves no key, but its callers too may be unnamed.
    let mut by_caller = policy.clone();
    by_caller.key_scope = KeyScope::Caller;
    by_caller.reserves_random_keys()
}

fn forward_cluster(policy: &Policy) -> Option<&str> {
    let forward = policy.forward.as_ref().filter(|_| policy.mode != Mode::Off);
    forward.map(|forward| &*forward.cluster)
}

/// How many requests meet the conditions on a filter chain with the server names `ours`, beside
/// chains with `others`.
fn server_overlap(conditions: &Value, ours: &[&str], others: &[&str]) -> Overlap {
    let covers = |pattern: &str, name: &str| {
        let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
        (pattern.strip_prefix('*')).map_or(pattern == name, |suffix| name.ends_with(suffix))
    };
    let Some(pattern) = conditions.at("server_name").as_str() else {
        return Overlap::Some;
    };
    let covered = ours.iter().filter(|name| covers(pattern, name)).count();
    let is_alone = conditions.as_mapping().is_some_and(|all| all.len() == 1);
    let is_taken = others.iter().any(|name| name.eq_ignore_ascii_case(pattern));
    let falls_here = ours.is_empty() || ours.iter().any(|name| covers(name, pattern));
    if covered > 0 && covered == ours.len() && is_alone {
        Overlap::All
    } else if covered > 0 || (falls_here && !is_taken) {
        Overlap::Some
    } else {
        Overlap::None
    }
}

/// How many of a route's requests meet the conditions.
fn overlap(conditions: &Value, route: &Route) -> Overlap {
    let mut overlap = Overlap::All;
    if conditions.has("host") || conditions.has("server_name") || conditions.has("methods") {
        overlap = Overlap::Some;
    }
    if conditions.has("route_name") && conditions.text("route_name") != route.config.text("name") {
        overlap = Overlap::None;
    }
    match conditions.text("path") {
        "" => overlap,
        pattern => overlap.min(path_overlap(pattern, route)),
    }
}

fn path_overlap(pattern: &str, route: &Route) -> Overlap {
    let (start, parameters) = pattern.split_once('{').unwrap_or((pattern, ""));
    let takes_all = |earlier: &Value| {
        let only_prefix = earlier
            .at("match")
            .as_mapping()
            .is_some_and(|it| it.len() == 1);
        only_prefix
            && earlier
                .at("match.prefix")
                .as_str()
                .is_some_and(|it| start.starts_with(it))
    };
    let routes = route.host.list("routes").iter();
    if routes
        .take_while(|earlier| !std::ptr::eq(*earlier, route.config))
        .any(takes_all)
    {
        return Overlap::None;
    }
    let fields = ["match.path", "match.prefix", "match.path_separated_prefix"];
    let Some(own) = fields
        .iter()
        .find_map(|field| route.config.at(field).as_str())
    else {
        return Overlap::Some;
    };
    let is_exact = route.config.has("match.path");
    let stem = start.trim_end_matches('/');
    if (is_exact && own == pattern) || (parameters.starts_with('*') && own.starts_with(start)) {
        Overlap::All
    } else if own.starts_with(stem) || (!is_exact && start.starts_with(own)) {
        Overlap::Some
    } else {
        Overlap::None
    }
}
