//! The request of each operation: its key, and the credentials that an attempt comes with.

use super::ledger::OPERATION_HEADER;
use crate::Request;

/// How many tokens a client with a random key has to choose from.
#[derive(Clone, Copy)]
pub struct Keys {
    pub tokens: u8,
}

impl Keys {
    pub const CHANGING_CREDENTIALS: Keys = Keys { tokens: 3 };

    /// Four operations in five have a UUID of their own. Each other key is chosen by two callers,
    /// for requests that differ in nothing that is fingerprinted.
    pub fn is_random(operation: u64) -> bool {
        operation / 2 % 5 != 4
    }

    pub fn credentials(self, operation: u64) -> String {
        match Keys::is_random(operation) {
            true => format!("Bearer token-{}", fastrand::u8(..self.tokens)),
            false => format!("Bearer {}", operation % 2),
        }
    }

    pub fn request(operation: u64, credentials: &str) -> Request {
        let pair = operation / 2;
        let key = match Keys::is_random(operation) {
            true => format!("00000000-0000-4000-8000-{operation:012x}"),
            false => pair.to_string(),
        };
        Request::post(["/detached", "/detached", "/wait", "/inline"][pair as usize % 4])
            .key(key)
            .header("authorization", credentials)
            .header(OPERATION_HEADER, operation.to_string())
            .body(format!(r#"{{"amount":{pair}}}"#))
    }
}
