//! The filter's neighbours in `http_filters`.

use idempotency_core::config::{Module, Policy, Role};

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::{HOLD_FLAG, Plugin};
use crate::envoy::{self, filter_kinds, order, routes};

pub fn check(site: &Site, found: &mut Findings) {
    body_access(site, found);
    later_filters(site, found);
    upgrades(site, found);
    converters(site, found);
}

/// An upgrade's own `filters` take the place of `http_filters`.
fn upgrades(site: &Site, found: &mut Findings) {
    for upgrade in site.manager.config.list("upgrade_configs") {
        let (kind, plugins) = (upgrade.text("upgrade_type"), Plugin::find_all(upgrade));
        if !upgrade.list("filters").is_empty()
            && !kind.eq_ignore_ascii_case("CONNECT")
            && !plugins.iter().any(|plugin| plugin.role() == Role::Filter)
        {
            found.warn(
                "upgrade-unprotected",
                format!(
                    "the upgrade {kind} has its own filters, without this one, so a keyed request \
                     that asks for it runs every time"
                ),
                "copy the idempotency filter into that list, or remove the list",
            );
        }
    }
}

pub fn has_reader(site: &Site) -> bool {
    let previous = site.before.last().map(Plugin::find_all).unwrap_or_default();
    previous.iter().any(|plugin| plugin.role() == Role::Reader)
}

fn body_access(site: &Site, found: &mut Findings) {
    if site.plugin.module == Module::Wasm
        && !site.plugin.config.flag(HOLD_FLAG)
        && !has_reader(site)
    {
        found.error(
            "no-flag-no-reader",
            "the filter cannot read a body while it holds the headers, so keyed requests time out",
            format!("set {HOLD_FLAG}: true, or put a plugin in the reader role directly before it"),
        );
    }
}

fn converters(site: &Site, found: &mut Findings) {
    let lets_calls_pass = site.settings.active().any(|policy| !policy.grpc);
    for kind in site
        .before
        .iter()
        .filter_map(order::converter)
        .filter(|_| lets_calls_pass)
    {
        found.warn(
            "grpc-bypass",
            format!("{kind} turns requests into gRPC calls, which pass unprotected"),
            format!(
                "move {kind} after the filter, and copy it to any origin; or use the native \
                 module with \"grpc\": true"
            ),
        );
    }
    let frees = |policy: &Policy| {
        [429, 500, 503]
            .iter()
            .any(|it| !policy.unknown_statuses.contains(*it))
    };
    if site.after.iter().any(order::maps_statuses) && site.settings.active().any(frees) {
        found.error(
            "grpc-status-frees-key",
            "UNAVAILABLE and its like can follow a commit, but their HTTP statuses free the key",
            r#"set "unknown_statuses": [429, 499, "5xx"], as `idemctl add --update` does"#,
        );
    }
}

fn later_filters(site: &Site, found: &mut Findings) {
    let clusters = site.settings.forward_clusters();
    let is_on_origin = |kinds: &[&str], cluster: &&str| {
        let origins = envoy::managers_behind(site.bootstrap, cluster);
        let mut filters = origins.iter().flat_map(|it| it.filters());
        filters.any(|it| !kinds.is_empty() && filter_kinds(it) == kinds)
    };
    let has_cors = site
        .before
        .iter()
        .any(|it| filter_kinds(it).contains(&"cors"));
    let is_idle = |kind: &&str| {
        ["cors", "fault"].contains(kind) && routes::is_sidecar_inbound(site.manager.config)
    };
    for filter in site.after {
        let (name, kinds) = (filter.text("name"), filter_kinds(filter));
        let fix = format!("move {name} before the idempotency filter");
        let is_skipped = !clusters.iter().all(|it| is_on_origin(&kinds, it));
        if kinds.contains(&"router")
            || (has_cors && kinds.contains(&"cors"))
            || kinds.iter().any(is_idle)
        {
            continue;
        } else if order::is_gate(filter) {
            let skipped = if is_skipped {
                "keyed requests and replays"
            } else {
                "replays"
            };
            let problem = format!("{name} stands after the filter, so {skipped} skip it");
            found.error("gate-after-filter", problem, fix);
        } else if is_skipped {
            let problem = format!("{name} stands after the filter, so keyed requests skip it");
            let copy = format!("copy {name} to the origin's http_filters");
            match order::converter(filter) {
                Some(_) => found.warn("filter-skipped", problem, copy),
                None => found.warn("filter-skipped", problem, format!("{fix}, or {copy}")),
            }
        }
    }
}
