//! `idemctl check --admin`: what a running Envoy has really loaded.

use std::time::Duration;

use anyhow::{Context, Result};
use idempotency_core::config::Role;
use idempotency_ops::Failure;
use serde_norway::Value;

use super::finding::Findings;
use super::{config, origin_routes};
use crate::admin::Admin;
use crate::envoy::xds::Discovered;
use crate::envoy::{Message, Plugin};
use crate::output::harmless;

const ACTIVE: &str = "active_state.listener";
const WARMING: &str = "warming_state.listener";

pub fn check(url: &str) -> Result<Findings> {
    let page = Admin::new(url, Duration::from_secs(30))?.call("GET", "/config_dump")?;
    let dump: Value = serde_json::from_str(&page).unwrap_or_default();
    let bootstrap = (dump.each("configs.bootstrap").next())
        .context("that is not a config dump; is it Envoy's admin interface?")
        .map_err(|error| Failure::Server.because(error))?;
    let with_listeners = |states| Discovered::of_dump(&dump, states).join(bootstrap.clone());
    let loaded = with_listeners(&[ACTIVE]);
    let findings = Findings::default();
    let envoy = findings.at("the running Envoy".into());
    config::check(&loaded, &envoy);
    if Plugin::find(&loaded, Role::Filter).is_none() {
        config::no_filter(&envoy);
    }
    // An origin that names a route table which does not exist waits for ever.
    let coming = Findings::default();
    config::check(
        &with_listeners(&[WARMING, ACTIVE]),
        &coming.at(String::new()),
    );
    for finding in coming.list.take() {
        if finding.code == origin_routes::CODE {
            findings.add(finding);
        }
    }
    for listener in dump.each("configs.dynamic_listeners") {
        let place = envoy.listener(listener);
        if listener.has("error_state") {
            let cause = harmless(listener.text("error_state.details"));
            place.error(
                "update-rejected",
                format!("Envoy refused its latest update, and keeps the one before: {cause}"),
                "correct that; Envoy's log names a wrong setting of the filter",
            );
        } else if listener.has(WARMING) {
            place.warn(
                "not-checked",
                "an update is waiting for its routes, its module or a secret",
                "check again once it is active",
            );
        }
    }
    Ok(findings)
}
