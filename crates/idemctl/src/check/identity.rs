//! Whether the filters before ours leave it a way to tell users apart.

use idempotency_core::config::Policy;
use idempotency_core::model::Sources;
use idempotency_core::model::caller::{CallerSource, JWT_PAYLOAD, names};
use serde_norway::Value;

use super::finding::Place;
use super::site::FilterSite;
use crate::envoy::filters::{self, JWT_AUTHN};
use crate::envoy::{Message, TABLE};
use crate::settings::Settings;

const UNVERIFIED: &str = "jwt-not-verified";
const NAMES_A_CLAIM: &str = "`caller` names a JWT claim";
const DROP_THE_CLAIM: &str = "or take the claim out of `caller`";

/// One provider of a `jwt_authn` filter.
struct Provider<'a> {
    name: &'a str,
    config: &'a Value,
    /// Its filter's config.
    filter: &'a Value,
    /// Its claims are where the filter looks for them.
    has_claims: bool,
}

pub fn check(site: &FilterSite) {
    injected_credentials(site);
    hidden_api_keys(site);
    let is_renamed = (site.before.iter()).any(|filter| filter.text("name") == "idempotency_claims");
    let mut providers = Vec::new();
    let entries = site.before.iter();
    for filter in entries.flat_map(|entry| entry.find_all(JWT_AUTHN)) {
        for (name, config) in filter.at("providers").as_mapping().into_iter().flatten() {
            let place = config.text("payload_in_metadata");
            providers.push(Provider {
                name: name.as_str().unwrap_or_default(),
                config,
                filter,
                has_claims: place == JWT_PAYLOAD[3] || (is_renamed && !place.is_empty()),
            });
        }
    }
    if names_claim(&site.settings) && !site.before.iter().any(may_verify) {
        let cause = "no filter before this one verifies a JWT";
        unverified(cause, "put jwt_authn before it", &site.place);
    }
    for policy in site.settings.active() {
        for (index, provider) in providers.iter().enumerate() {
            lost_identity(policy, provider, &site.place);
            for other in &providers[..index] {
                overwritten_claims(policy, [other, provider], &site.place);
            }
        }
    }
}

/// For Kubernetes resources: `policies` are all of the `kind` that can verify a JWT.
pub fn check_resources(
    settings: &Settings,
    (kind, policies): (&str, &[&Value]),
    verifies_here: impl Fn(&Value) -> bool,
    place: &Place,
) {
    if !names_claim(settings) || policies.iter().any(|policy| verifies_here(policy)) {
        return;
    }
    let fix = format!("put the {kind} that verifies it in the input");
    match policies.is_empty() {
        true => place.warn(
            "not-checked",
            format!("{NAMES_A_CLAIM}, and the input has no {kind}"),
            format!("{fix}, {DROP_THE_CLAIM}"),
        ),
        false => unverified(&format!("no {kind} verifies a JWT here"), &fix, place),
    }
}

fn unverified(cause: &str, fix: &str, place: &Place) {
    place.error(
        UNVERIFIED,
        format!("{NAMES_A_CLAIM}, but {cause}, so it names nobody"),
        format!("{fix}, {DROP_THE_CLAIM}"),
    );
}

fn names_claim(settings: &Settings) -> bool {
    settings.caller_sources().any(|source| match source {
        CallerSource::Property(path) => path.iter().take(3).eq(&JWT_PAYLOAD[..3]),
        source => is_claim(source),
    })
}

pub fn is_claim(source: &CallerSource) -> bool {
    matches!(source, CallerSource::JwtClaim(_))
}

/// A filter whose config comes from elsewhere still says which types that may have.
fn may_verify(filter: &Value) -> bool {
    let mut types = filter.list("config_discovery.type_urls").iter();
    filters::is_kind(filter, "jwt_authn")
        || types.any(|url| url.as_str().is_some_and(|url| url.ends_with(JWT_AUTHN)))
}

/// Envoy Gateway adds credentials for the service late in the chain.
fn injected_credentials(site: &FilterSite) {
    let mut kinds = site.before.iter().flat_map(filters::kinds);
    let relies_on_it = |policy: &Policy| match &policy.caller {
        Some(sources) => (sources.iter()).any(|source| source.header() == Some("authorization")),
        None => true,
    };
    if kinds.any(|kind| kind == "credential_injector") && site.settings.active().any(relies_on_it) {
        site.place.error(
            "caller-header-changed",
            "credential_injector gives every request the same Authorization, so all users are one caller",
            "set `caller` to a claim or another header",
        );
    }
}

/// With `hide_credentials`, all that is left of an API key is the header that names its client.
fn hidden_api_keys(site: &FilterSite) {
    let of_routes = site.manager.at(TABLE).find_all(".ApiKeyAuthPerRoute");
    let filters = site
        .before
        .iter()
        .flat_map(|entry| entry.find_all(".ApiKeyAuth"));
    for filter in filters.chain(of_routes) {
        let client = filter.text("forwarding.header").to_lowercase();
        let is_hidden = |source: &CallerSource| {
            let mut headers = filter.each("key_sources.header").filter_map(Value::as_str);
            headers.any(|header| source.header() == Some(&header.to_lowercase()))
        };
        let merges_users = |policy: &Policy| {
            let loses_all =
                (policy.caller.iter()).any(|all| !all.is_empty() && all.iter().all(is_hidden));
            (loses_all || names_nobody(policy.caller.as_ref()))
                && !names::is_credential(client.as_bytes())
        };
        if filter.flag("forwarding.hide_credentials") && site.settings.active().any(merges_users) {
            site.place.error(
                "caller-header-changed",
                "api_key_auth hides the key, so all of its clients are one caller",
                "name its forwarding.header in `caller`",
            );
        }
    }
}

/// Whether it leaves users to be told apart by their credentials alone.
fn names_nobody(caller: Option<&Sources<CallerSource>>) -> bool {
    caller.is_none_or(|sources| {
        !sources.is_empty() && sources.iter().all(CallerSource::describes_connection)
    })
}

fn lost_identity(policy: &Policy, provider: &Provider, place: &Place) {
    let is_lost = |source: &CallerSource| match source {
        CallerSource::Header(header) => provider.strips(header),
        CallerSource::JwtClaim(_) => !provider.has_claims,
        _ => false,
    };
    let sources = || policy.caller.iter().flatten();
    let loses_some = sources().any(is_lost);
    let needs_credentials = loses_some || names_nobody(policy.caller.as_ref());
    if (loses_some && sources().all(is_lost))
        || (needs_credentials && !provider.has_claims && !provider.leaves_credential())
    {
        place.error(
            "jwt-strips-identity",
            format!(
                "jwt_authn provider {} leaves the filter no identity, so one caller could be \
                 given another's response",
                provider.name
            ),
            "set payload_in_metadata: payload on the provider, and leave `caller` out or name a \
             jwt_claim in it",
        );
    }
}

/// Of two tokens in one request, such as a service's and its user's, the filter sees one's claims.
fn overwritten_claims(policy: &Policy, pair: [&Provider; 2], place: &Place) {
    let [first, second] = pair;
    let reads_claims = policy.caller.iter().flatten().any(is_claim);
    let needs_claims = names_nobody(policy.caller.as_ref())
        && !(first.leaves_credential() && second.leaves_credential());
    if first.has_claims
        && second.has_claims
        && first.is_verified_with(second)
        && (reads_claims || needs_claims)
    {
        place.error(
            "jwt-merges-callers",
            format!(
                "jwt_authn providers {} and {} overwrite each other's claims, so users who share \
                 one of the two tokens can be given each other's responses",
                first.name, second.name
            ),
            "give each provider its own payload_in_metadata, and name the user's claims in \
             `caller` as properties",
        );
    }
}

impl Provider<'_> {
    /// In lower case.
    fn token_headers(&self) -> Vec<String> {
        let named = self.config.list("from_headers").iter();
        let mut headers: Vec<_> = named.map(|from| from.text("name").to_lowercase()).collect();
        if headers.is_empty() && !self.config.has("from_params") && !self.config.has("from_cookies")
        {
            headers.push("authorization".into());
        }
        headers
    }

    fn strips(&self, header: &str) -> bool {
        !self.config.flag("forward") && self.token_headers().iter().any(|name| name == header)
    }

    /// Whether its token or its subject stays where the filter takes it for a credential.
    fn leaves_credential(&self) -> bool {
        let is_credential = |name: &str| names::is_credential(name.as_bytes());
        let mut copies = self.config.list("claim_to_headers").iter();
        let mut cookies = self.config.list("from_cookies").iter();
        // A token in the query is a part of the fingerprint.
        let keeps_token = (self.config.flag("forward") || !self.config.has("from_params"))
            && (self.token_headers().iter()).all(|name| is_credential(name) && !self.strips(name))
            && cookies.all(|name| name.as_str().is_some_and(is_credential));
        keeps_token
            || is_credential(self.config.text("forward_payload_header"))
            || copies.any(|copy| {
                copy.text("claim_name") == "sub" && is_credential(copy.text("header_name"))
            })
    }

    /// Whether one request can have both verified, each for a token of its own.
    fn is_verified_with(&self, other: &Self) -> bool {
        let places = |provider: &Self| {
            let lists =
                ["from_params", "from_cookies"].map(|list| provider.config.at(list).clone());
            (provider.token_headers(), lists)
        };
        let names = |all: &Value, name| all.below("provider_name").any(|own| own == name);
        let takes_both = |part: &Value| {
            let all = part.at("requires_all");
            part.has("allow_missing_or_failed") || (names(all, self.name) && names(all, other.name))
        };
        places(self) != places(other)
            && (!std::ptr::eq(self.filter, other.filter)
                || self.filter.descendants().any(takes_both))
    }
}
