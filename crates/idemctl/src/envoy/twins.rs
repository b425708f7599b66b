//! A route's twin: a copy before it that takes its keyed requests, and has only its safe retries.
//!
//! The filter gives a keyed request `x-envoy-max-retries: 0`, which also takes away the retry after
//! a failed connection. A twin removes that header again.

use idempotency_core::config::{Mode, Policy};
use serde_json::json;
use serde_norway::Value;

use super::message::{Message, same};
use super::routes::{HEDGE, MAX_RETRIES, Route, SAFE_RETRIES};
use crate::settings::Settings;

/// A twin cannot be known by its name: it has its route's, which `route_name` may match.
const MARK: &str = "metadata.filter_metadata.idempotency.safe_retries";
const CONDITIONS: &str = "match.headers";

/// Some of a route's keyed requests: those with this header and one of these methods.
#[derive(PartialEq)]
pub struct Keyed {
    header: String,
    /// A regular expression.
    methods: String,
}

/// What can be done for the safe retries of one route.
#[derive(Default)]
pub struct Need {
    pub twins: Vec<Keyed>,
    /// Some keyed requests lose those retries, and no twin can give them back.
    pub has_gap: bool,
}

pub fn is_twin(route: &Value) -> bool {
    route.flag(MARK)
}

/// The policies under which the filter itself forbids retries.
pub fn forbids_retries(policy: &Policy) -> bool {
    policy.mode == Mode::Enforce && policy.send_once && policy.forward.is_none()
}

pub fn need(whole: &Value, route: &Route, settings: &Settings) -> Need {
    let mut need = Need::default();
    let is_safe = |condition: &&str| SAFE_RETRIES.contains(condition);
    if !route.retries(whole).iter().any(is_safe) || route.edits_max_retries() {
        return need;
    }
    // An origin shares these routes, and the filter resends what goes through it.
    let can_have_twin = settings.forward_clusters().is_empty()
        && route.is_listed()
        && route.imposed_retries(whole).iter().all(is_safe)
        // A copy would have a second bucket of tokens.
        && route.config.find_all(".LocalRateLimit").is_empty();
    let is_call = route.config.has("match.grpc");
    for policy in settings.for_route(route) {
        if !forbids_retries(policy) || (is_call && !policy.grpc) {
            continue;
        }
        need.has_gap |= !can_have_twin || !policy.key_rule.is_only_in_headers();
        for header in policy.key_rule.headers().filter(|_| can_have_twin) {
            let methods = policy.methods.iter().map(|name| regex_lite::escape(name));
            let keyed = Keyed {
                header: header.into(),
                methods: methods.collect::<Vec<_>>().join("|"),
            };
            if !need.twins.contains(&keyed) {
                need.twins.push(keyed);
            }
        }
    }
    need
}

impl Keyed {
    /// The requests that a twin is for.
    pub fn of(twin: &Value) -> Option<Self> {
        let [key, method] = twin.list(CONDITIONS).last_chunk()?;
        Some(Self {
            header: key.text("name").into(),
            methods: method.text("string_match.safe_regex.regex").into(),
        })
    }

    pub fn twin_of(&self, route: &Route) -> Value {
        let mut twin = route.config.clone();
        let conditions = [
            json!({"name": self.header, "present_match": true}),
            json!({"name": ":method", "string_match": {"safe_regex": {"regex": self.methods}}}),
        ];
        let conditions = conditions.map(|json| serde_norway::to_value(json).expect("JSON is YAML"));
        twin.list_mut(CONDITIONS).extend(conditions);

        let mut retries = route.policy("retry_policy").clone();
        let listed = retries.text("retry_on").split(',').map(str::trim);
        let safe: Vec<_> = listed.filter(|name| SAFE_RETRIES.contains(name)).collect();
        if !retries.is_null() {
            // A config dump leaves out an empty field.
            match safe.join(",") {
                none if none.is_empty() => retries.unset("retry_on"),
                list => retries.set("retry_on", list),
            }
            twin.set("route.retry_policy", retries);
        }
        if route.policy("hedge_policy").flag(HEDGE) {
            // With none, it would get its virtual host's.
            twin.set("route.hedge_policy", Value::Mapping(Default::default()));
        }
        twin.list_mut("request_headers_to_remove")
            .push(MAX_RETRIES.into());
        twin.set(MARK, true);
        twin
    }
}

/// Whether it is what `add` would write for this route.
pub fn is_faithful(twin: &Value, route: &Route) -> bool {
    Keyed::of(twin).is_some_and(|keyed| same(twin, &keyed.twin_of(route)))
}
