//! The origin: an internal listener through which the Wasm module sends keyed requests, so that
//! they outlive their clients. It treats a request as the public listener would have, but sends it
//! only once, and marks the reply with what became of it.

use idempotency_core::model::PROXY_CLUSTER_HEADER;
use serde_json::json;
use serde_norway::Value;

use super::{Hop, part, yaml};
use crate::envoy::clusters::{self, MAX_REQUESTS};
use crate::envoy::{Bootstrap, Message, TABLE, compare, mutations, routes};

/// The name of the first origin, and the start of every other's.
pub const ORIGIN: &str = "idempotency_origin";
pub const MARKER: &str = "idempotency_redirect_mark";
pub const SEND_ONCE: &str = "idempotency_send_once";
/// In the marker.
const MARKS: &str = "typed_config.mutations.response_mutations";
pub const MAPPERS: &str = "local_reply_config.mappers";
/// So long that each route's own timeout, which the origin applies, always comes first.
pub const FORWARD_TIMEOUT: &str = "24h";

/// Settings that still matter on the second pass. The public listener has applied the others.
const SHARED_SETTINGS: [&str; 5] = [
    "internal_address_config",
    "original_ip_detection_extensions",
    "scheme_header_transformation",
    "stream_idle_timeout",
    "xff_num_trusted_hops",
];

const HEADER_COUNT: &str = "common_http_protocol_options.max_headers_count";
const RESPONSE_KB: &str = "common_http_protocol_options.max_response_headers_kb";

/// The filter's `forward` setting.
pub fn forward(name: &str) -> serde_json::Value {
    json!({"cluster": name, "timeout": FORWARD_TIMEOUT})
}

/// The origin for the connection manager `public`, before it is given that one's routes.
pub fn write(name: &str, public: &Value, bootstrap: &Bootstrap) -> Hop {
    let mut hop = Hop::new(name, part!("origin"));
    let origin = hop.manager();
    make_room(origin, &[public], "max_request_headers_kb", 60);
    let filters = loop_guard(name, public).into_iter();
    let filters = filters.chain([part!("marker"), part!("send_once")]);
    origin.set("http_filters", filters.collect::<Value>());

    let services = bootstrap.services(public);
    let options = Vec::from_iter(services.iter().copied().map(clusters::http_options));
    make_room(hop.options(), &options, RESPONSE_KB, 80);
    // Such a service can end its stream after its last byte. The connection then looks free, and
    // its next request would wait for that end.
    if services.into_iter().any(clusters::speaks_http2) {
        hop.options().set(MAX_REQUESTS, 1);
    }
    hop
}

/// Gives it the routes and settings of `public`, and the filters that stand after ours there.
pub fn imitate(origin: &mut Value, public: &Value, later_filters: &[Value]) {
    for setting in SHARED_SETTINGS {
        origin.copy(setting, public);
    }
    // If nothing is appended to X-Forwarded-For, a client could name an internal address there.
    if public.flag("skip_xff_append") {
        origin.unset("internal_address_config");
    }
    if let Some((router, others)) = later_filters.split_last() {
        let filters = origin.list_mut("http_filters");
        let before_send_once = filters.len() - 1;
        filters.splice(before_send_once..before_send_once, others.iter().cloned());
        filters.push(router.clone());
    }
    keep_reply_format(origin, public);
    if public.has("rds") {
        origin.copy("rds", public);
    } else {
        origin.copy(TABLE, public);
        // Clients' copies are gone by now. Those that are left were added by filters.
        origin.at_mut(TABLE).unset("internal_only_headers");
    }
}

/// The hop adds headers, so it allows twice as many as any of `direct` does, and twice their size.
fn make_room(owner: &mut Value, direct: &[&Value], size: &str, default_kb: u64) {
    let twice = |field: &str, default: u64| {
        let allowed = direct.iter().filter_map(|direct| direct.number(field));
        allowed.fold(default, u64::max).saturating_mul(2)
    };
    // Envoy accepts no more than these.
    owner.set(HEADER_COUNT, twice(HEADER_COUNT, 100).min(u32::MAX.into()));
    owner.set(size, twice(size, default_kb).min(8192));
}

/// A client that names the origin in a `cluster_header` would go round it without end.
fn loop_guard(name: &str, public: &Value) -> Option<Value> {
    let headers = routes::cluster_headers(public.at(TABLE));
    // Envoy routes by a header's first line, but matches all its lines joined.
    let permission = "{header: {name: $header, string_match: {prefix: $name}}}";
    let names_origin = |header| yaml!(permission, header, name);
    let permissions: Vec<_> = headers.iter().map(names_origin).collect();
    (!headers.is_empty()).then(|| part!("loop_guard", permissions))
}

/// Only one mapper applies to a reply, so each of the user's has to add the marks too.
fn keep_reply_format(origin: &mut Value, public: &Value) {
    let marking = origin.list(MAPPERS)[0].clone();
    origin.unset("local_reply_config");
    origin.copy("local_reply_config", public);
    let mappers = origin.list_mut(MAPPERS);
    for mapper in mappers.iter_mut() {
        let added = mapper.list_mut("headers_to_add");
        added.extend_from_slice(marking.list("headers_to_add"));
    }
    mappers.push(marking);
}

/// Gives an origin that is there the filters of a new one, and keeps the user's own.
pub fn complete(origin: &mut Value) {
    let (marker, send_once) = (part!("marker"), part!("send_once"));
    let filters = origin.list_mut("http_filters");
    let is_send_once = |filter: &Value| {
        filter["name"] == SEND_ONCE || compare::missing(&send_once, filter, &["name"]).is_empty()
    };
    if !filters.iter().any(is_send_once) {
        filters.insert(filters.len().saturating_sub(1), send_once);
    }
    match filters.iter_mut().find(|filter| filter["name"] == MARKER) {
        Some(present) if compare::missing(&marker, present, &[]).is_empty() => {}
        Some(present) => *present = marker,
        None => filters.insert(0, marker),
    }
}

/// Whether an origin, or its listener, marks replies with their cluster.
pub fn marks_cluster(origin: &Value) -> bool {
    let mut headers = origin.below("append.header.key");
    headers.any(|header| header == PROXY_CLUSTER_HEADER)
}

/// Takes the mark in this header out of an origin, and the marker too if it has no other.
pub fn remove_mark(origin: &mut Value, header: &str) {
    origin.list_mut("http_filters").retain_mut(|filter| {
        if filter["name"] != MARKER {
            return true;
        }
        filter
            .list_mut(MARKS)
            .retain(|mark| !mutations::touches(mark, header));
        !filter.list(MARKS).is_empty()
    });
}
