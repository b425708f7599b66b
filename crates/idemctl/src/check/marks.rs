//! The headers by which an origin tells the filter what became of a request. They are the proof
//! that nothing was sent, so a gap in them frees the key of an operation that ran.

use idempotency_core::config::Policy;
use serde_norway::Value;

use super::Findings;
use crate::envoy::message::Message;
use crate::envoy::routes::Route;
use crate::envoy::{mutations, routes};
use crate::settings::Settings;

const PREFIX: &str = "idempotency-proxy-";
const REPLY_MARKS: [Mark; 2] = [
    ("idempotency-proxy-flags", "%RESPONSE_FLAGS%"),
    (
        "idempotency-proxy-attempts",
        "%UPSTREAM_REQUEST_ATTEMPT_COUNT%",
    ),
];
const REDIRECT_MARK: Mark = (
    "idempotency-proxy-redirects",
    "%FILTER_STATE(num_internal_redirects:PLAIN)%",
);
const CLUSTER_MARK: Mark = ("idempotency-proxy-cluster", "%UPSTREAM_CLUSTER_RAW%");
/// Those that a filter writes.
const FILTER_MARKS: [Mark; 2] = [REDIRECT_MARK, CLUSTER_MARK];

/// A header and its value.
type Mark = (&'static str, &'static str);

/// `origin` is a connection manager, and `services` are the clusters that it routes to.
pub fn check(origin: &Value, services: &[&Value], found: &mut Findings) {
    local_replies(origin, found);
    redirects(origin, found);
    meddling(origin, services, found);
}

fn writes(entry: &Value, (header, value): Mark) -> bool {
    mutations::adds(entry, header)
        && entry.text("header.value") == value
        && entry.text("append_action") != "OVERWRITE_IF_EXISTS"
}

fn local_replies(origin: &Value, found: &mut Findings) {
    let has_marks = |mapper: &Value| {
        let added = mapper.list("headers_to_add");
        (REPLY_MARKS.iter()).all(|mark| added.iter().any(|entry| writes(entry, *mark)))
    };
    // Only the first mapper that matches a reply is applied.
    let mappers = origin.list("local_reply_config.mappers");
    let catch_all = mappers
        .iter()
        .position(|mapper| matches_every_reply(mapper.at("filter")));
    if !catch_all.is_some_and(|last| mappers[..=last].iter().all(has_marks)) {
        let marks = REPLY_MARKS
            .map(|(key, value)| format!("`{key}: {value}`"))
            .join(" and ");
        found.error(
            "origin-lacks-mapper",
            "Envoy's own failures are not all marked, so one could pass for the service's answer",
            format!(
                "start local_reply_config.mappers with `filter: {{not_health_check_filter: {{}}}}`, \
                 adding the headers {marks}"
            ),
        );
    }
}

fn matches_every_reply(filter: &Value) -> bool {
    let status = filter.at("status_code_filter.comparison");
    filter.has("not_health_check_filter")
        || (status.text("op") == "GE" && status.number("value.default_value").unwrap_or(0) <= 200)
        || filter
            .list("or_filter.filters")
            .iter()
            .any(matches_every_reply)
}

fn redirects(origin: &Value, found: &mut Findings) {
    const CODE: &str = "origin-lacks-redirect-mark";
    const EFFECT: &str =
        "so a failure at the redirect's target frees the key of a request that ran";
    // This filter starts the stream anew without counting a redirect.
    if !origin
        .find_all(".redirect_policy.v3.RedirectPolicy")
        .is_empty()
    {
        found.error(
            "origin-hides-redirect",
            format!("custom_response redirects in a way that no mark shows, {EFFECT}"),
            "remove its RedirectPolicy from the origin",
        );
    }
    if has_mark(origin, REDIRECT_MARK) {
        return;
    }
    let fix = "copy the filter idempotency_redirect_mark from the origin in envoy/redis.yaml, and \
               let no route switch it off";
    let keyed = routes::keyed(origin.at("route_config"));
    if let Some(route) = keyed.iter().find(|route| route.follows_redirects()) {
        let problem = format!("{} follows redirects unmarked, {EFFECT}", route.label());
        found.error(CODE, problem, fix);
    } else if let Some(source) = routes::discovery(origin) {
        let problem = format!("a route from {source} could follow redirects unmarked, {EFFECT}");
        found.error(CODE, problem, fix);
    }
}

/// The origin behind the cluster `name` picks among a route's clusters anew. Unless it says which,
/// the record has the public listener's pick, whose lookup never saw the run.
pub fn cluster(origin: &Value, name: &str, settings: &Settings, found: &mut Findings) {
    const EFFECT: &str = "so the wrong service could be believed that a request did not run";
    let asks = |policy: &Policy| {
        policy.lookup.is_some() && (policy.forward.as_ref()).is_some_and(|to| *to.cluster == *name)
    };
    if has_mark(origin, CLUSTER_MARK) || !settings.active().any(asks) {
        return;
    }
    let fix = "run `idemctl add --update`, or copy the filter idempotency_redirect_mark from the \
               origin in envoy/redis.yaml; let no route switch it off";
    let is_exposed = |route: &&Route| {
        let plugins = [
            "cluster_specifier_plugin",
            "inline_cluster_specifier_plugin",
        ];
        let action = route.config.at("route");
        (action.list("weighted_clusters.clusters").len() > 1
            || plugins.iter().any(|field| action.has(field)))
            && settings.for_route(route).into_iter().any(asks)
    };
    if let Some(route) = routes::keyed(origin.at("route_config"))
        .iter()
        .find(is_exposed)
    {
        let problem = format!(
            "{} has several clusters and no mark says which, {EFFECT}",
            route.label()
        );
        found.error("origin-lacks-cluster-mark", problem, fix);
    } else if !origin.has("route_config") {
        let problem = format!("a route may have several clusters and no mark says which, {EFFECT}");
        found.warn("not-checked", problem, fix);
    }
}

fn has_mark(origin: &Value, mark: Mark) -> bool {
    let parts = origin.at("route_config").descendants();
    origin.list("http_filters").iter().any(|filter| {
        let switches_off = |part: &&Value| {
            let settings = part.at("typed_per_filter_config").get(filter.text("name"));
            settings.is_some_and(|settings| settings.flag("disabled"))
        };
        let marks = |mutation: &Value| {
            let entry = mutation.at("append");
            writes(entry, mark) && entry.text("append_action") == mutations::OVERWRITE
        };
        let mutations = filter.list("typed_config.mutations.response_mutations");
        mutations.iter().any(marks) && !filter.flag("disabled") && !parts.iter().any(switches_off)
    })
}

/// Anything else that names a mark: a route's header edits, a mutation, a Lua script.
fn meddling(origin: &Value, services: &[&Value], found: &mut Findings) {
    let mappers = origin.list("local_reply_config.mappers").iter();
    let of_replies = mappers.flat_map(|mapper| mapper.list("headers_to_add"));
    let filters = origin.list("http_filters").iter();
    let of_filters = filters.flat_map(|it| it.list("typed_config.mutations.response_mutations"));
    let of_filters = (of_filters.map(|mutation| mutation.at("append")))
        .filter(|entry| FILTER_MARKS.iter().any(|mark| writes(entry, *mark)));
    let proper: Vec<_> = of_replies
        .filter(|entry| REPLY_MARKS.iter().any(|mark| writes(entry, *mark)))
        .chain(of_filters)
        .map(|entry| entry.at("header.key"))
        .collect();
    let names_mark = |part: &Value| {
        let text = part.as_str().unwrap_or_default().to_lowercase();
        // An access log may read a mark.
        let uses = text.matches(PREFIX).count() > text.matches(&format!("%resp({PREFIX}")).count();
        uses && !proper.iter().any(|key| std::ptr::eq(*key, part))
    };
    let removes_mark = |mutation: &Value| {
        let mut marks = REPLY_MARKS.iter().chain(&FILTER_MARKS);
        marks.any(|(header, _)| mutations::removes(mutation, header))
    };
    let owners = [origin].into_iter().chain(services.iter().copied());
    if owners
        .flat_map(Value::descendants)
        .any(|part| names_mark(part) || part.list("response_mutations").iter().any(removes_mark))
    {
        found.error(
            "origin-alters-marks",
            format!(
                "something adds or removes an {PREFIX}* header, so a request that ran could pass \
                 for one that was never sent"
            ),
            "leave those headers to local_reply_config and idempotency_redirect_mark",
        );
    }
}
