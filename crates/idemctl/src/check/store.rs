//! The way from the filter to its store.

use idempotency_core::config::{RedisSettings, Role, StoreSettings};
use serde_norway::Value;

use super::{Findings, Site, tunnel};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, CLUSTERS, LISTENERS, MANAGER};

pub fn check(site: &Site, found: &mut Findings) {
    match &site.settings.config.store {
        StoreSettings::Memory(_) => {}
        StoreSettings::Redis(settings) if settings.url.is_some() => {}
        StoreSettings::Redis(settings) => {
            redis(site, settings, found);
        }
    }
}

fn redis(site: &Site, settings: &RedisSettings, found: &mut Findings) -> Option<()> {
    let name = settings.cluster();
    let cluster = site.cluster("store.redis.cluster", name, found)?;
    let no_bridge = |found: &mut Findings| {
        found.error(
            "no-bridge",
            format!("cluster {name} does not lead to a bridge followed by the tunnel"),
            "point it at an internal listener like idempotency_store in envoy/redis.yaml",
        );
        None
    };
    let Some(target) = envoy::internal_target(cluster) else {
        return no_bridge(found);
    };
    let listener = site.internal_listener(target, found)?;
    let mut pairs = envoy::filter_chains(listener).flat_map(|c| c.list("filters").windows(2));
    let manager = pairs.find_map(|pair| {
        let is_bridge = Plugin::find_all(&pair[0])
            .iter()
            .any(|plugin| plugin.role() == Role::Bridge);
        pair[1].find_all(MANAGER).pop().filter(|_| is_bridge)
    });
    let Some(manager) = manager else {
        return no_bridge(found);
    };
    if envoy::speaks_http2(cluster) {
        let problem = format!("cluster {name} uses HTTP/2, and the bridge speaks HTTP/1.1");
        found.error("no-bridge", problem, "remove its http2_protocol_options");
    }
    tunnel::check(site, settings.topology?, cluster, manager, found);
    Some(())
}

pub fn check_bridges(bootstrap: &Value, listener: &Value, found: &mut Findings) {
    let plugins = Plugin::find_all(listener);
    for bridge in plugins
        .iter()
        .filter(|plugin| plugin.role() == Role::Bridge)
    {
        super::judge(bridge.parse(), found);
        if !listener.has("internal_listener") {
            found.error(
                "bridge-has-port",
                "the bridge is on a listener with an address, which opens Redis to its clients",
                "replace the address with `internal_listener: {}`",
            );
        }
        let others = [LISTENERS, CLUSTERS].map(|list| Plugin::find_all(bootstrap.at(list)));
        let shares =
            |other: &Plugin| other.role() != Role::Bridge && other.vm_id() == bridge.vm_id();
        if others.iter().flatten().any(shares) {
            found.error(
                "bridge-shares-vm",
                "the bridge has the filter's vm_id, so the first store call crashes their VM",
                "give the bridge a vm_config.vm_id of its own",
            );
        }
    }
}
