//! Retries and redirects that could repeat a keyed request, and the twins that keep the safe retries.

use std::collections::HashMap;

use serde_norway::Value;

use super::keyed;
use super::site::FilterSite;
use crate::envoy::{Message, Route, retries, routes};
use crate::settings::RoutePolicies;
use crate::wiring::twins::{self, Keyed};

const WRITE_ANEW: &str = "run `idemctl add --update`, which writes twins anew";

pub fn check(site: &FilterSite, routes: &[RoutePolicies]) {
    let present = check_twins(site, site.manager);
    for entry @ (route, policies) in routes {
        let own = present.get(&std::ptr::from_ref(route.config));
        let is_present = |keyed| own.is_some_and(|own| own.contains(keyed));
        let wanted = twins::plan(site.bootstrap, &site.settings, entry).wanted;
        // Only a connection manager's own routes can be given one.
        if !site.manager.has("rds") && !wanted.iter().all(is_present) {
            let problem = format!(
                "{} has no twin, so keyed requests lose even its safe retries",
                route.label()
            );
            site.place.warn(keyed::CODE, problem, WRITE_ANEW);
        }
        for policy in policies
            .iter()
            .filter(|policy| site.protects(route, policy))
        {
            // A request that gets its route only once it is converted goes inline.
            if policy.forward.is_none() || route.is_for_calls() {
                check_inline(site, route, policy.send_once);
            }
        }
    }
}

/// For a route whose keyed requests go through no origin.
fn check_inline(site: &FilterSite, route: &Route, send_once: bool) {
    if !send_once {
        unsafe_conditions(site, route, "remove \"send_once\": false");
    }
    check_edited_limit(site, route);
    // Envoy sends the redirected request through the filters again, with the same key.
    if route.follows_redirects() {
        site.place.error(
            "inline-redirect",
            format!(
                "{} follows redirects, so a keyed request meets its own record and is refused",
                route.label()
            ),
            "remove its internal redirects, or use the Wasm module with `forward` (`idemctl add` \
             without --inline)",
        );
    }
}

pub fn check_edited_limit(site: &FilterSite, route: &Route) {
    if retries::edits_limit(route) {
        unsafe_conditions(site, route, "let it leave x-envoy-max-retries alone");
    }
}

/// Returns the requests that have a twin, by the address of their route.
pub fn check_twins(site: &FilterSite, manager: &Value) -> HashMap<*const Value, Vec<Keyed>> {
    let mut present = HashMap::<_, Vec<_>>::new();
    for list in routes::lists(manager) {
        for (index, twin) in list.iter().enumerate().filter(|(_, route)| route.is_twin()) {
            unsafe_conditions(site, twin, WRITE_ANEW);
            let original = list[index..].iter().find(|route| !route.is_twin());
            if let Some(original) = original {
                let own = present.entry(std::ptr::from_ref(original.config));
                own.or_default().extend(Keyed::of(twin.config));
            }
            if !original.is_some_and(|route| twins::is_faithful(twin.config, route)) {
                let label = twin.label();
                let problem = format!(
                    "{label} is no copy of the route after it, so keyed requests are treated differently"
                );
                site.place.error("twin-differs", problem, WRITE_ANEW);
            }
        }
    }
    present
}

fn unsafe_conditions(site: &FilterSite, route: &Route, fix: &str) {
    let causes = retries::unsafe_of(site.bootstrap, route);
    if !causes.is_empty() {
        let (causes, safe) = (causes.join(", "), retries::SAFE.join(", "));
        site.place.error(
            "unsafe-retry",
            format!("{} can send a keyed request twice: {causes}", route.label()),
            format!("{fix}; or do not hedge, and keep retry_on to {safe}"),
        );
    }
}
