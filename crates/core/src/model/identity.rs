//! Which record a request belongs to.
//!
//! The hashes described here are part of the stored format: a changed id runs a retry again, and a
//! changed fingerprint refuses it. `tests/golden/` holds examples of both.
//!
//! The id and the fingerprint are each SHA-256 over a list of fields. A field is its length, as
//! four bytes in big-endian order, and then its bytes.
//!
//! # The id
//!
//! The id finds the record. Its fields are:
//!
//! 1. `record`.
//! 2. Three for each value that identifies the caller: kind, name and value. An empty value adds
//!    none, and so an anonymous caller has none.
//! 3. `key`, or `observed key` in observe mode, and then the key without its quoting.
//! 4. With `key_scope: "endpoint"`: the host, the method, and each segment of the path. Segments
//!    are percent-decoded, and empty and dot segments are resolved. With `"request"`: the
//!    fingerprint below, by SHA-256 alone and before any further hashing.
//!
//! In the global scope, `global record` stands for the first two, and a UUID is in lower case. A
//! key of several parts is `00` and the hash of `key of parts` and each part, in the order header,
//! query, form, JSON, and then by name. An object or array is `00` and the hash of `key of content`
//! and its JSON form below. A part that would be no valid key is `00` and the hash of `key of text`
//! and that text. No other key can start with `00`.
//!
//! | Caller | Kind | Name | Value |
//! |---|---|---|---|
//! | A header | `header` | its name in lower case | each line in turn |
//! | A cookie | `cookie` | its name | each value in turn |
//! | A JWT claim | `jwt_claim` | its name | its value |
//! | A property | `property` | its path, joined by NUL bytes | its value; `source.address` without its port |
//! | By default, a JWT with no subject | `jwt` | empty | all its claims |
//! | `"caller": []` | `shared` | empty | `all` |
//!
//! A request that follows a stored 307 or 308 has a record of its own, whose id is the hash of
//! `redirected` and the redirect's id. The redirect's record then lasts twice the `ttl`, to outlast
//! it.
//!
//! Listed sources, with those that a `first` chose, are sorted by kind, in the table's order, and
//! then by name. The default rule takes the claims `iss` and `sub`, or the headers `authorization`
//! and `x-api-key`, or the header `cookie`.
//!
//! Claims and properties have this frozen encoding, so that every host gives a caller one id.
//! Numbers are little-endian.
//!
//! | Value | Bytes |
//! |---|---|
//! | Null, text, boolean | None; the text; `00` or `01` |
//! | Number | Eight: a double, or a signed integer for Envoy's own, such as a port |
//! | Map | Rows of name and encoded value, sorted bytewise, without null members |
//! | List | Rows of encoded element and an empty cell, sorted unless nested 16 deep or more |
//!
//! Rows are written as their count and each cell's length, in four bytes each, then each cell
//! followed by a NUL.
//!
//! # The fingerprint
//!
//! The fingerprint tells a retry from another request. Its fields are `request`, the host, the
//! method, the path as it was sent, the query without its `?`, and then the first of these that
//! applies:
//!
//! | When | Fields |
//! |---|---|
//! | `fingerprint` is `"none"` | `none` |
//! | The body is a well-formed multipart form, and its boundary is ignored | `multipart`, then the bytes before, between and after each `--boundary` |
//! | `fingerprint` is `"json"`, and the body is JSON | `json`, then the body without spacing or ignored members, with members stably sorted by name and a comma after every member and element |
//! | Otherwise | `bytes`, then the body |
//!
//! From format 3, a field of the body that is longer than 128 bytes is its length plus 2^31, and
//! then its BLAKE3 hash. A record with such a field names algorithm 1. A request that finds one of
//! algorithm 0 is compared by that too.
//!
//! In both hashes the host is in lower case and has no port. An ignored host or query is an empty
//! field. Where `forward` is set and no route matches, the fingerprint is hashed again, after the
//! field `unrouted request`, so that it matches no routed request's record. A gRPC call's is hashed
//! again after `grpc call`. In the global scope, its first 16 bytes give way to those of the hash
//! of the id's first two items, `owner` and the id; they tell another caller from another request.
//!
//! # Reservations
//!
//! A random key has a second entry, which is found without the caller and says which record the key
//! is for. Its id is the hash of `operation` (or `observed operation`), the key, host, method and
//! path. A request runs only if it holds both. They may be on different shards, so a fresh key
//! sends two Creates together and waits once.
//!
//! | The reservation | The request |
//! |---|---|
//! | Is absent, or its own record's | Writes it |
//! | Is that of a caller who is known to be another | Writes one for both, which names no record and so stays until it expires |
//! | Names a record that is released or absent | Leaves a release marker in that record, then takes the reservation over by a swap |
//! | Is any other | Releases its own record, and gets `caller-mismatch` |
//!
//! The marker stops a claim that is still on its way. A crash between the two writes strands
//! nothing: a reservation without its record is taken over. A reservation is not renewed when its
//! record is resolved later, so it can end up to one `ttl` before that record.

use super::caller::Caller;
use super::digest::FieldHasher;
use super::key::Key;
use super::target::Target;
use super::{Headers, RecordId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyScope {
    Caller,
    Endpoint,
    Request,
    Global,
}

/// The settings that a record's id depends on, besides `caller`.
#[derive(Clone, Copy)]
pub struct Scope {
    pub kind: KeyScope,
    pub by_host: bool,
    pub observed: bool,
}

impl Scope {
    pub fn record_id(self, caller: &Caller, key: &Key, headers: &Headers) -> RecordId {
        let is_global = self.kind == KeyScope::Global;
        let mut hasher = match is_global {
            true => FieldHasher::new("global record"),
            false => caller.hasher(),
        };
        let tag = if self.observed { "observed key" } else { "key" };
        hasher.field(tag.as_bytes());
        match is_global {
            true => hasher.field(key.caseless().as_bytes()),
            false => hasher.field(key.as_bytes()),
        };
        if let Some(request) = &key.request {
            hasher.field(request);
        }
        if self.kind == KeyScope::Endpoint {
            let target = Target::of(headers);
            hasher.field(&self.host(&target)).field(target.method);
            // Normalised, so that a retry with a trailing slash finds the record and is refused.
            for segment in target.segments() {
                hasher.field(&segment);
            }
        }
        RecordId(hasher.finish())
    }

    /// Where a random key's [reservation](super::Holder) is. It is the same for every caller.
    pub fn reservation_id(self, key: &Key, headers: &Headers) -> RecordId {
        let target = Target::of(headers);
        let mut hasher = FieldHasher::new(match self.observed {
            true => "observed operation",
            false => "operation",
        });
        hasher.field(key.as_bytes()).field(&self.host(&target));
        hasher.field(target.method).field(target.path);
        RecordId(hasher.finish())
    }

    fn host(self, target: &Target) -> Vec<u8> {
        match self.by_host {
            true => target.host(),
            false => Vec::new(),
        }
    }
}

impl RecordId {
    /// This record holds a redirect. The request that follows it gets the record with this id.
    pub fn after_redirect(&self) -> Self {
        let mut hasher = FieldHasher::new("redirected");
        hasher.field(&self.0);
        Self(hasher.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::model::property::NoProperties;

    /// The digest was worked out from the description above. A faster fingerprint must not change it.
    #[test]
    fn the_id_of_the_request_scope_is_frozen() {
        let settings =
            r#"{"key_scope": "request", "caller": [], "key": [{"json": "/s"}, {"json": "/i"}]}"#;
        let policy = Config::parse(settings.as_bytes()).unwrap().policy;
        let target = [
            (":method", "POST"),
            (":authority", "shop.test"),
            (":path", "/hook?v=1"),
        ];
        let headers = Headers::from_iter(target);
        let key = policy
            .key_rule
            .find(&headers, r#"{"s":"é","i":1}"#.as_bytes());
        let caller = Caller::of(policy.caller.as_ref(), &headers, &NoProperties)
            .ok()
            .unwrap();
        let id = policy
            .scope()
            .record_id(&caller, &key.unwrap().unwrap(), &headers);
        assert_eq!(
            id.to_string(),
            "181847b90e44e9729ebf9539ebb4b741481f6c050eff24e669f48ba84952c4b0"
        );
    }

    #[test]
    fn the_request_scope_needs_a_caller() {
        let error = Config::parse(br#"{"key_scope": "request"}"#).unwrap_err();
        assert!(error.to_string().contains("needs `caller`"), "{error}");
    }
}
