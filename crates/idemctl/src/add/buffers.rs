//! Fits the Wasm module to Envoy's buffer limit. That limit is never raised, since requests without
//! a key share it.

use idempotency_core::config::DEFAULT_REQUEST_SIZE;
use serde_norway::Value;

use super::settings::Object;
use crate::envoy::listeners::{BUFFER_LIMIT, DEFAULT_BUFFER_LIMIT};
use crate::envoy::{Message, routes};

/// The least that Envoy will buffer of a keyed request on these routes.
pub fn limit(listener: &Value, manager: &Value) -> u64 {
    let of_listener = listener
        .number(BUFFER_LIMIT)
        .unwrap_or(DEFAULT_BUFFER_LIMIT);
    let of_routes = routes::keyed(manager).map(|route| route.buffer_limit().unwrap_or(of_listener));
    of_routes.min().unwrap_or(of_listener)
}

/// Tells the filter of the limit, which an inline request must fit. Returns a note for the user.
pub fn fit(settings: &mut Object, is_inline: bool, limit: u64) -> Option<String> {
    let (name, default) = match is_inline {
        true => ("max_request_size", DEFAULT_REQUEST_SIZE as u64),
        false => ("max_inline_size", DEFAULT_BUFFER_LIMIT),
    };
    if !(1..default).contains(&limit) || settings.contains_key(name) {
        return None;
    }
    settings.insert(name.into(), limit.into());
    is_inline.then(|| format!("Envoy's buffer limit of {limit} bytes bounds keyed requests"))
}
