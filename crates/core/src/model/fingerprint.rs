//! What makes two requests with one key the same request.

use super::caller::Caller;
use super::digest::{FieldHasher, ShortDigest};
use super::json::Pointer;
use super::key::Key;
use super::target::Target;
use super::{Headers, RecordId, json, multipart};

pub type Fingerprint = [u8; 32];

/// The algorithms that a record can name. In the second, BLAKE3 first shortens each long field.
pub const SHA256: u8 = 0;
pub const SHA256_OF_BLAKE3: u8 = 1;
/// Part of that algorithm. In Wasm, BLAKE3 is several times as fast, which pays from about here.
const LONGEST_PLAIN_FIELD: usize = 128;

const OWNER_LEN: usize = size_of::<ShortDigest>();

pub struct Digests {
    pub fingerprint: Fingerprint,
    pub algorithm: u8,
    /// Of the body alone. It is salted with the key, which no record holds, so it gives nothing of
    /// the body away.
    pub checksum: u32,
}

/// How bodies are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyRule {
    Bytes,
    Json,
    None,
}

/// The parts of a request that its retry may change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    pub host: bool,
    pub query: bool,
    pub multipart_boundary: bool,
    pub members: Vec<Pointer>,
}

/// A request that its listener has no route for must not get another listener's replay, so its
/// fingerprint is made to differ.
pub fn without_route(routed: &Fingerprint) -> Fingerprint {
    tagged("unrouted request", routed)
}

/// Only a gRPC client could read a gRPC call's response, so its fingerprint is made to differ.
pub fn of_grpc_call(request: &Fingerprint) -> Fingerprint {
    tagged("grpc call", request)
}

fn tagged(kind: &str, request: &Fingerprint) -> Fingerprint {
    let mut hasher = FieldHasher::new(kind);
    hasher.field(request);
    hasher.finish()
}

/// In the global scope a record's id does not depend on its caller. So a digest of the caller takes
/// the place of the fingerprint's first half, and [`have_one_owner`] compares that.
pub fn with_owner(mut request: Fingerprint, caller: &Caller, id: &RecordId) -> Fingerprint {
    let mut hasher = caller.hasher();
    hasher.field(b"owner").field(&id.0);
    request[..OWNER_LEN].copy_from_slice(&hasher.finish_short());
    request
}

/// The same, with the owner that another fingerprint has.
pub fn with_owner_of(mut request: Fingerprint, other: &Fingerprint) -> Fingerprint {
    request[..OWNER_LEN].copy_from_slice(&other[..OWNER_LEN]);
    request
}

pub fn have_one_owner(one: &Fingerprint, other: &Fingerprint) -> bool {
    one.first_chunk::<OWNER_LEN>() == other.first_chunk()
}

pub fn of(headers: &Headers, body: &[u8], key: &Key, rule: BodyRule, ignored: &Ignored) -> Digests {
    let (mut checksum, mut algorithm) = (flate2::Crc::new(), SHA256);
    checksum.update(key.as_bytes());
    let fingerprint = hash(headers, body, rule, ignored, &mut |hasher, field| {
        if field.len() <= LONGEST_PLAIN_FIELD {
            hasher.field(field);
            return checksum.update(field);
        }
        let short = blake3::hash(field);
        hasher.field_by_hash(field.len(), short.as_bytes());
        checksum.update(short.as_bytes());
        algorithm = SHA256_OF_BLAKE3;
    });
    Digests {
        fingerprint,
        algorithm,
        checksum: checksum.sum(),
    }
}

/// Whatever the body's length. Ids use it, and so did formats 1 and 2.
pub fn by_sha256(headers: &Headers, body: &[u8], rule: BodyRule, ignored: &Ignored) -> Fingerprint {
    hash(headers, body, rule, ignored, &mut |hasher, field| {
        _ = hasher.field(field)
    })
}

/// `add_field` takes each of the body's fields.
fn hash(
    headers: &Headers,
    body: &[u8],
    rule: BodyRule,
    ignored: &Ignored,
    add_field: &mut dyn FnMut(&mut FieldHasher, &[u8]),
) -> Fingerprint {
    let target = Target::of(headers);
    let host = (!ignored.host).then(|| target.host());
    let mut hasher = FieldHasher::new("request");
    hasher
        .field(&host.unwrap_or_default())
        .field(target.method)
        .field(target.path)
        .field(if ignored.query { b"" } else { target.query });

    let mut add = |field: &[u8]| add_field(&mut hasher, field);
    // Each form of body is tagged, so that raw bytes cannot pose as a normalised one.
    if rule == BodyRule::None {
        add(b"none");
    } else if ignored.multipart_boundary
        && let Some(content_type) = headers.get("content-type")
        && let Some(pieces) = multipart::pieces(content_type, body)
    {
        add(b"multipart");
        pieces.into_iter().for_each(add);
    } else if rule == BodyRule::Json
        && let Some(canonical) = json::canonical(body, &ignored.members)
    {
        add(b"json");
        add(&canonical);
    } else {
        add(b"bytes");
        add(body);
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The digests were worked out in Python, from the description in `identity.rs`.
    #[test]
    fn only_a_long_body_goes_through_blake3() {
        let target = [
            (":method", "POST"),
            (":authority", "shop"),
            (":path", "/pay"),
        ];
        let (headers, key) = (Headers::from_iter(target), Key::new(b"k").unwrap());
        for (length, algorithm, expected) in [
            (
                128,
                SHA256,
                "62af05b06d5c743dd9b45164a34251a986c87f1b582ab1549aa1b164f26e9189",
            ),
            (
                129,
                SHA256_OF_BLAKE3,
                "bf674e5e35e54078280e788498aebd21c8162f079160dfdecd47d3639cc14bd2",
            ),
            (
                100_000,
                SHA256_OF_BLAKE3,
                "d35034f70e2b9a15104bfa81f3faae6fc0a764b3d7f970f504fb63b95bb3d59c",
            ),
        ] {
            let body: Vec<_> = (0..length).map(|at| (at % 251) as u8).collect();
            let digests = of(&headers, &body, &key, BodyRule::Bytes, &Ignored::default());
            assert_eq!(hex::encode(digests.fingerprint), expected);
            assert_eq!(digests.algorithm, algorithm);
        }
    }
}
