//! What the native module needs around it.

use idempotency_core::config::StoreSettings;
use idempotency_core::model::caller::METADATA_COPY;
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::is_guard;
use crate::envoy::{self, METRIC_NAMES_FLAG, filter_kinds};

pub fn check(site: &Site, found: &mut Findings) {
    guard(site, found);
    metadata(site, found);
    let mut routing = site
        .manager
        .config
        .at("route_config")
        .descendants()
        .into_iter();
    if site.settings.active().any(|it| it.grpc)
        && routing.any(|it| it.has("grpc_timeout_header_max"))
    {
        found.warn(
            "deadline-cuts-call",
            "with grpc_timeout_header_max, Envoy ends a call at its client's deadline, and the outcome is unknown",
            "remove it from the routes of keyed calls",
        );
    }
    if site.settings.config.route_headers && site.manager.config.has("local_reply_config") {
        found.warn(
            "errors-rewritten",
            "with route_headers, local_reply_config can change the status and body of the filter's errors",
            "remove route_headers, unless that config leaves them alone",
        );
    }
    if !site.bootstrap.has(envoy::xds::ASSUMED)
        && envoy::runtime_value(site.bootstrap, METRIC_NAMES_FLAG)
            .is_none_or(|it| *it != true && *it != "true")
    {
        found.warn(
            "metrics-renamed",
            "Prometheus gets the metrics as envoy_dynamicmodulescustom_*, so the alerts never fire",
            format!("set the runtime flag {METRIC_NAMES_FLAG}, as envoy/native.yaml does"),
        );
    }
    let has_password = |url: &str| {
        let login = url.rsplit_once('@').unwrap_or_default().0;
        login
            .rsplit("://")
            .next()
            .is_some_and(|it| it.contains(':'))
    };
    if let StoreSettings::Redis(redis) = &site.settings.config.store
        && redis.urls().iter().any(|url| has_password(&url.0))
    {
        found.warn(
            "password-in-config",
            "store.redis.url has a password, which Envoy's config dump shows",
            "move it to a variable, and name that in password_env",
        );
    }
}

fn guard(site: &Site, found: &mut Findings) {
    if !site.settings.active().any(|policy| policy.guard) {
        return;
    }
    if envoy::is_quic(site.manager.listener) {
        return found.warn(
            "no-guard",
            "HTTP/3 can have no guard, so a client that hangs up leaves its outcome unknown",
            "set `lookup`, so that such an outcome is settled, and \"guard\": false",
        );
    }
    let is_manager = |filter: &Value| {
        envoy::managers(filter)
            .iter()
            .any(|it| std::ptr::eq(it.config, site.manager.config))
    };
    let chains = envoy::filter_chains(site.manager.listener);
    let mut pairs = chains.flat_map(|chain| chain.list("filters").windows(2));
    if !pairs.any(|pair| is_guard(&pair[0]) && is_manager(&pair[1])) {
        found.error(
            "no-guard",
            "no guard stands directly before the connection manager, so a client that hangs up \
             leaves its outcome unknown",
            "copy idempotency_guard from envoy/native.yaml, or set \"guard\": false",
        );
    }
}

fn metadata(site: &Site, found: &mut Findings) {
    // An earlier copy may lack what a later filter writes.
    let is_copier = |filter: &&Value| filter_kinds(filter).contains(&"set_filter_state");
    let copiers = site.before.iter().rev().take_while(is_copier);
    let copies: Vec<_> = copiers
        .flat_map(|it| it.list("typed_config.on_request_headers"))
        .collect();
    for namespace in site.settings.metadata_namespaces(site.before) {
        let name = format!("{METADATA_COPY}{namespace}");
        if !copies.iter().any(|copy| copy.text("object_key") == name) {
            found.error(
                "metadata-not-copied",
                format!("the native module cannot read the metadata of {namespace}, so it refuses callers who are in it, or retries that it could tell apart"),
                format!("copy it to {name} directly before the filter, as `idemctl add --update` does and envoy/filters/copy-claims.yaml shows"),
            );
        }
    }
}
