//! Which headers and cookies are credentials, judged by their names alone.
//!
//! Taking a harmless name for a credential only refuses a retry. Missing a credential can give one
//! caller another's response. So the first two lists are generous. `docs/callers.md` shows all four.

/// A name with one of these anywhere in its letters says who is calling, or for whom.
#[rustfmt::skip]
const STEMS: [&str; 43] = [
    "accesskey", "account", "apikey", "appkey", "assertion", "auth", "bearer", "behalf", "business",
    "cert", "clientid", "company", "consumer", "credential", "customer", "deviceid", "email",
    "identity", "impersonat", "jwt", "logged", "login", "member", "merchant", "oidc", "organi",
    "partner", "passw", "principal", "project", "remember", "saml", "secret", "seller", "sess",
    "stripecontext", "subscri", "tenan", "ticket", "token", "user", "vendor", "workspace",
];

/// So does one with one of these as a whole word, alone or before `id`.
#[rustfmt::skip]
const WORDS: [&str; 26] = [
    "actor", "app", "application", "caller", "cookies", "env", "environment", "group",
    "key", "org", "owner", "profile", "realm", "role", "shop", "sid", "site", "ssid", "sso", "store",
    "sub", "subject", "team", "uid", "upn", "wallet",
];

/// A name with one of these anywhere in its letters changes with each attempt, so is no credential.
#[rustfmt::skip]
const CHANGING_STEMS: [&str; 17] = [
    "attempt", "captcha", "csrf", "expir", "forgery", "hmac", "idempoten", "nonce",
    "requestverification", "retry", "secfetch", "signature", "telemetry", "timestamp",
    "useragent", "websocket", "xsrf",
];

/// So does one whose last word is one of these, alone or before `id`.
#[rustfmt::skip]
const CHANGING_ENDINGS: [&str; 14] = [
    "correlation", "date", "exp", "iat", "ip", "jti", "nbf", "otp", "request", "sig", "span", "time",
    "trace", "version",
];

/// A name with one of these holds a secret, whose value must never be stored.
#[rustfmt::skip]
const SECRET_STEMS: [&str; 11] = [
    "accesskey", "apikey", "assertion", "authorization", "bearer", "cookie", "credential", "passw",
    "secret", "sess", "token",
];

/// So does one whose last word is one of these. `X-Auth-User` and `X-Key-Id` do not.
const SECRET_ENDINGS: [&str; 5] = ["auth", "authentication", "jwt", "key", "sid"];

pub fn is_credential(name: &[u8]) -> bool {
    let letters = letters(name);
    let is_named = has_stem(&letters, &STEMS) || words(name).any(|word| is_among(word, &WORDS));
    is_named && !has_stem(&letters, &CHANGING_STEMS) && !has_changing_ending(name)
}

pub fn is_secret(name: &[u8]) -> bool {
    let last = words(name).next_back().unwrap_or_default();
    let is_last = |ending: &&str| last.eq_ignore_ascii_case(ending.as_bytes());
    has_stem(&letters(name), &SECRET_STEMS) || SECRET_ENDINGS.iter().any(is_last)
}

/// In lower case, so that `X-Api-Key`, `api_key` and `apiKey` read alike.
fn letters(name: &[u8]) -> Vec<u8> {
    let letters = name.iter().filter(|byte| byte.is_ascii_alphabetic());
    letters.map(u8::to_ascii_lowercase).collect()
}

fn words(name: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let words = name.split(|byte| !byte.is_ascii_alphabetic());
    words.filter(|word| !word.is_empty())
}

fn has_stem(letters: &[u8], stems: &[&str]) -> bool {
    // Every header of every keyed request comes here. So a bit set of the name's letters first
    // rules out the stems that have a letter which it lacks.
    let alphabet = |text: &[u8]| text.iter().fold(0u32, |set, byte| set | 1 << (byte & 31));
    let present = alphabet(letters);
    stems.iter().map(|stem| stem.as_bytes()).any(|stem| {
        stem.iter().all(|byte| present & 1 << (byte & 31) != 0)
            && letters.windows(stem.len()).any(|window| window == stem)
    })
}

fn is_among(word: &[u8], list: &[&str]) -> bool {
    let before_id = word.split_last_chunk::<2>();
    let before_id = before_id.filter(|(_, end)| end.eq_ignore_ascii_case(b"id"));
    list.iter().map(|listed| listed.as_bytes()).any(|listed| {
        word.eq_ignore_ascii_case(listed)
            || before_id.is_some_and(|(start, _)| start.eq_ignore_ascii_case(listed))
    })
}

fn has_changing_ending(name: &[u8]) -> bool {
    let last = words(name).rfind(|word| !word.eq_ignore_ascii_case(b"id"));
    last.is_some_and(|word| is_among(word, &CHANGING_ENDINGS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_show_each_list_whole() {
        let docs = include_str!("../../../../../docs/callers.md");
        for list in [&STEMS[..], &WORDS, &CHANGING_STEMS, &CHANGING_ENDINGS] {
            assert!(
                docs.contains(&format!("| {} |", list.join(" "))),
                "{list:?}"
            );
        }
    }

    #[test]
    fn names_that_say_who_is_calling_are_credentials() {
        for name in "Authorization Proxy-Authorization X-Auth-Token X-Goog-Api-Key X-Tenant-Id \
            Tenant Stripe-Account Stripe-Context X-Org X-Shopify-Shop-Domain X-Forwarded-User \
            sessionid PHPSESSID JSESSIONID connect.sid ASP.NET_SessionId .AspNetCore.Cookies \
            __Secure-next-auth.session-token wordpress_logged_in_5c01 _oauth2_proxy orgId apikey \
            Ocp-Apim-Subscription-Key X-Amz-Security-Token X-Auth-Request-Id-Token X-Client-Id \
            OpenAI-Organization OpenAI-Project PayPal-Auth-Assertion X-On-Behalf-Of X-Team-ID \
            X-Forwarded-Client-Cert X-Consumer-Username X-Update-Token X-MS-CLIENT-PRINCIPAL"
            .split_whitespace()
        {
            assert!(is_credential(name.as_bytes()), "{name}");
        }
    }

    #[test]
    fn a_secret_is_told_from_an_id() {
        for name in "X-Auth X-Auth-Key Ocp-Apim-Subscription-Key X-Session-Id X-User-Jwt \
            Cf-Access-Jwt-Assertion X-Auth-Token"
            .split_whitespace()
        {
            assert!(is_secret(name.as_bytes()), "{name}");
        }
        for name in ["X-Auth-User", "X-Customer", "X-Key-Id", "X-Jwt-Claim-Sub"] {
            assert!(!is_secret(name.as_bytes()), "{name}");
        }
    }

    #[test]
    fn names_that_change_with_each_attempt_or_say_nothing_are_not() {
        for name in "User-Agent X-Stripe-Client-User-Agent X-Stripe-Client-Telemetry X-CSRF-Token \
            csrftoken XSRF-TOKEN __RequestVerificationToken X-Auth-Nonce X-Auth-Signature \
            X-Amz-Date X-Auth-Date X-Auth-Timestamp traceparent X-Cloud-Trace-Context X-Request-Id \
            X-User-Request-Id X-App-RequestId X-Stainless-Retry-Count X-Goog-Api-Client \
            amz-sdk-request amz-sdk-invocation-id X-Envoy-Attempt-Count Sec-Fetch-User \
            Sec-Fetch-Site Sec-WebSocket-Key Idempotency-Key I-Twilio-Idempotency-Token session.sig \
            X-App-Version X-Jwt-Claim-Exp X-Shopify-Hmac-Sha256 Content-Type Accept Origin Referer \
            X-Forwarded-For X-Envoy-Internal baggage _ga theme AWSALB"
            .split_whitespace()
        {
            assert!(!is_credential(name.as_bytes()), "{name}");
        }
    }
}
