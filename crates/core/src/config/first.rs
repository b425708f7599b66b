//! `{"first": [A, B, ...]}`, as an entry of `caller` or `key`, or as a `label`.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::model::{Alternative, Sources};

/// An entry of `caller` or `key` as it is written: a source, or a `first`.
pub trait SourceEntry: Sized {
    type Source: Ord;

    fn is_first(&self) -> bool;

    fn alternatives(self) -> Vec<Alternative<Self::Source>>;
}

pub fn sources<E: SourceEntry>(entries: impl IntoIterator<Item = E>) -> Sources<E::Source> {
    Sources::new(entries.into_iter().map(SourceEntry::alternatives).collect())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    try_from = "Vec<SourceOrList<E>>",
    bound = "E: SourceEntry + Deserialize<'de>"
)]
pub struct First<E>(Vec<Vec<E>>);

impl<E: SourceEntry> First<E> {
    pub fn alternatives(self) -> Vec<Alternative<E::Source>> {
        let sources = |list: Vec<E>| {
            list.into_iter()
                .flat_map(E::alternatives)
                .flatten()
                .collect()
        };
        self.0.into_iter().map(sources).collect()
    }
}

impl<E: SourceEntry> TryFrom<Vec<SourceOrList<E>>> for First<E> {
    type Error = &'static str;

    fn try_from(written: Vec<SourceOrList<E>>) -> Result<Self, Self::Error> {
        let lists: Vec<_> = written.into_iter().map(|list| list.0).collect();
        if lists.is_empty() || lists.iter().any(Vec::is_empty) {
            Err("`first` needs alternatives, each a source or a list of sources; this one is empty")
        } else if lists.iter().flatten().any(E::is_first) {
            Err("`first` cannot hold another `first`; list its alternatives in this one")
        } else {
            Ok(Self(lists))
        }
    }
}

/// One alternative. It is read by hand, because an untagged enum would lose the path of an error.
pub struct SourceOrList<E>(Vec<E>);

impl<'de, E: Deserialize<'de>> Deserialize<'de> for SourceOrList<E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de, E: Deserialize<'de>> Visitor<'de> for SourceOrList<E> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a source, or a list of sources")
    }

    fn visit_map<A: MapAccess<'de>>(self, source: A) -> Result<Self, A::Error> {
        E::deserialize(MapAccessDeserializer::new(source)).map(|source| Self(vec![source]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        let sources = std::iter::from_fn(|| list.next_element().transpose());
        sources.collect::<Result<_, _>>().map(Self)
    }
}
