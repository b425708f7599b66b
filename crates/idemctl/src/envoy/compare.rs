//! Compares two parts of a config by what they mean to Envoy, however each is spelt.

use serde_norway::Value;

use super::enums;
use super::message::{self, Message, field, items, unwrapped};

pub struct Difference {
    /// Such as `http_filters[router].typed_config`.
    pub path: String,
    pub wanted: Value,
    pub found: Value,
}

/// Every difference. Lists must have the same items in the same order.
pub fn differences(wanted: &Value, found: &Value) -> Vec<Difference> {
    let comparison = Comparison {
        allows_more: false,
        ignored: &[],
    };
    comparison.values("", "", wanted, found)
}

pub fn same(left: &Value, right: &Value) -> bool {
    differences(left, right).is_empty()
}

/// What `found` lacks of `wanted`, but for fields with the `ignored` names. It may have more
/// fields, and more items in any order.
pub fn missing(wanted: &Value, found: &Value, ignored: &[&str]) -> Vec<Difference> {
    let comparison = Comparison {
        allows_more: true,
        ignored,
    };
    comparison.messages("", wanted, found)
}

struct Comparison<'a> {
    allows_more: bool,
    ignored: &'a [&'a str],
}

impl Comparison<'_> {
    /// `name` is the last field in `path`.
    fn values(&self, path: &str, name: &str, wanted: &Value, found: &Value) -> Vec<Difference> {
        let has_same_type = wanted.type_name() == found.type_name();
        if wanted == found || self.ignored.contains(&name) {
            Vec::new()
        } else if wanted.is_sequence() || found.is_sequence() {
            self.lists(path, name, items(wanted), items(found))
        } else if wanted.is_mapping() && found.is_mapping() && has_same_type {
            self.messages(path, wanted, found)
        } else if self.allows_more && found.is_null() && has_same_type && names(wanted).count() > 0
        {
            // Each absent field is a difference of its own, since some matter more than others.
            self.messages(path, wanted, found)
        } else if are_same_scalar(name, wanted, found) {
            Vec::new()
        } else {
            vec![Difference::new(path, wanted, found)]
        }
    }

    fn messages(&self, path: &str, wanted: &Value, found: &Value) -> Vec<Difference> {
        let added = names(found).filter(|name| !self.allows_more && field(wanted, name).is_null());
        let compare = |name| {
            let path = format!("{path}.{name}");
            let (wanted, found) = (field(wanted, name), field(found, name));
            self.values(path.trim_start_matches('.'), name, wanted, found)
        };
        names(wanted).chain(added).flat_map(compare).collect()
    }

    fn lists(&self, path: &str, name: &str, wanted: &[Value], found: &[Value]) -> Vec<Difference> {
        let mut differences = Vec::new();
        let compared = if self.allows_more { &[] } else { found };
        for index in 0..wanted.len().max(compared.len()) {
            let item = wanted.get(index).unwrap_or(&Value::Null);
            let step = label(item).map_or(index.to_string(), Into::into);
            let path = format!("{path}[{step}]");
            let compare = |other| self.values(&path, name, item, other);
            let counterpart = match self.allows_more {
                true if found.iter().any(|other| compare(other).is_empty()) => continue,
                true if label(item).is_some() => {
                    found.iter().find(|other| label(other) == label(item))
                }
                _ => found.get(index),
            };
            match counterpart {
                Some(other) => differences.extend(compare(other)),
                None => differences.push(Difference::new(&path, item, &Value::Null)),
            }
        }
        differences
    }
}

impl Difference {
    pub fn new(path: &str, wanted: &Value, found: &Value) -> Self {
        Self {
            path: path.into(),
            wanted: wanted.clone(),
            found: found.clone(),
        }
    }
}

fn names(message: &Value) -> impl Iterator<Item = &str> {
    let fields = unwrapped(message).as_mapping().into_iter().flatten();
    fields
        .filter_map(|(name, _)| name.as_str())
        .filter(|name| *name != "@type")
}

/// What a person would call an item of a list.
fn label(item: &Value) -> Option<&str> {
    let fields = ["name", "header.key", "append.header.key"];
    fields.iter().find_map(|field| item.at(field).as_str())
}

fn are_same_scalar(name: &str, left: &Value, right: &Value) -> bool {
    let meaning = |value: &Value| match value {
        _ if let Some(variant) = enums::variant(name, value) => Some(variant.to_owned()),
        _ if let Some(duration) = message::duration(value) => Some(format!("{duration:?}")),
        Value::String(text) if name == "key" => Some(text.to_lowercase()),
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        _ => None,
    };
    // Any two messages would pass for durations of zero.
    !(left.is_mapping() && right.is_mapping())
        && meaning(left).is_some()
        && meaning(left) == meaning(right)
}
