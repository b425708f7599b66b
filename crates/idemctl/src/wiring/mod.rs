//! The Envoy config that the filter needs around it. `add` inserts what is written here, and
//! `check` writes it again to compare.

pub mod filters;
pub mod origin;
pub mod trace;
pub mod tunnel;
pub mod twins;

use std::sync::LazyLock;

use serde_norway::Value;

use crate::envoy::clusters::{HTTP_OPTIONS, TYPED_OPTIONS};
use crate::envoy::message::Message;
use crate::envoy::text;

static PARTS: LazyLock<Value> = LazyLock::new(|| template(include_str!("parts.yaml"), &[]));

/// An internal listener, and the cluster that leads to it.
pub struct Hop {
    pub listener: Value,
    pub cluster: Value,
}

impl Hop {
    /// Both have this name. The listener's one filter is a connection manager like `manager`.
    fn new(name: &str, manager: Value) -> Self {
        let mut hop = Self {
            listener: part("listener", &[name.into()]),
            cluster: part("cluster", &[name.into()]),
        };
        extend(hop.manager(), manager);
        hop
    }

    pub fn network_filters(&mut self) -> &mut Vec<Value> {
        self.listener.list_mut("filter_chains")[0].list_mut("filters")
    }

    pub fn manager(&mut self) -> &mut Value {
        let last = self.network_filters().last_mut();
        last.expect("a hop has one").at_mut("typed_config")
    }

    /// The cluster's `HttpProtocolOptions`.
    pub fn options(&mut self) -> &mut Value {
        &mut self.cluster.at_mut(TYPED_OPTIONS)[HTTP_OPTIONS]
    }
}

/// An entry of `parts.yaml`, with these values filled in.
pub fn part(name: &str, values: &[Value]) -> Value {
    filled(&PARTS[name], values)
}

/// Our own YAML, with these values filled in.
pub fn template(yaml: &str, values: &[Value]) -> Value {
    filled(&text::parse(yaml).expect("a template is YAML"), values)
}

/// A copy with these values in place of its `$0`, `$1` and so on.
pub fn filled(template: &Value, values: &[Value]) -> Value {
    let value_of = |text: &str| values.get(text.strip_prefix('$')?.parse::<usize>().ok()?);
    match template {
        Value::String(text) => value_of(text).unwrap_or(template).clone(),
        Value::Sequence(items) => items.iter().map(|item| filled(item, values)).collect(),
        Value::Mapping(fields) => {
            let fields = fields
                .iter()
                .map(|(name, field)| (name.clone(), filled(field, values)));
            Value::Mapping(fields.collect())
        }
        scalar => scalar.clone(),
    }
}

/// Adds the fields of one mapping after those of another.
pub fn extend(message: &mut Value, more: Value) {
    if let (Value::Mapping(fields), Value::Mapping(more)) = (message, more) {
        fields.extend(more);
    }
}
