//! A YAML or JSON value, read and changed as the protobuf message that it stands for.
//!
//! Envoy takes many spellings of one thing, and this is the one place that knows them.

use std::time::Duration;

use serde_norway::{Mapping, Value};

use super::enums;

static ABSENT: Value = Value::Null;

/// Paths are dotted snake_case field names. Each also finds its camelCase spelling, and looks
/// inside a `TypedStruct`.
pub trait Message {
    /// Null if absent.
    fn at(&self, path: &str) -> &Value;
    /// Creates the field, and those above it, if absent.
    fn at_mut(&mut self, path: &str) -> &mut Value;
    fn unset(&mut self, field: &str);
    /// This value and all below it.
    fn descendants(&self) -> impl Iterator<Item = &Value>;
    /// Calls `change` on each mapping at or below this value, innermost first.
    fn visit_mut(&mut self, change: &mut dyn FnMut(&mut Value));
    /// The type of an `Any`, such as `envoy.extensions.filters.http.router.v3.Router`.
    fn type_name(&self) -> &str;

    fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        *self.at_mut(path) = value.into();
    }

    fn list(&self, path: &str) -> &[Value] {
        items(self.at(path))
    }

    /// The values at a path that may lead through lists: one for each of their items.
    fn each<'a>(&'a self, path: &str) -> std::vec::IntoIter<&'a Value> {
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        let step = |values: Vec<&'a Value>, name| {
            values.iter().flat_map(|value| value.list(name)).collect()
        };
        let values = self.list(first).iter().collect();
        rest.split_terminator('.').fold(values, step).into_iter()
    }

    /// The values of every field of this name, at any depth.
    fn below<'a>(&'a self, name: &'static str) -> impl Iterator<Item = &'a Value> {
        let fields = self.descendants().map(move |part| part.at(name));
        fields.filter(|field| !field.is_null())
    }

    fn has_below(&self, name: &'static str) -> bool {
        self.below(name).next().is_some()
    }

    /// Gives a field the value that it has in another message, if it has one there.
    fn copy(&mut self, path: &str, from: &Value) {
        if from.has(path) {
            self.set(path, from.at(path).clone());
        }
    }

    fn push(&mut self, path: &str, item: impl Into<Value>) {
        self.list_mut(path).push(item.into());
    }

    /// Makes the field a list, if it is absent or a lone message.
    fn list_mut(&mut self, path: &str) -> &mut Vec<Value> {
        let field = self.at_mut(path);
        if !field.is_sequence() {
            *field = items(field).to_vec().into();
        }
        field.as_sequence_mut().expect("just made a sequence")
    }

    /// The items of a list, with no change to how it is written.
    fn items_mut(&mut self, path: &str) -> &mut [Value] {
        match self.has(path).then(|| self.at_mut(path)) {
            Some(Value::Sequence(items)) => items,
            Some(lone) => std::slice::from_mut(lone),
            None => &mut [],
        }
    }

    /// Empty if absent. An enum needs `variant`.
    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    /// The name of an enum's value in upper case, however it is written. Its default if absent.
    fn variant(&self, path: &str) -> &'static str {
        let field = path.rsplit('.').next().unwrap_or_default();
        enums::variant(field, self.at(path)).unwrap_or_default()
    }

    /// Whether a list of header names has this one.
    fn lists_name(&self, path: &str, name: &str) -> bool {
        let mut names = self.list(path).iter().filter_map(Value::as_str);
        names.any(|listed| listed.eq_ignore_ascii_case(name))
    }

    fn flag(&self, path: &str) -> bool {
        *self.at(path) == true || self.text(path) == "true"
    }

    fn number(&self, path: &str) -> Option<u64> {
        number(self.at(path))
    }

    fn duration(&self, path: &str) -> Option<Duration> {
        duration(self.at(path))
    }

    /// Every `Any` of one type at or below this value, however it is wrapped.
    fn find_all<'a>(&'a self, type_suffix: &'static str) -> impl Iterator<Item = &'a Value> {
        self.descendants()
            .filter(move |part| part.type_name().ends_with(type_suffix))
    }

    fn contains_type(&self, type_suffix: &'static str) -> bool {
        self.find_all(type_suffix).next().is_some()
    }
}

impl Message for Value {
    fn at(&self, path: &str) -> &Value {
        // Most of a config is text, which has no fields.
        match self.is_mapping() {
            true => path.split('.').fold(self, field),
            false => &ABSENT,
        }
    }

    fn at_mut(&mut self, path: &str) -> &mut Value {
        path.split('.').fold(self, |message, name| {
            let fields = fields_mut(message);
            let key = entry(fields, name).map_or(name.into(), |(key, _)| key.clone());
            fields.entry(key).or_insert(Value::Null)
        })
    }

    fn unset(&mut self, name: &str) {
        if self.is_mapping() {
            fields_mut(self).retain(|key, _| !is_spelling_of(key, name));
        }
    }

    fn descendants(&self) -> impl Iterator<Item = &Value> {
        let mut unvisited = vec![self];
        std::iter::from_fn(move || {
            let value = unvisited.pop()?;
            let first_child = unvisited.len();
            match value {
                Value::Sequence(items) => unvisited.extend(items),
                Value::Mapping(fields) => unvisited.extend(fields.values()),
                _ => {}
            }
            unvisited[first_child..].reverse();
            Some(value)
        })
    }

    fn visit_mut(&mut self, change: &mut dyn FnMut(&mut Value)) {
        match self {
            Value::Sequence(items) => items.iter_mut().for_each(|item| item.visit_mut(change)),
            Value::Mapping(fields) => {
                fields
                    .values_mut()
                    .for_each(|field| field.visit_mut(change));
                change(self);
            }
            _ => {}
        }
    }

    fn type_name(&self) -> &str {
        let name = if is_typed_struct(self) {
            "type_url"
        } else {
            "@type"
        };
        let url = own_field(self, name).as_str();
        url.and_then(|url| url.rsplit('/').next())
            .unwrap_or_default()
    }
}

/// One field, whose name may have dots. Null if absent.
pub fn field<'a>(message: &'a Value, name: &str) -> &'a Value {
    own_field(unwrapped(message), name)
}

/// The mapping that has a message's fields.
pub fn unwrapped(message: &Value) -> &Value {
    match is_typed_struct(message) {
        true => &message["value"],
        false => message,
    }
}

/// Envoy takes a lone message for a list of one.
pub fn items(list: &Value) -> &[Value] {
    match list {
        Value::Null => &[],
        Value::Sequence(items) => items,
        lone => std::slice::from_ref(lone),
    }
}

pub fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

pub fn duration(value: &Value) -> Option<Duration> {
    if value.is_mapping() {
        let part = |name| value.number(name).unwrap_or(0);
        let nanos = Duration::from_nanos(part("nanos"));
        return Duration::from_secs(part("seconds")).checked_add(nanos);
    }
    Duration::try_from_secs_f64(value.as_str()?.strip_suffix('s')?.parse().ok()?).ok()
}

/// Whether a key is this name, in snake_case or in camelCase.
pub fn is_spelling_of(key: &Value, name: &str) -> bool {
    fn camel_case(name: &str) -> impl Iterator<Item = u8> {
        let mut letters = name.bytes();
        std::iter::from_fn(move || match letters.next()? {
            b'_' => letters.next().map(|letter| letter.to_ascii_uppercase()),
            letter => Some(letter),
        })
    }
    let Value::String(key) = key else {
        return false;
    };
    // Nearly every key that is asked about differs from the name at one of its ends.
    let ends = |text: &str| (text.bytes().next(), text.bytes().next_back());
    ends(key) == ends(name) && (key == name || camel_case(key).eq(camel_case(name)))
}

fn entry<'a>(fields: &'a Mapping, name: &str) -> Option<(&'a Value, &'a Value)> {
    fields.iter().find(|(key, _)| is_spelling_of(key, name))
}

fn own_field<'a>(mapping: &'a Value, name: &str) -> &'a Value {
    let entry = mapping.as_mapping().and_then(|fields| entry(fields, name));
    entry.map_or(&ABSENT, |(_, value)| value)
}

fn is_typed_struct(message: &Value) -> bool {
    let url = own_field(message, "@type").as_str();
    url.is_some_and(|url| url.ends_with(".TypedStruct"))
}

fn fields_mut(message: &mut Value) -> &mut Mapping {
    let fields = match is_typed_struct(message) {
        true => &mut message["value"],
        false => message,
    };
    if !fields.is_mapping() {
        *fields = Mapping::new().into();
    }
    fields.as_mapping_mut().expect("just made a mapping")
}
