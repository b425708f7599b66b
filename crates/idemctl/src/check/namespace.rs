//! Services that would share records. A fingerprint has no port, so it cannot tell them apart.

use idempotency_core::config::StoreSettings;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{self, LISTENERS, routes};
use crate::settings::Settings;

pub fn check(site: &Site, found: &mut Findings) {
    let ours = routes::services(site.manager.config.at("route_config"));
    let shares_records = |plugin: &Plugin| {
        let settings = plugin.parse().ok().flatten();
        settings.is_some_and(|settings| {
            let theirs = home(plugin, &settings);
            theirs.is_some() && theirs == home(site.plugin, site.settings)
        })
    };
    // Each pair is reported once, at its later listener.
    let listeners = site.bootstrap.list(LISTENERS).iter();
    let earlier = listeners.take_while(|other| !std::ptr::eq(*other, site.manager.listener));
    for other in earlier.flat_map(envoy::managers) {
        let theirs = routes::services(other.config.at("route_config"));
        let known = !ours.is_empty() && !theirs.is_empty();
        let disjoint = known && !ours.iter().any(|name| theirs.contains(name));
        if disjoint && Plugin::find_all(other.config).iter().any(shares_records) {
            found.warn(
                "namespace-shared",
                format!(
                    "{} leads to other clusters but has the same store and namespace, so one \
                     service's response could be replayed for the other",
                    other.place()
                ),
                "give each its own `namespace`, as `idemctl add` does by default, unless a third \
                 listener may lead to both services",
            );
        }
    }
}

/// Where a filter keeps its records, if it keeps any.
fn home<'a>(plugin: &Plugin<'a>, settings: &'a Settings) -> Option<[&'a str; 3]> {
    settings.active().next()?;
    let namespace = &settings.config.namespace;
    let store = &settings.config.store;
    Some(match store {
        StoreSettings::Memory(_) => ["vm", plugin.vm_id(), namespace],
        StoreSettings::Redis(it) if let Some(url) = it.urls().first() => ["url", &url.0, namespace],
        _ => ["cluster", store.cluster()?, namespace],
    })
}
