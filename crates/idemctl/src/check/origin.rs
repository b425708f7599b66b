//! Compares an origin with the one that `add` would write, apart from its routes.
//!
//! Its marks are the proof that nothing was sent, so a gap in them frees the key of an operation
//! that ran. An origin may still lack a mark or a filter that none of its routes needs.

use idempotency_core::config::Policy;
use idempotency_core::model::{PROXY_CLUSTER_HEADER, PROXY_REDIRECTS_HEADER};
use serde_norway::Value;

use super::finding::Findings;
use super::finding::Severity::{Error, Warning};
use super::generated::{self, GeneratedPart};
use super::site::RoutePolicies;
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::clusters::{self, MAX_DURATION};
use crate::envoy::compare::{self, Difference};
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, Route, TABLE};
use crate::envoy::xds::ASSUMED;
use crate::envoy::{mutations, retries};
use crate::settings::Settings;
use crate::wiring::origin::{self, MAPPERS, MARKER, SEND_ONCE};

pub const CODE: &str = "origin-differs";
const MARK_PREFIX: &str = "idempotency-proxy-";
const FREES_KEY: &str = "a request that ran could pass for one that did not, and run again";
const CLOSES: &str =
    "it can close a connection just as a request is written, which leaves that outcome unknown";

const ORIGIN: GeneratedPart = GeneratedPart {
    code: CODE,
    rewrite: "delete the origin's listener and cluster, and run `idemctl add --update`",
    effects: &[
        (
            MAPPERS,
            Error,
            "a failure of Envoy's could pass for the service's answer",
        ),
        (MARKER, Error, FREES_KEY),
        (
            SEND_ONCE,
            Error,
            "a route's retry policy can send a keyed request twice",
        ),
        (
            "loop_guard",
            Warning,
            "a request that names the origin in a cluster_header goes round it",
        ),
        (
            "http2",
            Error,
            "one malformed message leaves other callers' outcomes unknown",
        ),
        (
            "headers_",
            Warning,
            "a message near the header limit can fail only with a key",
        ),
        ("idle_timeout", Warning, CLOSES),
        (MAX_DURATION, Warning, CLOSES),
        (
            "max_requests",
            Warning,
            "an HTTP/2 service that ends its stream late can stall the next keyed request",
        ),
        ("", Error, "keyed requests may fail"),
    ],
};

/// These name a part, or change only what a service or a log sees.
const FREE_FIELDS: [&str; 6] = [
    "explicit_http_config",
    "forward_client_cert_details",
    "generate_request_id",
    "name",
    "server_header_transformation",
    "stat_prefix",
];

/// The connection manager behind a cluster that `forward` names.
pub struct Origin<'a> {
    pub cluster: &'a Value,
    pub manager: &'a Value,
    /// Each with only the policies that forward to it.
    pub routes: Vec<(Route<'a>, Vec<&'a Policy>)>,
}

impl<'a> Origin<'a> {
    pub fn new(cluster: &'a Value, manager: &'a Value, settings: &'a Settings) -> Self {
        let mut routes = settings.for_routes(manager);
        routes.retain_mut(|(route, policies)| {
            policies.retain(|policy| forwards_to(policy, cluster));
            !policies.is_empty() && !route.is_for_calls()
        });
        Self {
            cluster,
            manager,
            routes,
        }
    }
}

fn forwards_to(policy: &Policy, cluster: &Value) -> bool {
    let forward = policy.forward.as_ref();
    forward.is_some_and(|forward| *forward.cluster == *cluster.text("name"))
}

/// For the origins that Kubernetes resources add. Their public listeners are the control plane's.
pub fn check_added(added: &Bootstrap, settings: &Settings, findings: &mut Findings) {
    for name in &settings.origins {
        if let Some((cluster, listener)) = added.cluster(name).zip(added.listener_behind(name)) {
            findings.place = listeners::label(listener);
            for manager in listener.find_all(MANAGER) {
                let origin = Origin::new(cluster, manager, settings);
                check(added, settings, &Value::Null, &origin, findings);
            }
        }
    }
}

/// `public` is the connection manager whose filter forwards to it.
pub fn check<'a>(
    bootstrap: &Bootstrap<'a>,
    settings: &Settings,
    public: &Value,
    origin: &Origin<'a>,
    findings: &mut Findings,
) {
    let name = origin.cluster.text("name");
    let mut written = origin::write(name, public, bootstrap);
    meddling(bootstrap, written.manager(), origin.manager, findings);
    let found = in_effect(origin.manager);
    remove_unneeded(written.manager(), bootstrap, origin);
    mark_own_mappers(written.manager(), &found);
    let mut differences = compare::missing(written.manager(), &found, &FREE_FIELDS);
    if found
        .duration(MAX_DURATION)
        .is_some_and(|duration| !duration.is_zero())
    {
        differences.push(Difference::new(
            MAX_DURATION,
            &Value::Null,
            found.at(MAX_DURATION),
        ));
    }
    ORIGIN.report("the origin", differences, findings);

    if !origin.cluster.has(ASSUMED) {
        let mut differences = generated::http2(origin.cluster);
        let options = clusters::http_options(origin.cluster);
        differences.extend(compare::missing(written.options(), options, &FREE_FIELDS));
        ORIGIN.report(&format!("cluster {name}"), differences, findings);
    }
    let asks = |policy: &Policy| policy.lookup.is_some() && forwards_to(policy, origin.cluster);
    if !origin.manager.has(TABLE) && settings.active().any(asks) && !origin::marks_cluster(&found) {
        findings.warn(
            "not-checked",
            format!("a route may have several clusters, and no {PROXY_CLUSTER_HEADER} says which had the run, so {FREES_KEY}"),
            "run `idemctl add --update`",
        );
    }
}

/// Takes out of a `written` origin what this one's routes have no use for.
fn remove_unneeded<'a>(written: &mut Value, bootstrap: &Bootstrap<'a>, origin: &Origin<'a>) {
    let mut keyed = routes::keyed(origin.manager);
    if routes::discovery(origin.manager).is_none() && !keyed.any(|route| route.follows_redirects())
    {
        origin::remove_mark(written, PROXY_REDIRECTS_HEADER);
    }
    if !asks_one_of_several_clusters(&origin.routes) {
        origin::remove_mark(written, PROXY_CLUSTER_HEADER);
    }
    let mut conditions = origin
        .routes
        .iter()
        .flat_map(|(route, _)| retries::all(bootstrap, route));
    if routes::are_all_seen(origin.manager)
        && conditions.all(|condition| retries::is_safe(&condition))
    {
        written
            .list_mut("http_filters")
            .retain(|filter| filter["name"] != SEND_ONCE);
    }
}

/// The origin picks among a route's clusters anew. Unless it says which, the record has the public
/// listener's pick, whose lookup never saw the run.
fn asks_one_of_several_clusters(routes: &RoutePolicies) -> bool {
    routes.iter().any(|(route, policies)| {
        let action = route.config.at("route");
        let has_several = action.list("weighted_clusters.clusters").len() > 1
            || action.has("cluster_specifier_plugin")
            || action.has("inline_cluster_specifier_plugin");
        has_several && policies.iter().any(|policy| policy.lookup.is_some())
    })
}

/// An origin without its routes, and without what does not apply to every request or reply.
fn in_effect(origin: &Value) -> Value {
    let overrides = origin
        .at(TABLE)
        .descendants()
        .map(|part| part.at("typed_per_filter_config"));
    let overrides: Vec<_> = overrides.filter(|by_filter| !by_filter.is_null()).collect();
    let mut origin = origin.clone();
    origin.unset(TABLE);
    origin.list_mut("http_filters").retain(|filter| {
        let is_overridden = |by_filter: &&Value| by_filter.get(filter.text("name")).is_some();
        !filter.flag("disabled") && !overrides.iter().any(is_overridden)
    });
    // Only the first mapper that matches a reply is applied.
    let mappers = origin.list_mut(MAPPERS);
    if let Some(last) = mappers
        .iter()
        .position(|mapper| takes_every_reply(mapper.at("filter")))
    {
        mappers.truncate(last + 1);
    }
    for mapper in mappers {
        let adds = |entry: &Value| entry.variant("append_action") != "OVERWRITE_IF_EXISTS";
        mapper.list_mut("headers_to_add").retain(adds);
    }
    origin
}

fn takes_every_reply(filter: &Value) -> bool {
    let status = filter.at("status_code_filter.comparison");
    filter.has("not_health_check_filter")
        || (status.variant("op") == "GE"
            && status.number("value.default_value").unwrap_or(0) <= 200)
        || filter
            .list("or_filter.filters")
            .iter()
            .any(takes_every_reply)
}

/// Gives a `written` origin a mapper with the marks for each that is `found`, as `add` would.
fn mark_own_mappers(written: &mut Value, found: &Value) {
    let mappers = written.list_mut(MAPPERS);
    let marking = mappers.remove(0);
    for own in found.list(MAPPERS) {
        mappers
            .push_mut(marking.clone())
            .set("filter", own.at("filter").clone());
    }
    if !mappers
        .iter()
        .any(|mapper| takes_every_reply(mapper.at("filter")))
    {
        mappers.push(marking);
    }
}

/// Anything that `add` does not write and that changes the marks, or gets round them.
fn meddling(bootstrap: &Bootstrap, written: &Value, origin: &Value, findings: &mut Findings) {
    // This filter starts the stream anew without counting a redirect.
    if origin.contains_type(".redirect_policy.v3.RedirectPolicy") {
        let problem =
            format!("custom_response redirects in a way that no mark shows, so {FREES_KEY}");
        findings.error(CODE, problem, "remove its RedirectPolicy from the origin");
    }
    let (mut marks, mut proper) = (Vec::new(), Vec::new());
    for field in [MAPPERS, "http_filters"] {
        let headers = written
            .at(field)
            .descendants()
            .map(|entry| entry.at("header"));
        for mark in headers.filter(|header| header.text("key").starts_with(MARK_PREFIX)) {
            let copies = origin
                .at(field)
                .descendants()
                .filter(|header| compare::same(mark, header));
            proper.extend(copies.map(|header| header.at("key")));
            marks.push(mark.text("key"));
        }
    }
    let meddles = |part: &&Value| {
        let text = part.as_str().unwrap_or_default().to_lowercase();
        // An access log may read a mark.
        let names_mark = text
            .replace(&format!("%resp({MARK_PREFIX}"), "")
            .contains(MARK_PREFIX);
        let removes_mark =
            |mutation: &Value| marks.iter().any(|mark| mutations::removes(mutation, mark));
        (names_mark && !proper.iter().any(|key| std::ptr::eq(*key, *part)))
            || part.list("response_mutations").iter().any(removes_mark)
    };
    let owners = [origin].into_iter().chain(bootstrap.services(origin));
    if let Some(part) = owners.flat_map(Value::descendants).find(meddles) {
        findings.error(
            CODE,
            format!(
                "{} adds or removes a mark, so {FREES_KEY}",
                generated::show(part)
            ),
            format!("leave the headers {MARK_PREFIX}* to {MAPPERS} and {MARKER}"),
        );
    }
}
