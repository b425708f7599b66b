//! Turns the head of Envoy's local reply into exactly the one that the core asked for.

use idempotency_core::model::Response;

use super::abi::{self, MapType};

/// False if the reply cannot be sent. `end` says that Envoy's own has no body.
pub fn set_head(response: &Response, end: bool) -> bool {
    // No body can follow if a `local_reply_config` removed the placeholder.
    if end && !response.body.is_empty() {
        return false;
    }
    let mut digits = itoa::Buffer::new();
    let status = (&b":status"[..], digits.format(response.status).as_bytes());
    abi::set_headers(
        MapType::HttpResponseHeaders,
        [status].into_iter().chain(response.headers.iter()),
    )
}

/// Keeps what Envoy has added to its reply, such as a route's `response_headers_to_add`.
pub fn add_route_headers(response: &mut Response) {
    let mut added = abi::headers(MapType::HttpResponseHeaders).unwrap_or_default();
    added.retain(|name| {
        // These describe the placeholder.
        !matches!(
            name,
            b":status" | b"content-length" | b"content-type" | b"content-encoding"
        ) && response.headers.iter().all(|own| own.0 != name)
    });
    (added.iter()).for_each(|(name, value)| response.headers.push(name, value));
}
