//! Whether the Wasm module can get at a keyed request's whole body. The native one always can.

use idempotency_core::config::{DEFAULT_REQUEST_SIZE, Policy, Role};

use super::site::FilterSite;
use crate::envoy::listeners::{BUFFER_LIMIT, DEFAULT_BUFFER_LIMIT};
use crate::envoy::plugin::HOLD_FLAG;
use crate::envoy::{Message, Plugin, Route, TABLE};
use crate::settings::RoutePolicies;

pub fn check(site: &FilterSite, routes: &[RoutePolicies]) {
    let has_reader = site
        .before
        .last()
        .is_some_and(|previous| Plugin::find(previous, Role::Reader).is_some());
    if !site.plugin.config.flag(HOLD_FLAG) && !has_reader {
        site.place.error(
            "no-flag-no-reader",
            "the filter cannot read a body while it holds the headers, so keyed requests time out",
            format!("set {HOLD_FLAG}: true, or put a plugin in the reader role directly before it"),
        );
    }
    let of_listener = site
        .listener
        .number(BUFFER_LIMIT)
        .unwrap_or(DEFAULT_BUFFER_LIMIT);
    let check_limit = |route: Option<&Route>, policy: &Policy| {
        let own = route.and_then(Route::buffer_limit);
        let (limit, size) = (own.unwrap_or(of_listener), policy.max_request_size as u64);
        // A detached request's body leaves Envoy's buffer as it arrives.
        if limit >= size || policy.forward.is_some() {
            return;
        }
        let setting = match route.filter(|_| own.is_some()) {
            Some(route) => format!("the buffer limit of {}", route.label()),
            None => format!("the listener's {BUFFER_LIMIT}"),
        };
        let problem =
            format!("Envoy buffers {limit} bytes of a request, but max_request_size is {size}");
        let fix = format!("lower max_request_size, or raise {setting} for all requests");
        // Nobody has asked for more than Envoy's usual limit, so only rare requests are refused.
        // With the flag, Envoy's own 413 does that as well as a lower setting would.
        if policy.max_request_size != DEFAULT_REQUEST_SIZE || limit < DEFAULT_BUFFER_LIMIT {
            site.place.error("buffer-too-small", problem, fix);
        } else if !site.plugin.config.flag(HOLD_FLAG) {
            site.place.warn("buffer-too-small", problem, fix);
        }
    };
    if !site.manager.has(TABLE) {
        site.settings
            .active()
            .for_each(|policy| check_limit(None, policy));
    }
    for (route, policies) in routes {
        let applying = policies
            .iter()
            .filter(|policy| site.protects(route, policy));
        applying.for_each(|policy| check_limit(Some(route), policy));
    }
}
