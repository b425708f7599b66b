//! Envoy's `HeaderMutation`s, each of which adds or removes a header.

use regex_lite::RegexBuilder;
use serde_norway::Value;

use super::message::{self, Message};

/// Those that a connection manager applies before it routes.
pub fn early(manager: &Value) -> impl Iterator<Item = &Value> {
    manager.each("early_header_mutation_extensions.typed_config.mutations")
}

/// Those of requests at or below `owner`, in filters and in their settings for a route.
pub fn of_requests(owner: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["request_mutations", "request_headers_mutations"];
    let lists = lists.into_iter().flat_map(|list| owner.below(list));
    lists.flat_map(message::items)
}

pub fn removes(mutation: &Value, header: &str) -> bool {
    mutation.text("remove").eq_ignore_ascii_case(header)
        || (mutation.has("remove_on_match")
            && may_match(mutation.at("remove_on_match.key_matcher"), header))
}

pub fn touches(mutation: &Value, header: &str) -> bool {
    let added = mutation.text("append.header.key");
    added.eq_ignore_ascii_case(header) || removes(mutation, header)
}

/// True also for a `StringMatcher` that cannot be judged here.
fn may_match(matcher: &Value, name: &str) -> bool {
    let name = name.to_lowercase();
    let given = |field| matcher.at(field).as_str().map(str::to_lowercase);
    if let Some(exact) = given("exact") {
        name == exact
    } else if let Some(prefix) = given("prefix") {
        name.starts_with(&prefix)
    } else if let Some(suffix) = given("suffix") {
        name.ends_with(&suffix)
    } else if let Some(part) = given("contains") {
        name.contains(&part)
    } else if let Some(regex) = matcher.at("safe_regex.regex").as_str() {
        let whole = RegexBuilder::new(&format!("^(?:{regex})$")).build();
        whole.map_or(true, |whole| whole.is_match(&name))
    } else {
        true
    }
}
