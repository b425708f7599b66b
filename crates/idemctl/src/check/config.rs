//! Runs every check on an Envoy config, with all that it discovers joined to it.

use std::collections::HashSet;

use idempotency_core::config::Module;
use serde_norway::Value;

use super::finding::Findings;
use super::site::{self, FilterSite};
use super::{buffers, bypass, exposure, headers, identity, keyed, namespace, native, order};
use super::{origin_routes, retries, tunnel};
use crate::envoy::bootstrap::Bootstrap;
use crate::envoy::listeners;
use crate::envoy::message::Message;
use crate::envoy::routes::TABLE;

pub fn check(config: &Value) -> Findings {
    let (bootstrap, mut findings) = (Bootstrap::new(config), Findings::default());
    let mut sites = Vec::new();
    for listener in bootstrap.listeners() {
        findings.place = listeners::label(listener);
        sites.extend(site::on_listener(&bootstrap, listener, &mut findings));
    }
    for site in &sites {
        findings.place = listeners::label(site.listener);
        check_site(site, &mut findings);
    }
    // Many listeners share one store, so the first stands for them all.
    let mut seen = HashSet::new();
    let is_first = |site: &&FilterSite| seen.insert(format!("{:?}", site.settings.config.store));
    let stores: Vec<_> = sites.iter().filter(is_first).collect();
    for site in &stores {
        findings.place = listeners::label(site.listener);
        tunnel::check(&bootstrap, &site.settings.config.store, &mut findings);
    }
    tunnel::check_bridges(&bootstrap, &mut findings);
    exposure::check(&bootstrap, &sites, &stores, &mut findings);
    namespace::check(&sites, &mut findings);
    findings
}

fn check_site(site: &FilterSite, findings: &mut Findings) {
    let routes = site.settings.for_routes(site.manager);
    order::check(site, findings);
    identity::check(site, findings);
    headers::check_site(site, findings);
    if !site.manager.has(TABLE) {
        let fix = "check the running Envoy, with --admin";
        findings.warn("not-checked", "the routes are not in this file", fix);
    }
    retries::check(site, &routes, findings);
    bypass::check(site, findings);
    keyed::check_services(site, findings);
    match site.plugin.module {
        Module::Native => native::check(site, findings),
        Module::Wasm => {
            buffers::check(site, &routes, findings);
            keyed::check_rerouting(site, findings);
            origin_routes::check(site, findings);
        }
    }
}

pub fn no_filter(findings: &mut Findings) {
    findings.error(
        "no-filter",
        "no Wasm plugin or dynamic module has `idempotency` in its name, vm_id or file name",
        "run `idemctl add`, or name the plugin `idempotency`",
    );
}
