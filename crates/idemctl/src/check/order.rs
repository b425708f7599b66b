//! The order of `http_filters`: what must run before the filter, and what may run after it.

use idempotency_core::config::Policy;
use serde_norway::Value;

use super::site::FilterSite;
use crate::envoy::{Message, filters, routes};

pub fn check(site: &FilterSite) {
    let has_cors = site
        .before
        .iter()
        .any(|filter| filters::is_kind(filter, "cors"));
    let is_harmless = |kind: &&str| match *kind {
        "router" => true,
        "cors" if has_cors => true,
        // Istio puts these on every sidecar, whose route gives them nothing to do.
        "cors" | "fault" => routes::is_sidecar_inbound(site.manager),
        _ => false,
    };
    for filter in site.after {
        if !filters::kinds(filter).iter().any(is_harmless) {
            later_filter(site, filter);
        }
    }
    let frees_key = |policy: &Policy| {
        [429, 500, 503]
            .iter()
            .any(|status| !policy.unknown_statuses.contains(*status))
    };
    if site.after.iter().any(filters::maps_statuses) && site.settings.active().any(frees_key) {
        site.place.error(
            "grpc-status-frees-key",
            "UNAVAILABLE and its like can follow a commit, but their HTTP statuses free the key",
            r#"set "unknown_statuses": [429, 499, "5xx"], as `idemctl add --update` does"#,
        );
    }
}

fn later_filter(site: &FilterSite, filter: &Value) {
    let (name, kinds) = (filter.text("name"), filters::kinds(filter));
    let has_copy = |cluster: &String| {
        let origins = site.bootstrap.managers_behind(cluster);
        let mut copies = origins.flat_map(|origin| origin.list("http_filters"));
        copies.any(|copy| !kinds.is_empty() && filters::kinds(copy) == kinds)
    };
    let is_skipped = !site.settings.origins.iter().all(has_copy);
    let problem = |who| format!("{name} stands after the filter, so {who} skip it");
    let move_it = format!("move {name} before the idempotency filter");
    if filters::is_gate(filter) {
        let who = if is_skipped {
            "keyed requests and replays"
        } else {
            "replays"
        };
        site.place.error("gate-after-filter", problem(who), move_it);
    } else if is_skipped {
        let copy_it = format!("copy {name} to the origin's http_filters");
        let fix = match filters::converter(filter) {
            Some(_) => copy_it,
            None => format!("{move_it}, or {copy_it}"),
        };
        site.place
            .warn("filter-skipped", problem("keyed requests"), fix);
    }
}
