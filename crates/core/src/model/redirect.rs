//! A client that follows a 307 or 308 sends the same key and body to its `Location`. This tells
//! such a request from one that reuses a key.

use super::target::{Target, host_of};
use super::{Details, Headers, Record, State};

/// How a request relates to a stored redirect that was not its own answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redirected {
    /// The redirect leads to this request's target.
    Here,
    /// It leads to another, but this request may be the end of a longer chain.
    Elsewhere,
}

/// `None` unless `found` holds a redirect of another request with the same method and body. `ours`
/// is the record that the request would write.
pub fn redirected(found: &Record, ours: &Record, headers: &Headers) -> Option<Redirected> {
    let has_ended = matches!(found.stamp.state, State::Completed | State::NotKept);
    let response = found.response.as_ref().filter(|_| has_ended)?;
    let (earlier, own) = (&*found.details, &*ours.details);
    let is_repeat = matches!(response.status, 307 | 308)
        && (earlier.method.is_empty() || earlier.method == own.method)
        && (earlier.body_checksum).is_none_or(|sum| Some(sum) == own.body_checksum);
    let location = response.headers.get("location").filter(|_| is_repeat)?;
    let location = Location::resolve(location, earlier);
    let leads_here = location.is_target_of(headers);
    // A fingerprint has no scheme, so it cannot tell a request from its own redirect to HTTPS.
    let changes_scheme = earlier.scheme != own.scheme
        && !earlier.scheme.is_empty()
        && location.scheme.eq_ignore_ascii_case(own.scheme.as_bytes());
    match (found.fingerprint == ours.fingerprint, leads_here) {
        (true, true) if changes_scheme => Some(Redirected::Here),
        (true, _) => None,
        (false, true) => Some(Redirected::Here),
        (false, false) => Some(Redirected::Elsewhere),
    }
}

struct Location<'a> {
    /// Each is empty if it is not known.
    scheme: &'a [u8],
    host: Vec<u8>,
    /// With its query.
    path: Vec<u8>,
}

impl<'a> Location<'a> {
    fn resolve(location: &'a [u8], base: &Details) -> Self {
        let (url, _) = split_before(location.trim_ascii(), b"#");
        let (scheme, rest) = match split_before(url, b":/?") {
            (scheme, [b':', rest @ ..]) => (scheme, rest),
            _ => (&b""[..], url),
        };
        let base_path = base.path.as_bytes();
        let folder = memchr::memrchr(b'/', base_path).and_then(|end| base_path.get(..=end));
        let (host, path) = match rest {
            [b'/', b'/', rest @ ..] => {
                let (authority, path) = split_before(rest, b"/?");
                let below_root = path.strip_prefix(b"/").unwrap_or(path);
                (Some(host_of(authority)), [b"/", below_root].concat())
            }
            [b'/', ..] => (None, rest.into()),
            [] | [b'?', ..] => (None, [base_path, rest].concat()),
            _ => (None, [folder.unwrap_or(b"/"), rest].concat()),
        };
        let host = host.unwrap_or_else(|| base.host.as_bytes().into());
        Self { scheme, host, path }
    }

    /// Clients differ in what they escape, so that does not count. A final slash does.
    fn is_target_of(&self, headers: &Headers) -> bool {
        let own = Headers::from_iter([(":path", &self.path)]);
        let (wanted, sent) = (Target::of(&own), Target::of(headers));
        let decoded = percent_encoding::percent_decode;
        (self.host.is_empty() || self.host == sent.host())
            && wanted.segments() == sent.segments()
            && wanted.path.ends_with(b"/") == sent.path.ends_with(b"/")
            && decoded(wanted.query).eq(decoded(sent.query))
    }
}

fn split_before<'a>(text: &'a [u8], marks: &[u8]) -> (&'a [u8], &'a [u8]) {
    let at = text.iter().position(|byte| marks.contains(byte));
    text.split_at(at.unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Text;

    #[test]
    fn a_location_is_resolved_as_clients_resolve_it() {
        let base = Details {
            host: Text::new(b"shop"),
            path: Text::new(b"/v1/pay"),
            ..Details::default()
        };
        for (location, host, path, expected) in [
            ("/v1/pay/", "shop:8080", "/v1/pay/", true),
            (
                "https://Shop:443/v2/pay?a=%62#top",
                "shop",
                "/v2/pay?a=b",
                true,
            ),
            ("//eu.shop?a", "eu.shop", "/?a", true),
            ("../v2/caf\u{e9}", "shop", "/v2/caf%C3%A9", true),
            ("?again=a:b", "shop", "/v1/pay?again=a:b", true),
            ("/v1/pay/", "shop", "//v1/pay", false),
            ("/v1/pay/", "shop", "/v1/pay/?more", false),
            ("/v1/pay/", "other", "/v1/pay/", false),
        ] {
            let headers = Headers::from_iter([(":authority", host), (":path", path)]);
            let resolved = Location::resolve(location.as_bytes(), &base);
            assert_eq!(
                resolved.is_target_of(&headers),
                expected,
                "{location} {path}"
            );
        }
    }
}
