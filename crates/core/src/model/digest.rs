//! The one way in which ids, fingerprints and digests are hashed.

use sha2::{Digest, Sha256};

/// The first half of a hash, where the whole would only take room.
pub type ShortDigest = [u8; 16];

/// SHA-256 over length-prefixed fields, so that no two lists of fields hash alike.
#[derive(Clone)]
pub struct FieldHasher(Sha256);

impl FieldHasher {
    pub fn new(domain: &str) -> Self {
        let mut hasher = Self(Sha256::new());
        hasher.field(domain.as_bytes());
        hasher
    }

    pub fn field(&mut self, bytes: &[u8]) -> &mut Self {
        // Every field is far below 4 GiB: a VM has 1 GiB.
        self.0.update((bytes.len() as u32).to_be_bytes());
        self.0.update(bytes);
        self
    }

    pub fn finish(self) -> [u8; 32] {
        self.0.finalize().into()
    }

    pub fn finish_short(self) -> ShortDigest {
        self.finish().first_chunk().copied().unwrap_or_default()
    }
}
