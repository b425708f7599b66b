//! Envoy's `HeaderMutation`s, each of which adds or removes a header.

use regex_lite::RegexBuilder;
use serde_norway::Value;

use super::message::Message;

/// Those that a connection manager applies before it routes.
pub fn early(manager: &Value) -> impl Iterator<Item = &Value> {
    let extensions = manager.list("early_header_mutation_extensions").iter();
    extensions.flat_map(|extension| extension.list("typed_config.mutations"))
}

/// Those of requests at or below `owner`, in filters and in their settings for a route.
pub fn of_requests(owner: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["request_mutations", "request_headers_mutations"];
    owner
        .descendants()
        .flat_map(move |part| lists.into_iter().flat_map(|list| part.list(list)))
}

/// Whether an entry of a list such as `headers_to_add` is for this header.
pub fn adds(entry: &Value, header: &str) -> bool {
    entry.text("header.key").eq_ignore_ascii_case(header)
}

pub fn removes(mutation: &Value, header: &str) -> bool {
    mutation.text("remove").eq_ignore_ascii_case(header)
        || (mutation.has("remove_on_match")
            && may_match(mutation.at("remove_on_match.key_matcher"), header))
}

pub fn touches(mutation: &Value, header: &str) -> bool {
    removes(mutation, header) || adds(mutation.at("append"), header)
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
