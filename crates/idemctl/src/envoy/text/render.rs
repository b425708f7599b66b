//! Values as YAML text, in the style of Envoy's own examples. A library would leave `yes`
//! without quotes, which Envoy reads as a boolean.

use serde_norway::Value;

use super::syntax::unquoted;
use crate::envoy::message::Message;

/// A collection that fits in this much is written in brackets.
const SHORT: usize = 72;

/// The lines of a mapping or of a list, with no indent and no last line break.
pub fn block(value: &Value) -> String {
    let lines: Vec<_> = match value {
        Value::Mapping(fields) => fields
            .iter()
            .map(|(key, value)| entry(key, value))
            .collect(),
        Value::Sequence(items) => items
            .iter()
            .map(|value| format!("- {}", indent(&item(value), 2)))
            .collect(),
        scalar => vec![flow(scalar)],
    };
    lines.join("\n")
}

pub fn entry(key: &Value, value: &Value) -> String {
    let key = flow(key);
    match value {
        Value::String(text) if is_literal(text) => {
            format!("{key}: |\n  {}", indent(text.trim_end(), 2))
        }
        _ if is_short(value) => format!("{key}: {}", flow(value)),
        Value::Sequence(_) => format!("{key}:\n{}", block(value)),
        _ => format!("{key}:\n  {}", indent(&block(value), 2)),
    }
}

/// What follows a list's dash.
pub fn item(value: &Value) -> String {
    match value {
        Value::Mapping(fields) if !fields.is_empty() => block(value),
        _ => flow(value),
    }
}

/// On one line.
pub fn flow(value: &Value) -> String {
    let join = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Mapping(fields) => {
            let fields = fields
                .iter()
                .map(|(key, value)| format!("{}: {}", flow(key), flow(value)));
            format!("{{{}}}", join(fields.collect()))
        }
        Value::Sequence(items) => format!("[{}]", join(items.iter().map(flow).collect())),
        Value::Tagged(tagged) => format!("{} {}", tagged.tag, flow(&tagged.value)),
        Value::String(text) if is_plain(text) => text.clone(),
        scalar => serde_json::to_string(scalar).unwrap_or_default(),
    }
}

/// Moves each line but the first to the right.
pub fn indent(text: &str, by: usize) -> String {
    text.replace('\n', &format!("\n{}", " ".repeat(by)))
}

fn is_short(value: &Value) -> bool {
    let fits = || value.descendants().nth(SHORT).is_none() && flow(value).len() <= SHORT;
    match value {
        Value::Mapping(fields) => !fields.contains_key("@type") && fits(),
        Value::Sequence(items) => !items.iter().any(Value::is_mapping) && fits(),
        _ => true,
    }
}

fn is_plain(text: &str) -> bool {
    let is_word = |letter: char| letter.is_ascii_alphanumeric() || "_./-".contains(letter);
    let starts_word = |letter: char| letter.is_ascii_alphabetic() || letter == '/';
    let seconds = text
        .strip_suffix('s')
        .and_then(|number| number.parse::<f64>().ok());
    text.chars().all(is_word)
        && (seconds.is_some() || text.starts_with(starts_word))
        && unquoted(&text.to_lowercase()).is_string()
}

fn is_literal(text: &str) -> bool {
    text.strip_suffix('\n')
        .is_some_and(|body| !body.is_empty() && body.trim() == body)
        && text
            .chars()
            .all(|letter| letter == '\n' || !letter.is_control())
}
