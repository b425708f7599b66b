//! The filter's neighbours in `http_filters`.

use idempotency_core::config::{Module, Policy, Role};
use idempotency_core::model::Sources;
use idempotency_core::model::caller::CallerSource;
use serde_norway::Value;

use super::{Findings, Site};
use crate::envoy::message::Message;
use crate::envoy::plugin::{HOLD_FLAG, Plugin};
use crate::envoy::{self, JWT_AUTHN, filter_kinds, order, routes};
use crate::settings::Settings;

const NAME_THE_CALLER: &str = "set `caller` (`idemctl add --config`) to what identifies a user: \
    [{\"header\": \"Authorization\"}], or, if the token is the user's own, [{\"jwt_claim\": \"iss\"}, \
    {\"jwt_claim\": \"sub\"}] with payload_in_metadata: payload";

pub fn check(site: &Site, found: &mut Findings) {
    body_access(site, found);
    later_filters(site, found);
    upgrades(site, found);
    converters(site, found);
    injected_credentials(site, found);
    let is_renamed = site
        .before
        .iter()
        .any(|it| it.text("name") == "idempotency_claims");
    let exposes_claims = |provider: &Value| match provider.text("payload_in_metadata") {
        "" => false,
        name => is_renamed || name == "payload",
    };
    let providers: Vec<_> = site
        .before
        .iter()
        .flat_map(|filter| filter.find_all(JWT_AUTHN))
        .flat_map(|filter| filter.at("providers").as_mapping().into_iter().flatten())
        .collect();
    let verifiers = site.before.iter().flat_map(|it| it.find_all(JWT_AUTHN));
    let admits_others =
        |part: &Value| part.has("allow_missing") || part.has("allow_missing_or_failed");
    if providers.is_empty() || verifiers.flat_map(Value::descendants).any(admits_others) {
        unset_caller(site.settings, found);
    }
    // Providers overwrite each other's claims.
    let has_users_claims = providers
        .iter()
        .any(|(_, provider)| exposes_claims(provider) && reads_authorization(provider));
    for (name, provider) in providers {
        let name = name.as_str().unwrap_or_default();
        identity(site, name, provider, exposes_claims(provider), found);
        if exposes_claims(provider) && !reads_authorization(provider) {
            side_token(site, name, has_users_claims, found);
        }
    }
}

/// For requests that may come without a verified JWT.
pub fn unset_caller(settings: &Settings, found: &mut Findings) {
    if settings.active().any(|policy| policy.caller.is_none()) {
        found.warn(
            "caller-unset",
            "`caller` is unset, so callers are told apart by Authorization, X-API-Key or the whole \
             Cookie header: a retry with a new token or any changed cookie runs again, and users \
             who sign in another way can be given each other's responses",
            "set `caller` (`idemctl add --config`) to what stays the same for a user, such as \
             [{\"cookie\": \"session\"}], [{\"header\": \"X-Auth-Token\"}] or [{\"jwt_claim\": \
             \"iss\"}, {\"jwt_claim\": \"sub\"}]; [] if there is only one caller",
        );
    }
}

pub fn only_peer(settings: &Settings, found: &mut Findings) {
    let is_peer =
        |it: &CallerSource| matches!(it, CallerSource::Property(path) if path[0] == "connection");
    let mut callers = settings.active().filter_map(|it| it.caller.as_ref());
    if callers.any(|sources| !sources.is_empty() && sources.iter().all(is_peer)) {
        found.warn(
            "caller-is-only-peer",
            "`caller` names only the calling workload, so all users that it calls for are one caller",
            "unless it calls only for itself, add what names the user, such as {\"header\": \"x-user\"}",
        );
    }
}

/// Envoy Gateway adds credentials for the service late in the chain.
fn injected_credentials(site: &Site, found: &mut Findings) {
    let injects = site
        .before
        .iter()
        .any(|it| filter_kinds(it).contains(&"credential_injector"));
    let names_it = |sources: &Sources<CallerSource>| {
        sources
            .iter()
            .any(|it| it.header() == Some("authorization"))
    };
    if injects
        && site
            .settings
            .active()
            .any(|it| it.caller.as_ref().is_none_or(names_it))
    {
        found.error(
            "caller-header-changed",
            "credential_injector gives every request the same Authorization, so all users are one caller",
            "set `caller` to a claim or another header",
        );
    }
}

/// An upgrade's own `filters` take the place of `http_filters`.
fn upgrades(site: &Site, found: &mut Findings) {
    for upgrade in site.manager.config.list("upgrade_configs") {
        let (kind, plugins) = (upgrade.text("upgrade_type"), Plugin::find_all(upgrade));
        if !upgrade.list("filters").is_empty()
            && !kind.eq_ignore_ascii_case("CONNECT")
            && !plugins.iter().any(|plugin| plugin.role() == Role::Filter)
        {
            found.warn(
                "upgrade-unprotected",
                format!(
                    "the upgrade {kind} has its own filters, without this one, so a keyed request \
                     that asks for it runs every time"
                ),
                "copy the idempotency filter into that list, or remove the list",
            );
        }
    }
}

pub fn has_reader(site: &Site) -> bool {
    let previous = site.before.last().map(Plugin::find_all).unwrap_or_default();
    previous.iter().any(|plugin| plugin.role() == Role::Reader)
}

fn body_access(site: &Site, found: &mut Findings) {
    if site.plugin.module == Module::Wasm
        && !site.plugin.config.flag(HOLD_FLAG)
        && !has_reader(site)
    {
        found.error(
            "no-flag-no-reader",
            "the filter cannot read a body while it holds the headers, so keyed requests time out",
            format!("set {HOLD_FLAG}: true, or put a plugin in the reader role directly before it"),
        );
    }
}

fn converters(site: &Site, found: &mut Findings) {
    let lets_calls_pass = site.settings.active().any(|policy| !policy.grpc);
    for kind in site
        .before
        .iter()
        .filter_map(order::converter)
        .filter(|_| lets_calls_pass)
    {
        found.warn(
            "grpc-bypass",
            format!("{kind} turns requests into gRPC calls, which pass unprotected"),
            format!(
                "move {kind} after the filter, and copy it to any origin; or use the native \
                 module with \"grpc\": true"
            ),
        );
    }
    let frees = |policy: &Policy| {
        [429, 500, 503]
            .iter()
            .any(|it| !policy.unknown_statuses.contains(*it))
    };
    if site.after.iter().any(order::maps_statuses) && site.settings.active().any(frees) {
        found.warn(
            "grpc-status-frees-key",
            "UNAVAILABLE and its like can follow a commit, but their HTTP statuses free the key",
            r#"set "unknown_statuses": [429, 499, "5xx"]"#,
        );
    }
}

fn later_filters(site: &Site, found: &mut Findings) {
    let clusters = site.settings.forward_clusters();
    let is_on_origin = |kinds: &[&str], cluster: &&str| {
        let origins = envoy::managers_behind(site.bootstrap, cluster);
        let mut filters = origins.iter().flat_map(|it| it.filters());
        filters.any(|it| !kinds.is_empty() && filter_kinds(it) == kinds)
    };
    let has_cors = site
        .before
        .iter()
        .any(|it| filter_kinds(it).contains(&"cors"));
    let is_idle = |kind: &&str| {
        ["cors", "fault"].contains(kind) && routes::is_sidecar_inbound(site.manager.config)
    };
    for filter in site.after {
        let (name, kinds) = (filter.text("name"), filter_kinds(filter));
        let fix = format!("move {name} before the idempotency filter");
        let is_skipped = !clusters.iter().all(|it| is_on_origin(&kinds, it));
        if kinds.contains(&"router")
            || (has_cors && kinds.contains(&"cors"))
            || kinds.iter().any(is_idle)
        {
            continue;
        } else if order::is_gate(filter) {
            let skipped = if is_skipped {
                "keyed requests and replays"
            } else {
                "replays"
            };
            let problem = format!("{name} stands after the filter, so {skipped} skip it");
            found.error("gate-after-filter", problem, fix);
        } else if is_skipped {
            let problem = format!("{name} stands after the filter, so keyed requests skip it");
            let copy = format!("copy {name} to the origin's http_filters");
            match order::converter(filter) {
                Some(_) => found.warn("filter-skipped", problem, copy),
                None => found.warn("filter-skipped", problem, format!("{fix}, or {copy}")),
            }
        }
    }
}

fn token_headers(provider: &Value) -> Vec<&str> {
    let named = provider.list("from_headers").iter();
    let mut headers: Vec<_> = named.map(|from| from.text("name")).collect();
    if headers.is_empty() && !provider.has("from_params") && !provider.has("from_cookies") {
        headers.push("authorization");
    }
    headers
}

fn reads_authorization(provider: &Value) -> bool {
    let headers = token_headers(provider);
    headers
        .iter()
        .any(|it| it.eq_ignore_ascii_case("authorization"))
}

/// A token from elsewhere than `Authorization` may be a service's, sent for many users.
fn side_token(site: &Site, name: &str, hides_users_claims: bool, found: &mut Findings) {
    let problem = format!(
        "jwt_authn provider {name} does not take its token from Authorization; if users share \
         that token, its claims make them one caller, who is given the others' responses"
    );
    let is_claim = |source: &CallerSource| matches!(source, CallerSource::JwtClaim(_));
    for policy in site.settings.active() {
        match &policy.caller {
            None => found.error("jwt-merges-callers", &problem, NAME_THE_CALLER),
            Some(sources) if hides_users_claims && sources.iter().any(is_claim) => found.warn(
                "jwt-merges-callers",
                &problem,
                "give each provider its own payload_in_metadata, and name the user's claim in \
                 `caller` as a property",
            ),
            Some(_) => {}
        }
    }
}

fn identity(site: &Site, name: &str, provider: &Value, has_claims: bool, found: &mut Findings) {
    let token_headers = token_headers(provider);
    let holds_token = |header: &str| token_headers.iter().any(|h| h.eq_ignore_ascii_case(header));
    let strips = |header: &str| holds_token(header) && !provider.flag("forward");
    let default_sees_token = provider.has("from_cookies")
        || ["authorization", "x-api-key"]
            .iter()
            .any(|h| holds_token(h) && !strips(h));
    let is_lost = |source: &CallerSource| match source {
        CallerSource::Header(header) => strips(header),
        CallerSource::JwtClaim(_) => !has_claims,
        _ => false,
    };
    let fix = match reads_authorization(provider) {
        true => {
            "set payload_in_metadata: payload on the provider, and leave `caller` out or name \
             a jwt_claim in it"
        }
        false => NAME_THE_CALLER,
    };
    for policy in site.settings.active() {
        let (all_lost, some_lost) = match &policy.caller {
            None if has_claims => continue,
            None => (!default_sees_token, true),
            Some(sources) => (sources.iter().all(is_lost), sources.iter().any(is_lost)),
        };
        if all_lost && some_lost {
            let problem = format!(
                "jwt_authn provider {name} leaves the filter no identity, so one caller could be \
                 given another's response"
            );
            found.error("jwt-strips-identity", problem, fix);
        } else if some_lost {
            let problem = format!(
                "the filter does not see the identity that jwt_authn provider {name} verified, \
                 so a retry with a refreshed token may run again"
            );
            found.warn("jwt-identity-unused", problem, fix);
        }
    }
}
