//! What makes two requests with one key the same request.

use super::caller::Caller;
use super::digest::{FieldHasher, ShortDigest};
use super::json::Pointer;
use super::key::Key;
use super::target::Target;
use super::{Headers, RecordId, json, multipart};

pub type Fingerprint = [u8; 32];

const OWNER_LEN: usize = size_of::<ShortDigest>();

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

pub fn have_one_owner(one: &Fingerprint, other: &Fingerprint) -> bool {
    one.first_chunk::<OWNER_LEN>() == other.first_chunk()
}

/// The request's fingerprint, and a checksum of its body alone. The checksum is salted with the key,
/// which no record holds, so it gives nothing of the body away.
pub fn of(
    headers: &Headers,
    body: &[u8],
    key: &Key,
    rule: BodyRule,
    ignored: &Ignored,
) -> (Fingerprint, u32) {
    let target = Target::of(headers);
    let host = (!ignored.host).then(|| target.host());
    let mut hasher = FieldHasher::new("request");
    hasher
        .field(&host.unwrap_or_default())
        .field(target.method)
        .field(target.path)
        .field(if ignored.query { b"" } else { target.query });

    let mut checksum = flate2::Crc::new();
    checksum.update(key.as_bytes());
    let mut add = |field: &[u8]| {
        hasher.field(field);
        checksum.update(field);
    };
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
    (hasher.finish(), checksum.sum())
}
