//! A route's twin: a copy before it that takes its keyed requests, and has only its safe retries.
//!
//! The filter gives a keyed request `x-envoy-max-retries: 0`, which also takes away the retry after
//! a failed connection. A twin removes that header again.

use idempotency_core::config::{Mode, Policy};
use serde_norway::{Mapping, Value};

use super::part;
use crate::envoy::message::items;
use crate::envoy::retries::{self, HEDGE, MAX_RETRIES};
use crate::envoy::routes::TWIN_MARK;
use crate::envoy::{Bootstrap, Message, Route, compare};
use crate::settings::{RoutePolicies, Settings};

const CONDITIONS: &str = "match.headers";

/// The requests that one twin takes: those with this header and one of these methods.
#[derive(PartialEq)]
pub struct Keyed {
    header: String,
    /// A regular expression.
    methods: String,
}

/// What can be done for the safe retries of one route.
#[derive(Default)]
pub struct Twins {
    pub wanted: Vec<Keyed>,
    /// Some keyed requests lose those retries, and no twin can give them back.
    pub has_gap: bool,
}

/// The policies under which the filter itself forbids retries.
pub fn forbids_retries(policy: &Policy) -> bool {
    policy.mode == Mode::Enforce && policy.send_once && policy.forward.is_none()
}

pub fn plan(
    bootstrap: &Bootstrap,
    settings: &Settings,
    (route, policies): &RoutePolicies,
) -> Twins {
    let mut twins = Twins::default();
    if !retries::all(bootstrap, route).iter().any(retries::is_safe) || retries::edits_limit(route) {
        return twins;
    }
    // An origin shares these routes, and the filter resends what goes through it.
    let can_have_twin = settings.origins.is_empty()
        && route.is_listed()
        && retries::imposed(bootstrap, route).iter().all(retries::is_safe)
        // A copy would have a second bucket of tokens.
        && !route.config.contains_type(".LocalRateLimit");
    for policy in policies {
        if !forbids_retries(policy) || (route.is_for_calls() && !policy.grpc) {
            continue;
        }
        twins.has_gap |= !can_have_twin || !policy.key_rule.is_only_in_headers();
        for header in policy.key_rule.headers().filter(|_| can_have_twin) {
            let methods = policy.methods.iter().map(|name| regex_lite::escape(name));
            let keyed = Keyed {
                header: header.into(),
                methods: methods.collect::<Vec<_>>().join("|"),
            };
            if !twins.wanted.contains(&keyed) {
                twins.wanted.push(keyed);
            }
        }
    }
    twins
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
        let Self { header, methods } = self;
        let conditions = part!("keyed_requests", header, methods);
        twin.list_mut(CONDITIONS)
            .extend_from_slice(items(&conditions));
        let mut policy = route.policy("retry_policy").clone();
        let listed = retries::split(policy.text("retry_on"));
        let safe: Vec<_> = listed.filter(retries::is_safe).collect();
        if !policy.is_null() {
            // A config dump leaves out an empty field.
            match safe.join(",") {
                none if none.is_empty() => policy.unset("retry_on"),
                list => policy.set("retry_on", list),
            }
            twin.set("route.retry_policy", policy);
        }
        if route.policy("hedge_policy").flag(HEDGE) {
            // With none, it would get its virtual host's.
            twin.set("route.hedge_policy", Mapping::new());
        }
        twin.push("request_headers_to_remove", MAX_RETRIES);
        twin.set(TWIN_MARK, true);
        twin
    }
}

/// Whether it is what `add` would write for this route.
pub fn is_faithful(twin: &Value, route: &Route) -> bool {
    Keyed::of(twin).is_some_and(|keyed| compare::same(twin, &keyed.twin_of(route)))
}
