//! The two settings that make the filter call the service by itself: `forward` and `lookup`.

use std::sync::Arc;

use serde::Deserialize;

use super::values::{Given, Name, Timeout};
use crate::model::{LookupPath, Millis, Text};

pub const DEFAULT_NOT_RUN_AFTER: Millis = 60_000;

/// Where a detached request is sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Forward {
    pub cluster: Arc<str>,
    pub timeout: Millis,
}

#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `cluster`, or null")]
pub struct ForwardSetting {
    /// The cluster that leads to the origin listener.
    cluster: Name,
    /// Default "60s". The origin's route timeout applies too.
    timeout: Option<Timeout>,
}

impl From<ForwardSetting> for Forward {
    fn from(setting: ForwardSetting) -> Self {
        Self {
            cluster: setting.cluster.0.into(),
            timeout: setting.timeout.map_or(60_000, Into::into),
        }
    }
}

/// Where to ask the service what became of a run.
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
    /// Whether it asks the service that runs the requests which are routed to `cluster`.
    pub fn answers_for(&self, cluster: &Text) -> bool {
        let mut names = (self.services.iter().map(String::as_str)).chain([&*self.cluster]);
        names.any(|name| Text::new(name.as_bytes()) == *cluster)
    }
}

#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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

impl From<LookupSetting> for Lookup {
    fn from(setting: LookupSetting) -> Self {
        Self {
            cluster: setting.cluster.0.into(),
            services: (setting.services.into_iter().flatten().map(Into::into)).collect(),
            path: setting.path.0,
            timeout: setting.timeout.map_or(2000, Into::into),
            not_run_after: setting.not_run_after.or_some(DEFAULT_NOT_RUN_AFTER),
            token_env: setting.token_env.map(Into::into),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Name")]
pub struct PathSetting(LookupPath);

impl TryFrom<Name> for PathSetting {
    type Error = &'static str;

    fn try_from(Name(text): Name) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}
