//! Our own YAML, with values filled in for its `$names`.

use std::sync::LazyLock;

use serde_norway::Value;

use crate::envoy::text;

pub static PARTS: LazyLock<Value> = LazyLock::new(|| parse(include_str!("parts.yaml")));

/// `yaml!("{name: $name}", name)` is that YAML with the variable's value in it.
macro_rules! yaml {
    ($text:expr $(, $name:ident)*) => {
        $crate::wiring::template::fill!(&$crate::wiring::template::parse($text) $(, $name)*)
    };
}

/// The same, for an entry of `parts.yaml`.
macro_rules! part {
    ($entry:expr $(, $name:ident)*) => {
        $crate::wiring::template::fill!(&$crate::wiring::template::PARTS[$entry] $(, $name)*)
    };
}

macro_rules! fill {
    ($template:expr $(, $name:ident)*) => {
        $crate::wiring::template::filled($template, &[$(
            (stringify!($name), serde_norway::to_value(&$name).expect("it is plain data"))
        ),*])
    };
}

pub(crate) use {fill, part, yaml};

pub fn parse(yaml: &str) -> Value {
    text::parse(yaml).expect("a template is YAML")
}

pub fn filled(template: &Value, values: &[(&str, Value)]) -> Value {
    let fill_field = |(name, field): (&Value, &Value)| (name.clone(), filled(field, values));
    match template {
        Value::String(text) if let Some(wanted) = text.strip_prefix('$') => {
            let given = values.iter().find(|(name, _)| *name == wanted);
            given.expect("a template is given all its values").1.clone()
        }
        Value::Sequence(items) => items.iter().map(|item| filled(item, values)).collect(),
        Value::Mapping(fields) => Value::Mapping(fields.iter().map(fill_field).collect()),
        scalar => scalar.clone(),
    }
}
