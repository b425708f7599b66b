//! Key and caller headers that Envoy changes before the filter reads them.

use std::collections::BTreeSet;

use idempotency_core::model::caller::CallerSource;
use serde_norway::Value;

use super::finding::Place;
use super::site::FilterSite;
use crate::envoy::{Message, Plugin, mutations, request_id};
use crate::settings::Settings;
use crate::wiring::yaml;

const CLIENT_CERT: &str = "x-forwarded-client-cert";
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];
/// In these lists, a name that ends in a dash stands for all that start with it.
const OF_PROXIES: [&str; 4] = ["early-data", "via", "x-envoy-", "x-forwarded-"];
const OF_TRACERS: [&str; 11] = [
    "b3",
    "grpc-trace-bin",
    "sw8",
    "traceparent",
    "tracestate",
    "uber-trace-id",
    "x-amzn-trace-id",
    "x-b3-",
    "x-cloud-trace-context",
    "x-datadog-",
    "x-ot-span-context",
];
/// Those of Envoy's own headers that say who is calling.
const NAME_A_PEER: [&str; 4] = [
    "x-envoy-downstream-service-cluster",
    "x-envoy-downstream-service-node",
    "x-envoy-external-address",
    "x-envoy-peer-metadata-id",
];
const USE_ANOTHER: &str = "use another header";

/// What a request passes before it meets the filter.
struct WayIn<'a> {
    manager: &'a Value,
    filters: &'a [Value],
    /// The bootstrap's `header_prefix`, which takes the place of `x-envoy`.
    header_prefix: &'a str,
}

/// What happens to a header, and the fix.
type Harm = (String, String);

fn harm(effect: &str, fix: &str) -> Harm {
    (effect.into(), fix.into())
}

pub fn check_site(site: &FilterSite) {
    let way_in = WayIn {
        manager: site.manager,
        filters: site.before,
        header_prefix: site.bootstrap.config.text("header_prefix"),
    };
    check(&way_in, &site.settings, &site.place);
}

/// For a connection manager whose filters cannot be seen.
pub fn check_manager(manager: &Value, settings: &Settings, place: &Place) {
    let way_in = WayIn {
        manager,
        filters: &[],
        header_prefix: "",
    };
    check(&way_in, settings, place);
}

/// For settings without the config around them. It finds what no config could put right.
pub fn check_alone(settings: &Settings, place: &Place) {
    let harmless = "{generate_request_id: false, forward_client_cert_details: SANITIZE_SET}";
    check_manager(&yaml!(harmless), settings, place);
}

fn check(way_in: &WayIn, settings: &Settings, place: &Place) {
    let mut keys = BTreeSet::new();
    for policy in settings.active() {
        let headers = policy.key_rule.headers();
        keys.extend(headers.map(|header| (header, policy.require_key)));
    }
    let callers = settings.caller_sources().filter_map(CallerSource::header);
    for (header, is_required) in keys {
        for (effect, fix) in way_in.harms_to_key(header, is_required) {
            let problem = format!("the key is in {header}, but {effect}, so a retry can run");
            place.error("key-header-changed", problem, fix);
        }
    }
    for header in BTreeSet::from_iter(callers) {
        for (effect, fix) in way_in.harms_to_caller(header) {
            let problem = format!(
                "`caller` names {header}, but {effect}, so callers are merged or a retry runs"
            );
            place.error("caller-header-changed", problem, fix);
        }
    }
}

fn is_among(names: &[&str], header: &str) -> bool {
    let covers = |name: &&str| *name == header || (name.ends_with('-') && header.starts_with(name));
    names.iter().any(covers)
}

impl WayIn<'_> {
    fn harms_to_key(&self, header: &str, required: bool) -> Vec<Harm> {
        let mut harms = self.harms_to_any(header, required);
        let prefix = format!("{}-", self.header_prefix.to_lowercase());
        if is_among(&OF_PROXIES, header) || (prefix != "-" && header.starts_with(&prefix)) {
            harms.push(harm("Envoy writes or removes it", USE_ANOTHER));
        }
        if self.is_internal_only(header) {
            harms.push(internal_only());
        }
        let last = self.mutations_of(header).pop();
        if last.is_some_and(|mutation| !self.copies_from_request(mutation, header)) {
            harms.push(mutated());
        }
        harms
    }

    /// A caller's header is often removed on purpose, for an authentication filter to set.
    fn harms_to_caller(&self, header: &str) -> Vec<Harm> {
        let mut harms = self.harms_to_any(header, true);
        let last = self.mutations_of(header).pop();
        let is_appended = last.is_some_and(|mutation| mutation.has("append"));
        let may_set =
            |filter: &Value| !Plugin::is_in(filter) && !filter.at("typed_config").has("mutations");
        if is_appended || self.filters.iter().any(may_set) {
            return harms;
        }
        if last.is_some() {
            harms.push(mutated());
        }
        if self.is_internal_only(header) && !self.manager.has("internal_address_config") {
            harms.push(internal_only());
        }
        if header.starts_with("x-envoy-") && !NAME_A_PEER.contains(&header) {
            harms.push(harm("Envoy writes or removes it", USE_ANOTHER));
        }
        let details = self.manager.variant("forward_client_cert_details");
        if header == CLIENT_CERT && details == "SANITIZE" {
            harms.push(harm(
                "Envoy removes it",
                "name {\"property\": [\"connection\", \"uri_san_peer_certificate\"]} instead",
            ));
        }
        harms
    }

    fn harms_to_any(&self, header: &str, must_be_sent: bool) -> Vec<Harm> {
        let mut harms = Vec::new();
        if header == request_id::HEADER {
            let changes = request_id::changes(self.manager, must_be_sent);
            harms.extend(changes.iter().map(|change| {
                let (setting, value) = (change.setting, change.value);
                let fix = format!("set {setting}: {value} on the connection manager");
                harm(change.effect, &fix)
            }));
        }
        if HOP_BY_HOP.contains(&header) {
            harms.push(harm("a proxy does not pass it on", USE_ANOTHER));
        }
        if self.manager.has("tracing") && is_among(&OF_TRACERS, header) {
            harms.push(harm("tracing writes it anew for each attempt", USE_ANOTHER));
        }
        let underscores = "common_http_protocol_options.headers_with_underscores_action";
        let action = self.manager.variant(underscores);
        if header.contains('_') && action != "ALLOW" {
            harms.push(harm(
                &format!("headers_with_underscores_action is {action}"),
                "use a header without underscores, or set that to ALLOW",
            ));
        }
        harms
    }

    fn is_internal_only(&self, header: &str) -> bool {
        self.manager
            .lists_name("route_config.internal_only_headers", header)
    }

    /// In the order in which they apply.
    fn mutations_of(&self, header: &str) -> Vec<&Value> {
        let for_routes = self.filters.iter().flat_map(|filter| {
            let settings = self.manager.below("typed_per_filter_config");
            let own = settings.filter_map(|all| all.get(filter.text("name")));
            [filter].into_iter().chain(own)
        });
        mutations::early(self.manager)
            .chain(for_routes.flat_map(mutations::of_requests))
            .filter(|mutation| mutations::touches(mutation, header))
            .collect()
    }

    /// Whether the new value is taken from parts of the request that a retry repeats.
    fn copies_from_request(&self, mutation: &Value, header: &str) -> bool {
        let value = mutation.text("append.header.value").to_lowercase();
        let is_repeated = |formatter: &str| {
            let Some((command, rest)) = formatter.split_once('(') else {
                return false;
            };
            let mut names = rest.split(')').next().unwrap_or_default().split('?');
            let is_intact = |name: &str| name == header || self.harms_to_any(name, true).is_empty();
            command == "query_param"
                || (["req", "request_header"].contains(&command) && names.all(is_intact))
        };
        value.contains('%') && value.split('%').skip(1).step_by(2).all(is_repeated)
    }
}

fn internal_only() -> Harm {
    harm(
        "internal_only_headers removes it",
        "take it out of internal_only_headers, or use another header",
    )
}

fn mutated() -> Harm {
    harm(
        "a header mutation before the filter removes or replaces it",
        "remove that mutation, or use another header",
    )
}
