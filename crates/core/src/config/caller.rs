//! The settings for who is calling: `caller`, and `label`, which is written the same way.

use serde::Deserialize;

use super::first::{self, First, SourceEntry};
use super::values::{CookieName, HeaderName, Name, non_empty_list};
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

#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CallerEntry {
    Header(HeaderName),
    Cookie(CookieName),
    /// A top-level claim of the JWT that `jwt_authn` verified.
    JwtClaim(Name),
    /// The path of an Envoy property, one name to an element.
    Property(PropertyPath),
    /// The first alternative that has a value. Each is a source, or a list that needs all of its sources.
    First(First<CallerEntry>),
}

non_empty_list!(PropertyPath(Name), "the path is empty");

impl SourceEntry for CallerEntry {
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

/// Why these sources cannot identify a caller, if they cannot.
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

#[derive(Clone, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(with = "CallerEntry", inline)
)]
#[serde(try_from = "CallerEntry")]
pub struct LabelSetting(pub Sources<CallerSource>);

impl TryFrom<CallerEntry> for LabelSetting {
    type Error = &'static str;

    fn try_from(setting: CallerEntry) -> Result<Self, Self::Error> {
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
