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
        // Every field is far below 2 GiB: a VM has 1 GiB.
        self.0.update((bytes.len() as u32).to_be_bytes());
        self.0.update(bytes);
        self
    }

    /// A field that stands for a longer one. The top bit of its length, which is that of the longer
    /// one, tells it from any other field.
    pub fn field_by_hash(&mut self, length: usize, hash: &[u8; 32]) {
        self.0.update((length as u32 | 1 << 31).to_be_bytes());
        self.0.update(hash);
    }

    pub fn finish(self) -> [u8; 32] {
        self.0.finalize().into()
    }

    pub fn finish_short(self) -> ShortDigest {
        self.finish().first_chunk().copied().unwrap_or_default()
    }
}

/// As `hex::encode`, which takes several times as long since it goes by characters.
pub fn to_hex(bytes: &[u8]) -> String {
    let mut digits = vec![0; 2 * bytes.len()];
    // The lengths match, and digits are text, so neither can fail.
    let _ = hex::encode_to_slice(bytes, &mut digits);
    String::from_utf8(digits).unwrap_or_default()
}
