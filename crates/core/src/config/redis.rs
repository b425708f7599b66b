//! The settings of the `redis` store.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::values::{Name, ReplicaCount, choice};
use super::{Config, ConfigError, Environment, Module, Store};

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(extend("oneOf" = [{"required": ["cluster", "topology"]}, {"required": ["url"]}]))
)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct RedisSettings {
    /// Wasm module: the cluster that leads to the bridge.
    pub cluster: Option<Name>,
    /// Native module: redis://HOST:PORT, or rediss:// for TLS. A list, for a cluster or for Sentinels.
    pub url: Option<Urls>,
    /// Native module: PEM files, and the name to expect, for a rediss:// URL.
    pub tls: Option<TlsSettings>,
    /// How the filter finds the primary. The Wasm module needs it; by default the native one finds out.
    pub topology: Option<Topology>,
    /// How many replicas must hold a claim before its request is sent. Default 0.
    pub replicas: Option<ReplicaCount>,
    /// The ACL user. Needs password_env.
    pub username: Option<Name>,
    /// An environment variable that holds the password.
    pub password_env: Option<Name>,
    /// With the topology "sentinel".
    pub sentinel: Option<SentinelSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Single,
    Sentinel,
    Cluster,
}
choice!(Topology { Single = "single", Sentinel = "sentinel", Cluster = "cluster" });

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `primary`")]
pub struct SentinelSettings {
    /// The name under which the Sentinels monitor the primary.
    pub primary: Name,
    /// The Sentinels' own ACL user. Needs password_env.
    pub username: Option<Name>,
    /// An environment variable that holds the Sentinels' own password.
    pub password_env: Option<Name>,
}

#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(
    untagged,
    expecting = "expected a URL such as redis://HOST:PORT, or a list of them"
)]
pub enum Urls {
    One(Name),
    Many(Vec<Name>),
}

/// A URL can hold a password.
impl fmt::Debug for Urls {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Urls")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct TlsSettings {
    /// Certificates to trust instead of the system's.
    pub ca: Option<Name>,
    /// A client certificate.
    pub cert: Option<Name>,
    /// The client certificate's key.
    pub key: Option<Name>,
    /// The name in every server's certificate. Default: the host that it is reached by.
    pub name: Option<Name>,
}

impl RedisSettings {
    /// Empty for the native module.
    pub fn cluster(&self) -> &str {
        self.cluster.as_ref().map_or("", |name| &name.0)
    }

    /// Empty for the Wasm module.
    pub fn urls(&self) -> &[Name] {
        match &self.url {
            Some(Urls::One(url)) => std::slice::from_ref(url),
            Some(Urls::Many(urls)) => urls,
            None => &[],
        }
    }

    pub fn replicas(&self) -> u8 {
        self.replicas.clone().map_or(0, Into::into)
    }

    pub fn password(&self, environment: Environment) -> Result<Option<String>, ConfigError> {
        password(&self.password_env, "store.redis.password_env", environment)
    }

    fn fault(&self) -> Option<(&'static str, &'static str)> {
        const NO_PASSWORD: &str = "needs password_env beside it";
        let sentinel = self.sentinel.as_ref();
        let finds_out = self.topology.is_none() && self.url.is_some();
        let asks_sentinels =
            self.topology == Some(Topology::Sentinel) || (finds_out && sentinel.is_some());
        let tls = self.tls.as_ref();
        let faults = [
            (
                self.url.is_some() && self.urls().is_empty(),
                "url",
                "the list is empty",
            ),
            (
                self.urls().len() > 1
                    && !asks_sentinels
                    && self.topology != Some(Topology::Cluster),
                "url",
                r#"copies of a request could reach different servers; a list needs `sentinel`, or "topology": "cluster""#,
            ),
            (
                tls.is_some() && self.url.is_none(),
                "tls",
                "needs `url`; with the Wasm module, TLS is set on Envoy's cluster",
            ),
            (
                tls.is_some_and(|it| it.cert.is_some() != it.key.is_some()),
                "tls",
                "`cert` and `key` go together",
            ),
            (
                asks_sentinels && sentinel.is_none(),
                "topology",
                r#"needs "sentinel": {"primary": NAME} beside it"#,
            ),
            (
                !asks_sentinels && sentinel.is_some(),
                "sentinel",
                r#"needs "topology": "sentinel" beside it"#,
            ),
            (
                self.username.is_some() && self.password_env.is_none(),
                "username",
                NO_PASSWORD,
            ),
            (
                sentinel.is_some_and(|it| it.username.is_some() && it.password_env.is_none()),
                "sentinel.username",
                NO_PASSWORD,
            ),
        ];
        let fault = faults.into_iter().find(|it| it.0)?;
        Some((fault.1, fault.2))
    }
}

impl SentinelSettings {
    pub fn password(&self, environment: Environment) -> Result<Option<String>, ConfigError> {
        password(
            &self.password_env,
            "store.redis.sentinel.password_env",
            environment,
        )
    }
}

/// The password in the variable that the setting at `path` names.
fn password(
    variable: &Option<Name>,
    path: &str,
    environment: Environment,
) -> Result<Option<String>, ConfigError> {
    let Some(variable) = variable else {
        return Ok(None);
    };
    // The name is not quoted, since it may be the password itself.
    let fault = "names no variable that is set; Wasm also needs it in \
                 vm_config.environment_variables";
    let password = environment(&variable.0).filter(|value| !value.is_empty());
    let password = password.ok_or_else(|| ConfigError::new(path, fault))?;
    // A secret that was made from a file often ends with a line break.
    Ok(Some(password.trim_end_matches(['\r', '\n']).into()))
}

impl Store {
    /// How many replicas must hold a write before it counts.
    pub fn replicas(&self) -> u8 {
        match self {
            Self::Redis(redis) => redis.replicas(),
            Self::Memory(_) => 0,
        }
    }
}

/// Refuses a `store` that names a wiring of earlier releases, with the way to the tunnel.
pub fn refuse_removed_wiring(store: Option<&Value>) -> Result<(), ConfigError> {
    let has = |pointer| store.and_then(|store| store.pointer(pointer)).is_some();
    if has("/webdis") {
        Err(rewire("store.webdis", "Webdis is no longer supported"))
    } else if has("/redis/unsharded") {
        let fault = "this was for redis_proxy, which is no longer supported";
        Err(rewire("store.redis.unsharded", fault))
    } else {
        Ok(())
    }
}

fn rewire(path: &str, fault: &str) -> ConfigError {
    let command = "idemctl add --update --redis HOST:PORT FILE";
    let fix = format!("`{command}` rewires the config, and keeps its records");
    ConfigError::new(path, format!("{fault}; {fix}"))
}

/// Refuses settings that contradict each other.
pub fn check(config: &Config) -> Result<(), ConfigError> {
    let Store::Redis(redis) = &config.store else {
        return Ok(());
    };
    if redis.cluster.is_none() && redis.url.is_none() {
        let fault = match config.module {
            Module::Wasm => "missing field `cluster`",
            Module::Native => "missing field `url`",
        };
        return Err(ConfigError::new("store.redis", fault));
    }
    if redis.cluster.is_some() && redis.topology.is_none() {
        let fault = "missing field `topology`; without it this meant redis_proxy, which is no \
                     longer supported";
        return Err(rewire("store.redis", fault));
    }
    let fail_open = (redis.replicas() > 0 && config.policies().any(|it| it.fail_open)).then_some((
        "replicas",
        "cannot be set with fail_open, which runs a request that no replica knows of",
    ));
    match redis.fault().or(fail_open) {
        Some((name, fault)) => Err(ConfigError::new(format!("store.redis.{name}"), fault)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(redis: &str, rest: &str) -> Result<Config, ConfigError> {
        let text = format!(r#"{{"store": {{"redis": {{"cluster": "c", {redis}}}}}{rest}}}"#);
        Config::parse(text.as_bytes())
    }

    #[test]
    fn a_setting_that_could_not_be_honoured_is_refused_by_name() {
        let confirmed = r#""topology": "single", "replicas": 1"#;
        let open_route = r#", "routes": [{"match": {}, "fail_open": true}]"#;
        for (redis, rest, name) in [
            (r#""topology": "single", "replicas": -1"#, "", "replicas"),
            (confirmed, r#", "fail_open": true"#, "replicas"),
            (confirmed, open_route, "replicas"),
            (r#""topology": "single", "username": "u""#, "", "username"),
            (r#""topology": "sentinel""#, "", "topology"),
            (
                r#""topology": "single", "sentinel": {"primary": "p"}"#,
                "",
                "sentinel",
            ),
        ] {
            let path = parse(redis, rest).unwrap_err().path;
            assert_eq!(path, format!("store.redis.{name}"), "{redis}");
        }
    }

    #[test]
    fn a_store_that_cannot_confirm_refuses_replicas() {
        let error = Config::parse(br#"{"store": {"memory": {"replicas": 1}}}"#).unwrap_err();
        assert!(error.fault.contains("cannot confirm"), "{error}");
    }

    #[test]
    fn a_removed_wiring_is_refused_with_the_command_that_rewires_it() {
        for (store, path) in [
            (r#"{"webdis": {"cluster": "c"}}"#, "store.webdis"),
            (r#"{"redis": {"cluster": "c"}}"#, "store.redis"),
            (
                r#"{"redis": {"cluster": "c", "unsharded": true}}"#,
                "store.redis.unsharded",
            ),
        ] {
            let error = Config::parse(format!(r#"{{"store": {store}}}"#).as_bytes()).unwrap_err();
            assert_eq!(error.path, path);
            let command = "idemctl add --update --redis HOST:PORT";
            assert!(error.fault.contains(command), "{error}");
        }
    }

    #[test]
    fn replicas_are_read_as_people_write_them() {
        let replicas = |redis, rest| parse(redis, rest).unwrap().store.replicas();
        assert_eq!(replicas(r#""topology": "Cluster", "replicas": "2""#, ""), 2);
        let unconfirmed = r#""topology": "single", "replicas": 0"#;
        assert_eq!(replicas(unconfirmed, r#", "fail_open": true"#), 0);
    }
}
