//! Retries that could send a keyed request twice, and the twins that keep only the safe ones.

use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::routes::{self, Route, SAFE_RETRIES};
use crate::envoy::twins::{self, Keyed};

const CODE: &str = "unsafe-retry";
const WRITE_ANEW: &str = "run `idemctl add --update`, which writes twins anew";
const GIVE_ONE_ATTEMPT: &str = "give the origin the filter idempotency_send_once, as `idemctl add \
    --update` does and envoy/redis.yaml shows";

/// For a route whose keyed requests go through no origin.
pub fn of_inline(site: &Site, route: &Route, send_once: bool, found: &mut Findings) {
    if !send_once {
        unsafe_conditions(site, route, "remove \"send_once\": false", found);
    }
    of_overruling(site, route, found);
}

/// For a route of this origin.
pub fn of_detached(site: &Site, origin: &Value, route: &Route, found: &mut Findings) {
    if !routes::sends_once(origin) {
        unsafe_conditions(site, route, GIVE_ONE_ATTEMPT, found);
    }
    of_overruling(site, route, found);
}

/// An origin whose routes cannot be seen may get any policy.
pub fn of_unseen(origin: &Value, found: &mut Findings) {
    let is_seen = origin.has("route_config") && !origin.has("route_config.vhds");
    if !is_seen && !routes::sends_once(origin) {
        let problem = "a route's retry policy can send a keyed request twice";
        found.error(CODE, problem, GIVE_ONE_ATTEMPT);
    }
}

fn of_overruling(site: &Site, route: &Route, found: &mut Findings) {
    if route.edits_max_retries() {
        let fix = "let it leave x-envoy-max-retries alone";
        unsafe_conditions(site, route, fix, found);
    }
}

fn unsafe_conditions(site: &Site, route: &Route, fix: &str, found: &mut Findings) {
    let mut causes = route.retries(site.bootstrap);
    causes.retain(|condition| !SAFE_RETRIES.contains(condition));
    if !causes.is_empty() {
        let (label, safe) = (route.label(), SAFE_RETRIES.join(", "));
        found.error(
            CODE,
            format!(
                "{label} can send a keyed request twice: {}",
                causes.join(", ")
            ),
            format!("{fix}; or do not hedge, and keep retry_on to {safe}"),
        );
    }
}

/// The twins in one route table.
pub fn twins(site: &Site, table: &Value, found: &mut Findings) {
    for (twin, original) in routes::twins(table) {
        unsafe_conditions(site, &twin, WRITE_ANEW, found);
        if !original.is_some_and(|route| twins::is_faithful(twin.config, &route)) {
            found.error(
                "twin-differs",
                format!(
                    "{} is no copy of the route after it, so keyed requests are treated differently",
                    twin.label()
                ),
                WRITE_ANEW,
            );
        }
    }
}

/// Only a connection manager's own routes can be given one.
pub fn missing_twins(site: &Site, found: &mut Findings) {
    let table = site.manager.config.at("route_config");
    let present = routes::twins(table);
    let is_own = !site.manager.config.has("rds");
    for route in routes::with_calls(table).iter().filter(|_| is_own) {
        let is_present = |wanted: &Keyed| {
            present.iter().any(|(twin, original)| {
                (original.as_ref()).is_some_and(|other| std::ptr::eq(other.config, route.config))
                    && Keyed::of(twin.config).as_ref() == Some(wanted)
            })
        };
        let need = twins::need(site.bootstrap, route, site.settings);
        if !need.twins.iter().all(is_present) {
            found.warn(
                "keyed-differs",
                format!(
                    "{} has no twin, so keyed requests lose even its safe retries",
                    route.label()
                ),
                WRITE_ANEW,
            );
        }
    }
}
