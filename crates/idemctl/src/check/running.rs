//! `idemctl check --admin`: what a running Envoy has really loaded.

use std::time::Duration;

use anyhow::{Context, Result};
use idempotency_core::config::Role;
use serde_norway::Value;

use super::finding::Findings;
use super::{config, origin_routes};
use crate::admin::Admin;
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::xds::Discovered;
use crate::exit::Exit;
use crate::output::harmless;

const ACTIVE: &str = "active_state.listener";
const WARMING: &str = "warming_state.listener";

pub fn check(url: &str) -> Result<Findings> {
    let page = Admin::new(url, Duration::from_secs(30))?.call("GET", "/config_dump")?;
    let dump: Value = serde_json::from_str(&page).unwrap_or_default();
    let mut configs = dump.list("configs").iter();
    let bootstrap = configs
        .find_map(|config| config.get("bootstrap"))
        .context("that is not a config dump; is it Envoy's admin interface?")
        .map_err(|error| Exit::StoreFailed.because(error))?;
    let with_listeners = |states| Discovered::of_dump(&dump, states).join(bootstrap.clone());
    let loaded = with_listeners(&[ACTIVE]);
    let mut findings = config::check(&loaded);
    if Plugin::find(&loaded, Role::Filter).is_none() {
        findings.place = "the running Envoy".into();
        config::no_filter(&mut findings);
    }
    // An origin that names a route table which does not exist waits for ever.
    for finding in config::check(&with_listeners(&[WARMING, ACTIVE])).list {
        if finding.code == origin_routes::CODE {
            findings.add(finding);
        }
    }
    let configs = dump.list("configs").iter();
    for listener in configs.flat_map(|config| config.list("dynamic_listeners")) {
        findings.place = format!("listener {}", listener.text("name"));
        if listener.has("error_state") {
            let cause = harmless(listener.text("error_state.details"));
            findings.error(
                "update-rejected",
                format!("Envoy refused its latest update, and keeps the one before: {cause}"),
                "correct that; Envoy's log names a wrong setting of the filter",
            );
        } else if listener.has(WARMING) {
            findings.warn(
                "not-checked",
                "an update is waiting for its routes, its module or a secret",
                "check again once it is active",
            );
        }
    }
    Ok(findings)
}
