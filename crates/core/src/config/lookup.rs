//! The settings for asking the service.

use std::sync::Arc;

use serde::Deserialize;

use super::values::{Given, Name, Timeout};
use super::{ConfigError, Environment};
use crate::model::{LookupPath, Millis, Text};

pub const DEFAULT_NOT_RUN_AFTER: Millis = 60_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    pub cluster: Arc<str>,
    /// Other clusters whose runs the same service would know.
    pub services: Vec<String>,
    pub path: LookupPath,
    pub timeout: Millis,
    pub not_run_after: Option<Millis>,
    pub token_env: Option<String>,
}

impl Lookup {
    /// Whether its service is the one that runs what is routed to this cluster.
    pub fn answers_for(&self, cluster: &Text) -> bool {
        let mut names = (self.services.iter().map(String::as_str)).chain([&*self.cluster]);
        names.any(|name| Text::new(name.as_bytes()) == *cluster)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(rename = "Lookup")
)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `cluster` and `path`, or null"
)]
pub struct LookupSetting {
    /// The cluster that leads to the service.
    cluster: Name,
    /// Other clusters that lead to the same service. Its not-run is believed only of runs that were routed to these, or to `cluster`.
    services: Option<Vec<Name>>,
    /// Such as "/internal/outcomes/{run}". Clients get 404 for it.
    path: PathSetting,
    /// Default "2s".
    timeout: Option<Timeout>,
    /// How long an outcome must have been unknown before not-run is believed. Default "60s". Null
    /// is for a service that fences the run's id.
    #[serde(default)]
    not_run_after: Given<Option<Timeout>>,
    /// An environment variable that holds a bearer token.
    token_env: Option<Name>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Name")]
pub struct PathSetting(LookupPath);

impl TryFrom<Name> for PathSetting {
    type Error = &'static str;

    fn try_from(Name(text): Name) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

pub fn lookup(setting: Option<LookupSetting>) -> Option<Arc<Lookup>> {
    let setting = setting?;
    let not_run_after = setting.not_run_after.0.map(|it| it.map(Into::into));
    Some(Arc::new(Lookup {
        cluster: setting.cluster.0.into(),
        services: (setting.services.into_iter().flatten().map(Into::into)).collect(),
        path: setting.path.0,
        timeout: setting.timeout.map_or(2000, Into::into),
        not_run_after: not_run_after.unwrap_or(Some(DEFAULT_NOT_RUN_AFTER)),
        token_env: setting.token_env.map(Into::into),
    }))
}

/// The value of `Authorization` for the token in this variable.
pub fn bearer(variable: &str, environment: Environment) -> Result<String, ConfigError> {
    let fault = match environment(variable).as_deref().map(str::trim) {
        None => "is not set; Wasm also needs it in vm_config.environment_variables",
        Some(token) if token.is_empty() || !token.bytes().all(|it| it.is_ascii_graphic()) => {
            "must hold one token of printable ASCII, with no spaces"
        }
        Some(token) => return Ok(format!("Bearer {token}")),
    };
    // The name stays out, because it could be the token, pasted in the wrong place.
    let fault = format!("the variable that it names {fault}");
    Err(ConfigError::new("lookup.token_env", fault))
}
