//! Certificates, tokens and keys.

use std::path::Path;
use std::process::Command;

use base64::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;

use super::succeed;

/// Writes `name`.pem and `name`.key, signed by `ca` unless this is it.
pub fn issue_certificate(dir: &Path, name: &str, alt_name: &str) {
    let mut line = format!(
        "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -subj /CN={name} -keyout {name}.key -out {name}.pem -addext subjectAltName={alt_name}"
    );
    if name != "ca" {
        line += " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    }
    succeed(
        Command::new("openssl")
            .current_dir(dir)
            .args(line.split(' ')),
    );
}

/// An `Authorization` value with an HS256 JWT.
pub fn bearer_token(secret: &[u8], claims: &Value) -> String {
    let parts = [r#"{"alg":"HS256"}"#.into(), claims.to_string()];
    let message = parts
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part))
        .join(".");
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret).unwrap();
    let signature = mac.chain_update(&message).finalize().into_bytes();
    let signature = BASE64_URL_SAFE_NO_PAD.encode(signature);
    format!("Bearer {message}.{signature}")
}

/// A UUID of version 4, as an SDK would make for a key.
pub fn random_uuid() -> String {
    let digits = format!("{:032x}", fastrand::u128(..));
    let parts = [0..8, 8..12, 13..16, 17..20, 20..32].map(|range| &digits[range]);
    let [a, b, c, d, e] = parts;
    format!("{a}-{b}-4{c}-a{d}-{e}")
}
