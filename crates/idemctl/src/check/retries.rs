//! Retries and redirects that could repeat a keyed request, and the twins that keep the safe retries.

use std::collections::HashMap;

use serde_norway::Value;

use super::finding::Findings;
use super::keyed;
use super::site::{FilterSite, RoutePolicies};
use crate::envoy::message::Message;
use crate::envoy::retries;
use crate::envoy::routes::{self, Route};
use crate::wiring::twins::{self, Keyed};

const WRITE_ANEW: &str = "run `idemctl add --update`, which writes twins anew";

pub fn check(site: &FilterSite, routes: &RoutePolicies, findings: &mut Findings) {
    let present = check_twins(site, site.manager, findings);
    for (route, policies) in routes {
        let own = present.get(&std::ptr::from_ref(route.config));
        let is_present = |keyed| own.is_some_and(|own| own.contains(keyed));
        let wanted = twins::plan(site.bootstrap, &site.settings, route, policies).wanted;
        // Only a connection manager's own routes can be given one.
        if !site.manager.has("rds") && !wanted.iter().all(is_present) {
            let problem = format!(
                "{} has no twin, so keyed requests lose even its safe retries",
                route.label()
            );
            findings.warn(keyed::CODE, problem, WRITE_ANEW);
        }
        for policy in policies
            .iter()
            .filter(|policy| site.protects(route, policy))
        {
            // A request that gets its route only once it is converted goes inline.
            if policy.forward.is_none() || route.is_for_calls() {
                check_inline(site, route, policy.send_once, findings);
            }
        }
    }
}

/// For a route whose keyed requests go through no origin.
fn check_inline(site: &FilterSite, route: &Route, send_once: bool, findings: &mut Findings) {
    if !send_once {
        unsafe_conditions(site, route, "remove \"send_once\": false", findings);
    }
    check_edited_limit(site, route, findings);
    // Envoy sends the redirected request through the filters again, with the same key.
    if route.follows_redirects() {
        findings.error(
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

pub fn check_edited_limit(site: &FilterSite, route: &Route, findings: &mut Findings) {
    if retries::edits_limit(route) {
        unsafe_conditions(
            site,
            route,
            "let it leave x-envoy-max-retries alone",
            findings,
        );
    }
}

/// Returns the requests that have a twin, by the address of their route.
pub fn check_twins(
    site: &FilterSite,
    manager: &Value,
    findings: &mut Findings,
) -> HashMap<*const Value, Vec<Keyed>> {
    let mut present = HashMap::<_, Vec<_>>::new();
    for list in routes::lists(manager) {
        for (index, twin) in list.iter().enumerate().filter(|(_, route)| route.is_twin()) {
            unsafe_conditions(site, twin, WRITE_ANEW, findings);
            let original = list[index..].iter().find(|route| !route.is_twin());
            if let Some(original) = original {
                present
                    .entry(std::ptr::from_ref(original.config))
                    .or_default()
                    .extend(Keyed::of(twin.config));
            }
            if !original.is_some_and(|route| twins::is_faithful(twin.config, route)) {
                let label = twin.label();
                let problem = format!(
                    "{label} is no copy of the route after it, so keyed requests are treated differently"
                );
                findings.error("twin-differs", problem, WRITE_ANEW);
            }
        }
    }
    present
}

fn unsafe_conditions(site: &FilterSite, route: &Route, fix: &str, findings: &mut Findings) {
    let mut causes = retries::all(site.bootstrap, route);
    causes.retain(|condition| !retries::is_safe(condition));
    if !causes.is_empty() {
        let (causes, safe) = (causes.join(", "), retries::SAFE.join(", "));
        findings.error(
            "unsafe-retry",
            format!("{} can send a keyed request twice: {causes}", route.label()),
            format!("{fix}; or do not hedge, and keep retry_on to {safe}"),
        );
    }
}
