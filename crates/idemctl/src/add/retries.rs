//! Keeps the safe retries of keyed requests that go through no origin.

use serde_norway::Value;

use crate::envoy::message::Message;
use crate::envoy::{routes, twins};
use crate::settings::Settings;

pub const NOT_RETRIED: &str = "where a route can have no twin for keyed requests, as with routes \
    from elsewhere or a key outside the headers, they get one attempt; if it cannot connect, the \
    503 has Retry-After and the key is free";

/// What `write_twins` did.
pub struct Written {
    pub note: Option<String>,
    /// Some keyed requests may lose retries that are safe.
    pub has_gap: bool,
}

/// Replaces a connection manager's twins. `routed` is that manager with any discovered routes.
pub fn write_twins(
    whole: &Value,
    manager: &mut Value,
    routed: &Value,
    settings: &Settings,
) -> Written {
    let originals = routes::with_calls(routed.at("route_config"));
    let needs = (originals.iter()).map(|route| (route, twins::need(whole, route, settings)));
    let needs: Vec<_> = needs.collect();
    let is_ours_to_edit = manager.has("route_config");
    let has_unseen = routed.has("route_config.vhds") || !routed.has("route_config");
    let is_unmet = |need: &twins::Need| need.has_gap || !(is_ours_to_edit || need.twins.is_empty());
    let has_gap = needs.iter().any(|(_, need)| is_unmet(need))
        || (has_unseen && settings.active().any(twins::forbids_retries));

    let mut labels = Vec::new();
    if is_ours_to_edit {
        routes::change_lists(manager.at_mut("route_config"), &mut |host, list| {
            for config in std::mem::take(list) {
                let is_it = |route: &routes::Route| {
                    route.host.at("domains") == host && *route.config == config
                };
                if let Some((route, need)) = needs.iter().find(|(route, _)| is_it(route)) {
                    list.extend(need.twins.iter().map(|keyed| keyed.twin_of(route)));
                    labels.extend((!need.twins.is_empty()).then(|| route.label()));
                }
                list.extend((!twins::is_twin(&config)).then_some(config));
            }
        });
    }
    let note = (!labels.is_empty()).then(|| {
        format!(
            "keyed requests take a twin of {}, with only the safe retries; after you edit such a \
             route, run add --update",
            labels.join(", and of ")
        )
    });
    Written { note, has_gap }
}
