//! The origin: an internal listener through which the Wasm module sends keyed requests, so that
//! they outlive their clients. It treats a request as the public listener would have, but sends it
//! only once, and marks the reply with what became of it.

use std::collections::BTreeSet;

use idempotency_core::model::PROXY_CLUSTER_HEADER;
use serde_json::json;
use serde_norway::Value;

use super::{Hop, part, template};
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::clusters::{self, MAX_REQUESTS};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, TABLE};
use crate::envoy::{compare, mutations};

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

/// A limit on headers: its field, its default, and the most that Envoy accepts.
type Limit = (&'static str, u64, u64);

const COUNT: Limit = (
    "common_http_protocol_options.max_headers_count",
    100,
    u32::MAX as u64,
);
const REQUEST_KB: Limit = ("max_request_headers_kb", 60, 8192);
const RESPONSE_KB: Limit = (
    "common_http_protocol_options.max_response_headers_kb",
    80,
    8192,
);

/// The filter's `forward` setting.
pub fn forward(name: &str) -> serde_json::Value {
    json!({"cluster": name, "timeout": FORWARD_TIMEOUT})
}

/// The origin for the connection manager `public`, before it is given that one's routes.
pub fn write(name: &str, public: &Value, bootstrap: &Bootstrap) -> Hop {
    let mut hop = Hop::new(name, part("origin", &[]));
    let origin = hop.manager();
    make_room(origin, [COUNT, REQUEST_KB], &[public]);
    let filters = loop_guard(name, public).into_iter();
    let filters = filters.chain(["marker", "send_once"].map(|name| part(name, &[])));
    origin.set("http_filters", filters.collect::<Value>());

    let services = bootstrap.services(public);
    let of_services: Vec<_> = services
        .iter()
        .map(|service| clusters::http_options(service))
        .collect();
    make_room(hop.options(), [COUNT, RESPONSE_KB], &of_services);
    // Such a service can end its stream after its last byte. The connection then looks free, and
    // its next request would wait for that end.
    if services.into_iter().any(clusters::speaks_http2) {
        hop.options().set(MAX_REQUESTS, 1);
    }
    hop
}

/// Gives it the routes and settings of `public`, and the filters that stand after ours there.
pub fn imitate(origin: &mut Value, public: &Value, later_filters: &[Value]) {
    for setting in SHARED_SETTINGS
        .into_iter()
        .filter(|setting| public.has(setting))
    {
        origin.set(setting, public.at(setting).clone());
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
        origin.set("rds", public.at("rds").clone());
    } else {
        origin.set(TABLE, public.at(TABLE).clone());
        // Clients' copies are gone by now. Those that are left were added by filters.
        origin.at_mut(TABLE).unset("internal_only_headers");
    }
}

/// The hop adds headers, so it allows twice what any of `direct` does.
fn make_room(owner: &mut Value, limits: [Limit; 2], direct: &[&Value]) {
    for (field, default, most) in limits {
        let allowed = direct.iter().filter_map(|direct| direct.number(field));
        owner.set(
            field,
            allowed.fold(default, u64::max).saturating_mul(2).min(most),
        );
    }
}

/// A client that names the origin in a `cluster_header` would go round it without end.
fn loop_guard(name: &str, public: &Value) -> Option<Value> {
    let parts = public.at(TABLE).descendants();
    let headers: BTreeSet<_> = parts.flat_map(routes::cluster_headers).collect();
    // Envoy routes by a header's first line, but matches all its lines joined.
    let names_origin = |&header: &&str| {
        let permission = "{header: {name: $0, string_match: {prefix: $1}}}";
        template(permission, &[header.into(), name.into()])
    };
    (!headers.is_empty()).then(|| part("loop_guard", &[headers.iter().map(names_origin).collect()]))
}

/// Only one mapper applies to a reply, so each of the user's has to add the marks too.
fn keep_reply_format(origin: &mut Value, public: &Value) {
    let marking = origin.list(MAPPERS)[0].clone();
    origin.set(
        "local_reply_config",
        public.at("local_reply_config").clone(),
    );
    let mappers = origin.list_mut(MAPPERS);
    for mapper in mappers.iter_mut() {
        let added = mapper.list_mut("headers_to_add");
        added.extend_from_slice(marking.list("headers_to_add"));
    }
    mappers.push(marking);
}

/// Gives an origin that is there the filters of a new one, and keeps the user's own.
pub fn complete(origin: &mut Value) {
    let (marker, send_once) = (part("marker", &[]), part("send_once", &[]));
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
    let mut marks = origin.descendants().flat_map(|filter| filter.list(MARKS));
    marks.any(|mark| mutations::touches(mark, PROXY_CLUSTER_HEADER))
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
