//! The `key` setting: where in a request its key is.

use serde::Deserialize;

use super::first::{First, SourceEntry};
use super::values::{AnyPointer, HeaderName, NOTHING_KEYED, Name, non_empty_list};
use crate::model::Alternative;
use crate::model::key::KeySource;

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum KeyEntry {
    Header(HeaderName),
    /// A parameter of the query.
    Query(Name),
    /// A field of a form in the body.
    Form(Name),
    /// A JSON Pointer into the body. An empty one is the whole body.
    Json(AnyPointer),
    /// The first alternative that has a value. Each is a source, or a list that needs all of its sources.
    First(First<KeyEntry>),
}

non_empty_list!(KeySetting(KeyEntry), NOTHING_KEYED);

impl SourceEntry for KeyEntry {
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
