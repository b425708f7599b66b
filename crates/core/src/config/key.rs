//! The settings for where a key is.

use serde::Deserialize;

use super::first::{self, Entry, First};
use super::values::{AnyPointer, HeaderName, Name, choice};
use crate::model::key::{KeyFormat, KeySource};
use crate::model::{Alternative, Sources};

choice!(KeyFormat { Any = "any", Uuid = "uuid" });

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(rename = "KeySource")
)]
#[serde(rename_all = "snake_case")]
pub enum SourceSetting {
    Header(HeaderName),
    /// A parameter of the query.
    Query(Name),
    /// A field of a form in the body.
    Form(Name),
    /// A JSON Pointer into the body. An empty one is the whole body.
    Json(AnyPointer),
    /// The first alternative that has a value. Each is a source, or a list that needs all of its sources.
    First(First<SourceSetting>),
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(extend("minItems" = 1)))]
#[serde(try_from = "Vec<SourceSetting>")]
pub struct KeySources(Vec<SourceSetting>);

impl TryFrom<Vec<SourceSetting>> for KeySources {
    type Error = &'static str;

    fn try_from(sources: Vec<SourceSetting>) -> Result<Self, Self::Error> {
        match sources.is_empty() {
            true => Err("the list is empty; to key nothing, set `mode` to \"off\""),
            false => Ok(Self(sources)),
        }
    }
}

impl Entry for SourceSetting {
    type Source = KeySource;

    fn is_first(&self) -> bool {
        matches!(self, Self::First(_))
    }

    fn alternatives(self) -> Vec<Alternative<KeySource>> {
        vec![vec![match self {
            Self::Header(name) => KeySource::Header(name.into()),
            Self::Query(name) => KeySource::Query(name.into()),
            Self::Form(name) => KeySource::Form(name.into()),
            Self::Json(pointer) => KeySource::Json(pointer.into()),
            Self::First(first) => return first.alternatives(),
        }]]
    }
}

pub fn sources(setting: Option<KeySources>) -> Option<Sources<KeySource>> {
    Some(first::sources(setting?.0))
}
