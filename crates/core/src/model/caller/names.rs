//! Which headers and cookies are credentials, judged by their names alone.
//!
//! Taking a harmless name for a credential only refuses a retry. Missing a credential can give one
//! caller another's response. So the first two lists are generous. `docs/callers.md` shows all four.

/// A name with one of these anywhere in its letters says who is calling, or for whom.
#[rustfmt::skip]
static STEMS: WordList<43> = WordList::new([
    "accesskey", "account", "apikey", "appkey", "assertion", "auth", "bearer", "behalf", "business",
    "cert", "clientid", "company", "consumer", "credential", "customer", "deviceid", "email",
    "identity", "impersonat", "jwt", "logged", "login", "member", "merchant", "oidc", "organi",
    "partner", "passw", "principal", "project", "remember", "saml", "secret", "seller", "sess",
    "stripecontext", "subscri", "tenan", "ticket", "token", "user", "vendor", "workspace",
]);

/// So does one with one of these as a whole word, alone or before `id`.
#[rustfmt::skip]
static WORDS: WordList<26> = WordList::new([
    "actor", "app", "application", "caller", "cookies", "env", "environment", "group",
    "key", "org", "owner", "profile", "realm", "role", "shop", "sid", "site", "ssid", "sso", "store",
    "sub", "subject", "team", "uid", "upn", "wallet",
]);

/// A name with one of these anywhere in its letters changes with each attempt, so is no credential.
#[rustfmt::skip]
static CHANGING_STEMS: WordList<17> = WordList::new([
    "attempt", "captcha", "csrf", "expir", "forgery", "hmac", "idempoten", "nonce",
    "requestverification", "retry", "secfetch", "signature", "telemetry", "timestamp",
    "useragent", "websocket", "xsrf",
]);

/// So does one whose last word is one of these, alone or before `id`.
#[rustfmt::skip]
static CHANGING_ENDINGS: WordList<14> = WordList::new([
    "correlation", "date", "exp", "iat", "ip", "jti", "nbf", "otp", "request", "sig", "span", "time",
    "trace", "version",
]);

/// A name with one of these holds a secret, whose value must never be stored.
#[rustfmt::skip]
static SECRET_STEMS: WordList<11> = WordList::new([
    "accesskey", "apikey", "assertion", "authorization", "bearer", "cookie", "credential", "passw",
    "secret", "sess", "token",
]);

/// So does one whose last word is one of these. `X-Auth-User` and `X-Key-Id` do not.
static SECRET_ENDINGS: WordList<5> = WordList::new(["auth", "authentication", "jwt", "key", "sid"]);

pub fn is_credential(name: &[u8]) -> bool {
    let name = Name::new(name);
    (name.has_stem(&STEMS) || name.has_word(name.words(), &WORDS))
        && !name.has_stem(&CHANGING_STEMS)
        && !name.has_changing_ending()
}

pub fn is_secret(name: &[u8]) -> bool {
    let name = Name::new(name);
    let last = name.words().next_back().unwrap_or_default();
    let is_last = |ending: &[u8]| last.eq_ignore_ascii_case(ending);
    name.has_stem(&SECRET_STEMS) || SECRET_ENDINGS.within(name.alphabet).any(is_last)
}

/// Every header of every keyed request is held against these lists. So each word has a bit set of its
/// letters, which rules most of them out at once.
struct WordList<const N: usize> {
    words: [&'static str; N],
    alphabets: [u32; N],
}

impl<const N: usize> WordList<N> {
    #[expect(clippy::indexing_slicing, reason = "it runs while compiling")]
    const fn new(words: [&'static str; N]) -> Self {
        let (mut alphabets, mut at) = ([0; N], 0);
        while at < N {
            alphabets[at] = alphabet_of(words[at].as_bytes());
            at += 1;
        }
        Self { words, alphabets }
    }

    /// The words that have no letter but these.
    fn within(&self, alphabet: u32) -> impl Iterator<Item = &[u8]> {
        let words = self.alphabets.iter().zip(&self.words);
        words.filter_map(move |(own, word)| (own & !alphabet == 0).then_some(word.as_bytes()))
    }
}

/// A bit for each letter, in either case. Other bytes may set any, which only rules out less.
const fn alphabet_of(mut text: &[u8]) -> u32 {
    let mut set = 0;
    while let [byte, rest @ ..] = text {
        (set, text) = (set | 1 << (*byte & 31), rest);
    }
    set
}

struct Name<'a> {
    text: &'a [u8],
    alphabet: u32,
}

impl<'a> Name<'a> {
    fn new(text: &'a [u8]) -> Self {
        let alphabet = alphabet_of(text);
        Self { text, alphabet }
    }

    fn words(&self) -> impl DoubleEndedIterator<Item = &'a [u8]> + Clone {
        let words = self.text.split(|byte| !byte.is_ascii_alphabetic());
        words.filter(|word| !word.is_empty())
    }

    /// Only letters count, in either case, so that `X-Api-Key`, `api_key` and `apiKey` read alike.
    fn has_stem<const N: usize>(&self, stems: &WordList<N>) -> bool {
        stems.within(self.alphabet).any(|stem| {
            let mut rest = self.text;
            while let [first, later @ ..] = rest {
                if stem.first() == Some(&first.to_ascii_lowercase()) {
                    let letters = rest.iter().filter(|byte| byte.is_ascii_alphabetic());
                    let start = letters.take(stem.len()).map(u8::to_ascii_lowercase);
                    if start.eq(stem.iter().copied()) {
                        return true;
                    }
                }
                rest = later;
            }
            false
        })
    }

    /// Whether one of these words of the name is listed, alone or before `id`.
    fn has_word<const N: usize>(
        &self,
        words: impl Iterator<Item = &'a [u8]> + Clone,
        list: &WordList<N>,
    ) -> bool {
        list.within(self.alphabet).any(|listed| {
            let mut parts = (words.clone()).filter_map(|word| word.split_at_checked(listed.len()));
            parts.any(|(start, end)| {
                start.eq_ignore_ascii_case(listed) && (end.is_empty() || is_id(end))
            })
        })
    }

    fn has_changing_ending(&self) -> bool {
        let last = self.words().rfind(|word| !is_id(word));
        self.has_word(last.into_iter(), &CHANGING_ENDINGS)
    }
}

fn is_id(word: &[u8]) -> bool {
    word.eq_ignore_ascii_case(b"id")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_show_each_list_whole() {
        let docs = include_str!("../../../../../docs/callers.md");
        for list in [
            &STEMS.words[..],
            &WORDS.words,
            &CHANGING_STEMS.words,
            &CHANGING_ENDINGS.words,
        ] {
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
