//! The name of a record: in the store's keys, in logs and errors, and for operators.

use std::fmt;
use std::str::FromStr;

/// The hash of a key and its caller.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordId(pub [u8; 32]);

impl RecordId {
    pub fn hex(&self) -> [u8; 64] {
        let mut text = [0; 64];
        // The lengths match, so this cannot fail.
        let _ = hex::encode_to_slice(self.0, &mut text);
        text
    }

    pub fn store_key(&self, namespace: &str) -> Vec<u8> {
        [namespace.as_bytes(), b":", &self.hex()].concat()
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for RecordId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}
