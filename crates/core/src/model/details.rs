//! What a record says about its operation. No credential, body or key is among it.

use super::digest::{FieldHasher, ShortDigest};
use super::key::{Key, KeyRule};
use super::target::Target;
use super::{Headers, History, Holder, LaterFields, Millis, RunId, Text};

/// In a record of format 1 or 2, the fields that it had no place for are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// Only if the service was told the id.
    pub run: Option<RunId>,
    pub key: Option<KeyDigest>,
    pub method: Text,
    pub scheme: Text,
    pub host: Text,
    pub path: Text,
    pub route: Text,
    /// The Envoy cluster that it was routed to.
    pub service: Text,
    pub request_id: Text,
    pub label: Text,
    /// Only if `caller` did not name the caller. A retry must then have the same credentials.
    pub credentials: Option<ShortDigest>,
    /// One of those in [`fingerprint`](super::fingerprint), or a later version's.
    pub fingerprint_algorithm: u8,
    /// Tells whether a request that follows a redirect has the same body.
    pub body_checksum: Option<u32>,
    /// A lookup was in force, so the service was keeping run ids.
    pub had_lookup: bool,
    /// Its response is a lookup's answer, which never passed the route.
    pub from_lookup: bool,
    /// The store lost it, and a worker wrote it back. A later run may have been lost too, so its
    /// key never runs again, whatever a lookup or the policy says.
    pub restored: bool,
    /// How long the key had to live when the outcome became unknown. Less what it has left now,
    /// this says how long ago that was, by the store's own clock.
    pub unknown_with_left: Millis,
    pub history: History,
    /// Only in a reservation.
    pub holder: Option<Holder>,
    pub later_fields: LaterFields,
}

impl Details {
    /// A record never holds its key, so a request id that is also the key is left out.
    pub fn of_request(headers: &Headers, rule: &KeyRule) -> Self {
        let target = Target::of(headers);
        let request_id = headers.get("x-request-id");
        let request_id = request_id.filter(|id| !rule.is_sent_as(headers, id));
        Self {
            method: Text::new(target.method),
            scheme: Text::new(scheme_of(headers)),
            host: Text::new(&target.host()),
            path: Text::new(target.path),
            request_id: Text::new(request_id.unwrap_or_default()),
            ..Self::default()
        }
    }

    /// A restored record does not say where its request went. A retry with its fingerprint does.
    pub fn take_target_of(&mut self, retry: &Self) {
        self.method.clone_from(&retry.method);
        self.scheme.clone_from(&retry.scheme);
        self.host.clone_from(&retry.host);
        self.path.clone_from(&retry.path);
    }
}

/// The scheme that the service is told. A client can write the header, so only these two are kept.
fn scheme_of(headers: &Headers) -> &'static [u8] {
    let sent = headers.list("x-forwarded-proto").next();
    let sent = sent.or_else(|| headers.get(":scheme")).unwrap_or_default();
    let mut known = [&b"http"[..], b"https"].into_iter();
    (known.find(|scheme| sent.eq_ignore_ascii_case(scheme))).unwrap_or_default()
}

/// Lets an operator search for a key's records without knowing the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyDigest(pub ShortDigest);

impl KeyDigest {
    pub fn of(key: &Key) -> Self {
        let mut hasher = FieldHasher::new("key alone");
        hasher.field(key.as_bytes());
        Self(hasher.finish_short())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Sources;
    use crate::model::key::{KeyFormat, KeySource};

    #[test]
    fn a_request_id_that_is_the_key_is_left_out_and_so_is_the_query() {
        let lines = [
            (":path", "/pay?token=1"),
            ("x-request-id", "r"),
            ("same", "r"),
        ];
        let details = |key_header: &str| {
            let sources = Sources::all_of([KeySource::Header(key_header.into())]);
            let format = KeyFormat::Any;
            Details::of_request(&lines.into_iter().collect(), &KeyRule::new(sources, format))
        };
        assert_eq!(details("other").path, Text::new(b"/pay"));
        assert_eq!(details("other").request_id, Text::new(b"r"));
        assert_eq!(details("x-request-id").request_id, Text::default());
        assert_eq!(details("same").request_id, Text::default());
    }
}
