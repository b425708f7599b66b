//! Gives each server on a port the origin that has its own routes.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use crate::add::settings::{self, Object};
use crate::envoy::listeners::covers;
use crate::wiring::origin::{FORWARD_TIMEOUT, forward};

/// What a listener's filter chain serves.
pub struct Server {
    /// Its route table, or on a sidecar its cluster.
    pub target: String,
    /// Its TLS server names. With none, it takes every connection that no other does.
    pub names: Vec<String>,
}

impl Server {
    /// Whether it would take connections that are meant for the other.
    pub fn overshadows(&self, other: &Self) -> bool {
        let takes = |name: &String| self.names.iter().any(|own| covers(own, name));
        self.names.is_empty() || other.names.iter().any(takes)
    }
}

/// Each server comes with the name of its origin. One that is not listed runs inline, and so keeps
/// its routes too.
pub fn pick_origins(settings: &mut Object, servers: &[(&Server, String)]) {
    let mut named = Vec::new();
    for (server, origin) in servers {
        named.extend(server.names.iter().map(|name| (name, origin)));
    }
    // As Envoy chooses: an exact name, and then the longest wildcard.
    named.sort_by_key(|(name, _)| (name.starts_with('*'), std::cmp::Reverse(name.len())));
    let picks_origin = |route: &Json| {
        route["forward"]["timeout"] == FORWARD_TIMEOUT && route["match"]["server_name"].is_string()
    };
    let mut own = settings::routes(settings).to_vec();
    own.retain(|route| !picks_origin(route));
    let mut routes = Vec::new();
    for (name, origin) in named {
        for mut route in own.iter().cloned().chain([json!({"match": {}})]) {
            let wanted = route["match"]["server_name"].as_str().unwrap_or("*");
            if covers(wanted, name) {
                route["match"]["server_name"] = json!(name);
            } else if !covers(name, wanted) {
                continue;
            }
            if route.get("forward").is_none() {
                route["forward"] = forward(origin);
            }
            routes.push(route);
        }
    }
    routes.extend(own);
    // Copies of a route with a `forward` of its own come back from an earlier result as the user's.
    let mut seen = BTreeSet::new();
    routes.retain(|route| seen.insert(route.to_string()));
    settings.retain(|name, _| name != "routes" && name != "forward");
    let usual = servers.iter().find(|(server, _)| server.names.is_empty());
    settings.extend(usual.map(|(_, origin)| ("forward".into(), forward(origin))));
    settings.extend((!routes.is_empty()).then(|| ("routes".into(), routes.into())));
}
