//! Which record a request belongs to.

use super::caller::Caller;
use super::digest::FieldHasher;
use super::key::Key;
use super::target::Target;
use super::{Headers, RecordId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyScope {
    Caller,
    Endpoint,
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
