//! The conditions under which Envoy's router sends a request again.

use serde_norway::Value;

use super::bootstrap::Bootstrap;
use super::clusters;
use super::message::Message;
use super::routes::Route;

/// Under these, the first attempt cannot have reached the service.
pub const SAFE: [&str; 3] = ["connect-failure", "refused-stream", "reset-before-request"];
pub const HEDGE: &str = "hedge_on_per_try_timeout";
pub const MAX_RETRIES: &str = "x-envoy-max-retries";

pub fn is_safe(condition: &&str) -> bool {
    SAFE.contains(condition)
}

/// Those of a route that can repeat a request which has reached the service.
pub fn unsafe_of<'a>(bootstrap: &Bootstrap<'a>, route: &Route<'a>) -> Vec<&'a str> {
    let conditions = all(bootstrap, route).into_iter();
    conditions.filter(|name| !is_safe(name)).collect()
}

/// The names in a `retry_on`.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
}

pub fn all<'a>(bootstrap: &Bootstrap<'a>, route: &Route<'a>) -> Vec<&'a str> {
    let own = split(route.policy("retry_policy").text("retry_on"));
    let hedges = route.policy("hedge_policy").flag(HEDGE).then_some(HEDGE);
    own.chain(hedges).chain(imposed(bootstrap, route)).collect()
}

/// Those that come from a route's clusters and its headers, whatever its own policies say.
pub fn imposed<'a>(bootstrap: &Bootstrap<'a>, route: &Route<'a>) -> Vec<&'a str> {
    let names = route.clusters().into_iter();
    let options = names.filter_map(|name| bootstrap.cluster(name).map(clusters::http_options));
    let of_services = options.map(|options| options.text("retry_policy.retry_on"));
    // The router obeys these headers even when the route itself has just added them.
    let asked = |entry: &'a Value| match &*entry.text("header.key").to_lowercase() {
        "x-envoy-retry-on" | "x-envoy-retry-grpc-on" => entry.text("header.value"),
        "x-envoy-hedge-on-per-try-timeout" => HEDGE,
        _ => "",
    };
    let of_headers = route.added_headers("request_headers_to_add").map(asked);
    of_services.chain(of_headers).flat_map(split).collect()
}

/// Whether a route edits the header that limits retries. Its edits come after any filter's.
pub fn edits_limit(route: &Route) -> bool {
    let fields = [
        "request_headers_to_add",
        "request_headers_to_remove",
        "typed_per_filter_config",
    ];
    let inherited = |field: &&str| [route.table.at(field), route.host.at(field)];
    let owners = fields.iter().flat_map(inherited).chain([route.config]);
    let mut texts = owners.flat_map(Value::descendants).flat_map(Value::as_str);
    texts.any(|text| text.eq_ignore_ascii_case(MAX_RETRIES))
}
