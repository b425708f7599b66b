//! Filters that share a namespace and should not: those of different services, whose requests a
//! fingerprint cannot tell apart, and two that one request passes in turn.

use std::collections::{BTreeSet, HashMap};

use idempotency_core::config::StoreSettings;
use serde_norway::Value;

use super::finding::Place;
use super::site::FilterSite;
use crate::envoy::{Message, clusters, listeners, routes};

pub fn check(sites: &[FilterSite]) {
    let mut by_entrance = HashMap::new();
    for site in sites {
        let namespace = &site.settings.config.namespace;
        by_entrance.insert(
            (listeners::port(site.listener), "", namespace),
            site.listener,
        );
        by_entrance.insert((None, site.listener.text("name"), namespace), site.listener);
    }
    // For each place that records are kept in: its first listener, and the services of all so far.
    let mut homes = HashMap::<_, (&Value, BTreeSet<_>)>::new();
    for site in sites
        .iter()
        .filter(|site| site.settings.active().next().is_some())
    {
        let names = routes::services(site.manager).into_iter();
        let services = BTreeSet::from_iter(names.flat_map(|name| site.bootstrap.aliases(name)));
        if !services.is_empty() {
            let (first, earlier) = homes
                .entry(home(site))
                .or_insert((site.listener, BTreeSet::new()));
            if !std::ptr::eq(*first, site.listener) && earlier.is_disjoint(&services) {
                warn_of_sharing(first, &site.place);
            }
            earlier.extend(services);
        }
        for service in site.bootstrap.services(site.manager) {
            let namespace = &site.settings.config.namespace;
            let entrances = clusters::endpoints(service).filter_map(entrance);
            for listener in
                entrances.filter_map(|(port, name)| by_entrance.get(&(port, name, namespace)))
            {
                let (name, listener) = (service.text("name"), listeners::label(listener));
                site.place.error(
                    "namespace-met-twice",
                    format!(
                        "cluster {name} leads to {listener}, whose filter has the same namespace"
                    ),
                    "keep the filter on one of the two (`idemctl add --listener`)",
                );
            }
        }
    }
}

fn warn_of_sharing(other: &Value, place: &Place) {
    place.warn(
        "namespace-shared",
        format!(
            "{} leads to other clusters but has the same store and namespace, so one service's \
             response could be replayed for the other",
            listeners::label(other)
        ),
        "give each its own `namespace`, as `idemctl add` does by default, unless a third listener \
         may lead to both services",
    );
}

/// The port or the internal listener's name of an endpoint that is in this very Envoy.
fn entrance(address: &Value) -> Option<(Option<u64>, &str)> {
    if let Some(name) = address.at(clusters::INTERNAL_NAME).as_str() {
        return Some((None, name));
    }
    let is_local =
        ["127.0.0.1", "::1", "localhost"].contains(&address.text("socket_address.address"));
    let port = address
        .number("socket_address.port_value")
        .filter(|_| is_local)?;
    Some((Some(port), ""))
}

/// Where a filter keeps its records.
fn home<'a>(site: &'a FilterSite) -> [&'a str; 3] {
    let config = &site.settings.config;
    match &config.store {
        StoreSettings::Memory(_) => ["vm", site.plugin.vm_id(), &config.namespace],
        StoreSettings::Redis(redis) if let Some(url) = redis.urls().first() => {
            ["url", &url.0, &config.namespace]
        }
        StoreSettings::Redis(redis) => ["cluster", redis.cluster(), &config.namespace],
    }
}
