//! The plugin's configuration: one JSON object, checked whole before the plugin loads.

mod caller;
mod error;
mod first;
mod ineffective;
mod key;
mod lookup;
mod module;
mod policy;
mod redis;
mod replay;
mod routes;
#[cfg(feature = "schema")]
mod schema;
mod settings;
mod statuses;
mod values;

use std::sync::Arc;

use crate::model::target::Target;
use crate::model::{ID_HEADERS, Millis, Properties};

pub use error::ConfigError;
pub use lookup::{DEFAULT_NOT_RUN_AFTER, Lookup, bearer};
pub use module::Module;
pub use policy::{Forward, Mode, NEVER_KEYED, OnConcurrent, OnDoubt, Policy};
pub use redis::{RedisSettings, TlsSettings, Topology};
#[cfg(feature = "schema")]
pub use schema::schema;
pub use settings::{MemorySettings, Protection, ProtectionMode, Role, Store};
pub use values::Name;

use routes::{RouteMatch, RouteQuery};
use settings::Settings;
use values::RouteName;

/// Reads one of the host's environment variables.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug)]
pub struct Config {
    pub module: Module,
    pub role: Role,
    pub store: Store,
    pub store_timeout: Millis,
    pub namespace: String,
    pub protection: Option<Protection>,
    pub memory_budget: usize,
    pub docs_url: Option<String>,
    pub route_headers: bool,
    /// The names under which routes are counted.
    pub route_names: Vec<String>,
    /// For a request that matches no route.
    pub policy: Arc<Policy>,
    /// What is written but can never apply. It loads, because it always has.
    pub ineffective: Vec<ConfigError>,
    routes: Vec<(RouteMatch, Arc<Policy>)>,
}

impl Config {
    /// Empty text gives the defaults. Secrets are not read here, so this needs no environment.
    pub fn parse_for(module: Module, text: &[u8]) -> Result<Self, ConfigError> {
        Self::read(Some(module), text)
    }

    /// For the Wasm module, unless a setting is the native module's.
    pub fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        Self::read(None, text)
    }

    fn read(module: Option<Module>, text: &[u8]) -> Result<Self, ConfigError> {
        let text = match text.trim_ascii() {
            b"" => b"{}",
            text => text,
        };
        let names: serde_json::Map<String, serde_json::Value> = serde_json::from_slice(text)
            .map_err(|error| ConfigError::new("", format!("expected one JSON object: {error}")))?;
        redis::refuse_removed_wiring(names.get("store"))?;
        if names.contains_key("record_format") {
            return Err(ConfigError::new(
                "record_format",
                "remove this setting: format 3 is always written, and every format is read",
            ));
        }
        let settings: Settings =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text))?;

        let role = settings.role.0.unwrap_or(Role::Filter);
        if role != Role::Filter
            && let Some(name) = names.keys().find(|name| *name != "role")
        {
            return Err(ConfigError::new(
                name,
                "only the `filter` role takes this setting",
            ));
        }

        let module = module.unwrap_or_else(|| Module::implied_by(&settings));
        let policy = settings.apply_to(Policy {
            guard: module == Module::Native,
            ..Policy::default()
        });
        settings.check(&policy, "")?;
        let (mut routes, mut route_names) = (Vec::new(), Vec::new());
        for (index, route) in settings.routes.0.iter().flatten().flatten().enumerate() {
            let matcher = route.r#match.0.clone().ok_or_else(|| {
                ConfigError::new(format!("routes[{index}]"), "missing field `match`")
            })?;
            let mut own = route.apply_to(policy.clone());
            if let Some(RouteName(name)) = &route.name.0 {
                let place = route_names.iter().position(|known| known == name);
                let place = u8::try_from(place.unwrap_or(route_names.len())).map_err(|_| {
                    ConfigError::new(format!("routes[{index}].name"), "over 256 names")
                })?;
                route_names.extend((usize::from(place) == route_names.len()).then(|| name.clone()));
                own.route = Some(place);
            }
            route.check(&own, &format!("routes[{index}]."))?;
            routes.push((matcher, Arc::new(own)));
        }

        let protection = settings.protection.clone().unwrap_or(None);
        if let Some(protection) = &protection {
            protection.check()?;
        }
        let mut config = Self {
            module,
            role,
            store: settings.store.clone().unwrap_or(Store::Memory(None)),
            store_timeout: settings.store_timeout.0.clone().map_or(1000, Into::into),
            namespace: settings
                .namespace
                .0
                .clone()
                .map_or("idempotency".into(), Into::into),
            protection,
            memory_budget: settings
                .memory_budget
                .0
                .clone()
                .map_or(256 << 20, Into::into),
            docs_url: settings.docs_url.clone().unwrap_or(None).map(Into::into),
            route_headers: settings.route_headers.0.clone().is_some_and(Into::into),
            policy: Arc::new(policy),
            ineffective: Vec::new(),
            route_names,
            routes,
        };
        module::check(&settings, &config)?;
        redis::check(&config)?;
        config.ineffective = ineffective::statuses(&settings, &config);
        (config.ineffective).extend(ineffective::withheld_ids(&settings, &config));
        Ok(config)
    }

    /// If any route does, no client may: another route can lead to the same service.
    pub fn sends_ids(&self) -> bool {
        self.policies().any(Policy::sends_ids)
    }

    /// Each that differs from the one before, since routes inherit theirs.
    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        let mut last = None;
        let all = self.policies().filter_map(|it| it.lookup.as_deref());
        all.filter(move |it| {
            last.replace(*it)
                .is_none_or(|last| !std::ptr::eq(last, *it))
        })
    }

    /// The policy of the first route that matches.
    pub fn policy_for(&self, target: &Target, properties: &dyn Properties) -> &Arc<Policy> {
        let query = RouteQuery::new(target, properties);
        let route = self.routes.iter().find(|route| route.0.matches(&query));
        route.map_or(&self.policy, |route| &route.1)
    }

    /// Whether the request's `Host` chose an origin that its TLS connection is not for. Envoy picks
    /// a server by the connection's name, so that origin may have routes that the client's lacks.
    pub fn picks_foreign_origin(&self, target: &Target, properties: &dyn Properties) -> bool {
        let query = RouteQuery::new(target, properties);
        let mut routes = self.routes.iter().filter(|route| route.0.matches(&query));
        let Some(chosen) = routes.next() else {
            return false;
        };
        fn origin(policy: &Policy) -> Option<&str> {
            policy.forward.as_ref().map(|it| &*it.cluster)
        }
        // What the request would have got, had no route looked at its `Host`.
        let neutral = routes.find(|route| !route.0.names_host());
        let neutral = neutral.map_or(&self.policy, |route| &route.1);
        chosen.0.names_host()
            && origin(neutral).is_some_and(|other| origin(&chosen.1) != Some(other))
            && !chosen.0.suits_connection(&query)
    }

    /// The most that a record's body can hold.
    pub fn largest_response(&self) -> usize {
        let sizes = self.policies().map(|policy| policy.max_response_size);
        sizes.max().unwrap_or_default()
    }

    /// The most that the proxy must buffer for one request, or for its response.
    pub fn largest_body(&self) -> usize {
        let sizes = self.policies().map(|policy| policy.max_request_size);
        sizes.fold(self.largest_response(), usize::max)
    }

    /// Each route's policy in order, then the top-level one.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.routes
            .iter()
            .map(|route| &*route.1)
            .chain([&*self.policy])
    }

    /// Header names such that a request with none of them passes untouched. `None` if even such a
    /// request needs a look.
    pub fn key_headers(&self) -> Option<Vec<String>> {
        if self.lookups().next().is_some() {
            return None;
        }
        let mut names = Vec::new();
        for policy in self.policies().filter(|policy| policy.mode != Mode::Off) {
            if policy.require_key || !policy.key_rule.is_only_in_headers() {
                return None;
            }
            names.extend(policy.key_rule.headers().map(String::from));
        }
        crate::model::sort(&mut names);
        names.dedup();
        if self.sends_ids() {
            names.extend(ID_HEADERS.map(Into::into));
        }
        Some(names)
    }
}

#[cfg(test)]
mod tests;
