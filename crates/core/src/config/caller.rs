//! The settings for who is calling: `caller`, and `label`, which is written the same way.

use serde::Deserialize;

use super::first::{self, Entry, First};
use super::values::{CookieName, HeaderName, Name};
use crate::model::caller::{CallerSource, names};
use crate::model::{Alternative, Sources};

/// Properties that differ between a request and its retry.
const CHANGING_PROPERTIES: [[&str; 2]; 5] = [
    ["connection", "id"],
    ["request", "duration"],
    ["request", "id"],
    ["request", "time"],
    ["source", "port"],
];

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(rename = "CallerSource")
)]
#[serde(rename_all = "snake_case")]
pub enum CallerSetting {
    Header(HeaderName),
    Cookie(CookieName),
    /// A top-level claim of the JWT that `jwt_authn` verified.
    JwtClaim(Name),
    /// The path of an Envoy property, one name to an element.
    Property(PropertyPath),
    /// The first alternative that has a value. Each is a source, or a list that needs all of its sources.
    First(First<CallerSetting>),
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(extend("minItems" = 1)))]
#[serde(try_from = "Vec<Name>")]
pub struct PropertyPath(Vec<Name>);

impl TryFrom<Vec<Name>> for PropertyPath {
    type Error = &'static str;

    fn try_from(path: Vec<Name>) -> Result<Self, Self::Error> {
        if path.is_empty() {
            Err("the path is empty")
        } else {
            Ok(Self(path))
        }
    }
}

impl Entry for CallerSetting {
    type Source = CallerSource;

    fn is_first(&self) -> bool {
        matches!(self, Self::First(_))
    }

    fn alternatives(self) -> Vec<Alternative<CallerSource>> {
        vec![vec![match self {
            Self::Header(name) => CallerSource::Header(name.into()),
            Self::Cookie(name) => CallerSource::Cookie(name.into()),
            Self::JwtClaim(name) => CallerSource::JwtClaim(name.into()),
            Self::Property(path) => {
                CallerSource::Property(path.0.into_iter().map(Into::into).collect())
            }
            Self::First(first) => return first.alternatives(),
        }]]
    }
}

/// Why these sources cannot tell a caller.
pub fn fault(sources: &Sources<CallerSource>) -> Option<String> {
    sources.iter().find_map(|source| match source {
        CallerSource::Property(path) if CHANGING_PROPERTIES.iter().any(|known| path == known) => {
            Some(format!(
                "the property {} changes with each attempt, so every retry would run again",
                path.join(".")
            ))
        }
        _ => None,
    })
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(with = "CallerSetting", inline)
)]
#[serde(try_from = "CallerSetting")]
pub struct LabelSetting(pub Sources<CallerSource>);

impl TryFrom<CallerSetting> for LabelSetting {
    type Error = &'static str;

    fn try_from(setting: CallerSetting) -> Result<Self, Self::Error> {
        let is_secret = |source: &CallerSource| {
            matches!(source, CallerSource::Cookie(_))
                || (source.header()).is_some_and(|name| names::is_secret(name.as_bytes()))
        };
        let sources = first::sources([setting]);
        match sources.iter().any(is_secret) {
            true => Err("a label is stored and shown to operators, so it cannot be a credential"),
            false => Ok(Self(sources)),
        }
    }
}
