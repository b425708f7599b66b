//! Makes an origin treat a request as the public listener would have, but send it only once.

use std::collections::BTreeSet;

use idempotency_core::model::PROXY_CLUSTER_HEADER;
use serde_json::json;
use serde_norway::Value;

use super::parts::{self, Hop};
use crate::envoy::message::Message;
use crate::envoy::routes;
use crate::envoy::{self, HTTP_OPTIONS, limits, mutations};

/// So long that each route's own timeout, which the origin applies, always comes first.
pub const FORWARD_TIMEOUT: &str = "24h";
const SEND_ONCE: &str = "idempotency_send_once";
const MARKER: &str = "idempotency_redirect_mark";
const MARKS: &str = "typed_config.mutations.response_mutations";

/// Settings that still matter on the second pass. The public listener has applied the others.
const SHARED_SETTINGS: [&str; 4] = [
    "original_ip_detection_extensions",
    "scheme_header_transformation",
    "stream_idle_timeout",
    "xff_num_trusted_hops",
];

/// `place` is where the filter stands among the public listener's.
pub fn imitate(origin: &mut Value, public: &Value, place: usize) {
    for setting in SHARED_SETTINGS
        .into_iter()
        .filter(|setting| public.has(setting))
    {
        origin.set(setting, public.at(setting).clone());
    }
    // If nothing is appended to X-Forwarded-For, a client could name an internal address there.
    if public.has("internal_address_config") && !public.flag("skip_xff_append") {
        origin.set(
            "internal_address_config",
            public.at("internal_address_config").clone(),
        );
    }
    origin.set("generate_request_id", false);
    origin.set("forward_client_cert_details", "ALWAYS_FORWARD_ONLY");
    origin.set("server_header_transformation", "PASS_THROUGH");
    let filters = origin.list_mut("http_filters");
    filters.pop();
    let send_once = filters
        .pop()
        .expect("the shipped origin has it before its router");
    filters.extend_from_slice(&public.list("http_filters")[place..]);
    filters.insert(filters.len() - 1, send_once);
    keep_reply_format(origin, public);
    if public.has("rds") {
        origin.unset("route_config");
        origin.set("rds", public.at("rds").clone());
    } else {
        origin.set("route_config", public.at("route_config").clone());
        // Clients' copies are gone by now. Those that are left were added by filters.
        origin.at_mut("route_config").unset("internal_only_headers");
    }
}

/// Gives an origin that is there the marks and the one attempt of the `shipped` one.
pub fn complete(origin: &mut Value, shipped: &Value) {
    let is_named = |filter: &Value, name: &str| filter.text("name") == name;
    let shipped = |name| {
        let mut filters = shipped.list("http_filters").iter();
        let filter = filters.find(|filter| is_named(filter, name));
        filter.expect("the shipped origin has it").clone()
    };
    let (sends_once, marker) = (routes::sends_once(origin), shipped(MARKER));
    let filters = origin.list_mut("http_filters");
    if !sends_once && !filters.iter().any(|filter| is_named(filter, SEND_ONCE)) {
        filters.insert(filters.len().saturating_sub(1), shipped(SEND_ONCE));
    }
    let Some(present) = filters.iter_mut().find(|filter| is_named(filter, MARKER)) else {
        return filters.insert(0, marker);
    };
    for mark in marker.list(MARKS) {
        if !writes(present, mark.text("append.header.key")) {
            present.list_mut(MARKS).push(mark.clone());
        }
    }
}

/// Whether this part of a config has a filter that marks replies with their cluster.
pub fn marks_cluster(part: &Value) -> bool {
    let mut parts = part.descendants().into_iter();
    parts.any(|filter| writes(filter, PROXY_CLUSTER_HEADER))
}

pub fn remove_cluster_mark(origin: &mut Value) {
    let filters = origin.list_mut("http_filters").iter_mut();
    for marker in filters.filter(|filter| filter.text("name") == MARKER) {
        (marker.list_mut(MARKS)).retain(|mark| !mutations::touches(mark, PROXY_CLUSTER_HEADER));
    }
}

fn writes(filter: &Value, header: &str) -> bool {
    let mut marks = filter.list(MARKS).iter();
    marks.any(|mark| mutations::adds(mark.at("append"), header))
}

/// A client that names the origin in a `cluster_header` would go round it without end.
pub fn refuse_loops(origin: &mut Value, public: &Value, name: &str) {
    let parts = public.at("route_config").descendants().into_iter();
    let headers: BTreeSet<_> = parts.flat_map(routes::cluster_headers).collect();
    // Envoy routes by a header's first line, but matches all its lines joined.
    let names_origin = |it| json!({"header": {"name": it, "string_match": {"prefix": name}}});
    let permissions: Vec<_> = headers.into_iter().map(names_origin).collect();
    if permissions.is_empty() {
        return;
    }
    let policy = json!({"permissions": permissions, "principals": [{"any": true}]});
    let guard = json!({"name": "idempotency_loop_guard", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC",
        "rules": {"action": "DENY", "policies": {"loop": policy}},
    }});
    let guard = serde_norway::to_value(guard).expect("JSON is YAML");
    origin.list_mut("http_filters").insert(0, guard);
}

/// Lets every message through the hop that would have passed without it.
pub fn make_room(hop: &mut Hop, bootstrap: &Value, public: &Value) {
    let origin = parts::network_filters(&mut hop.listener)[0].at_mut("typed_config");
    for (limit, direct) in limits::of_requests(public) {
        origin.set(limit.field, limit.with_headroom(direct));
    }
    let options = &mut hop.cluster.at_mut("typed_extension_protocol_options")[HTTP_OPTIONS];
    for (limit, direct) in limits::of_responses(bootstrap, public) {
        options.set(limit.field, limit.with_headroom(direct));
    }
    if envoy::has_http2_service(bootstrap, public) {
        options.set(limits::MAX_REQUESTS, 1);
    }
}

/// Only one mapper applies to a reply, so each of the user's has to add the marks too.
fn keep_reply_format(origin: &mut Value, public: &Value) {
    let marking = origin.list("local_reply_config.mappers")[0].clone();
    let mut replies = public.at("local_reply_config").clone();
    let mappers = replies.list_mut("mappers");
    for mapper in mappers.iter_mut() {
        mapper
            .list_mut("headers_to_add")
            .extend_from_slice(marking.list("headers_to_add"));
    }
    mappers.push(marking);
    origin.set("local_reply_config", replies);
}
