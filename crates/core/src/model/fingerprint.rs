//! What makes two requests with one key the same request.

use super::caller::Caller;
use super::digest::FieldHasher;
use super::json::Pointer;
use super::key::Key;
use super::target::Target;
use super::{Headers, RecordId, json, multipart};

pub type Fingerprint = [u8; 32];

const OWNER_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyRule {
    Bytes,
    Json,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    pub host: bool,
    pub query: bool,
    pub multipart_boundary: bool,
    pub members: Vec<Pointer>,
}

/// For a request that its listener has no route for, which must not get another listener's replay.
pub fn without_route(routed: &Fingerprint) -> Fingerprint {
    tagged("unrouted request", routed)
}

/// For a gRPC call, whose response no other kind of request could read.
pub fn of_call(request: &Fingerprint) -> Fingerprint {
    tagged("grpc call", request)
}

fn tagged(kind: &str, request: &Fingerprint) -> Fingerprint {
    let mut hasher = FieldHasher::new(kind);
    hasher.field(request);
    hasher.finish()
}

/// In the global scope, where the id does not say whose a record is, half of its fingerprint does.
pub fn with_owner(mut request: Fingerprint, caller: &Caller, id: &RecordId) -> Fingerprint {
    let mut hasher = caller.hasher();
    hasher.field(b"owner").field(&id.0);
    let owner = hasher.finish().into_iter().take(OWNER_LEN);
    request
        .iter_mut()
        .zip(owner)
        .for_each(|(byte, new)| *byte = new);
    request
}

pub fn have_one_owner(one: &Fingerprint, other: &Fingerprint) -> bool {
    one.first_chunk::<OWNER_LEN>() == other.first_chunk()
}

/// Also gives a checksum of the body alone, as it is compared. That starts from the key, which no
/// record holds, so it gives nothing of the body away.
pub fn of(
    headers: &Headers,
    body: &[u8],
    key: &Key,
    rule: BodyRule,
    ignored: &Ignored,
) -> (Fingerprint, u32) {
    let target = Target::of(headers);
    let mut hasher = FieldHasher::new("request");
    hasher
        .field(&if ignored.host {
            Vec::new()
        } else {
            target.host()
        })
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
