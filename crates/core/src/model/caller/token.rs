//! The JWT that `jwt_authn` verified, and how to know it again in a header or a cookie.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::Value as Json;

use super::source::JWT_PAYLOAD;
use crate::model::digest::{FieldHasher, ShortDigest};
use crate::model::key::Key;
use crate::model::property::{Properties, UnreadableProperty, Value};

pub struct VerifiedJwt {
    pub claims: Value,
}

/// A hash of a token's issuer and subject.
pub struct Subject(FieldHasher);

impl Subject {
    /// Salted with the key, so that one user's records cannot be linked.
    pub fn digest(&self, key: &Key) -> ShortDigest {
        let mut hasher = self.0.clone();
        hasher.field(key.as_bytes());
        hasher.finish_short()
    }
}

impl VerifiedJwt {
    pub fn of(properties: &dyn Properties) -> Result<Option<Self>, UnreadableProperty> {
        Ok(properties.get(&JWT_PAYLOAD)?.map(|claims| Self { claims }))
    }

    pub fn subject(&self) -> Option<Subject> {
        let mut hasher = FieldHasher::new("subject");
        hasher.field(self.text("iss")?).field(self.text("sub")?);
        Some(Subject(hasher))
    }

    /// A claim that is text, and not empty.
    pub fn text(&self, name: &str) -> Option<&[u8]> {
        match self.claim(name)? {
            Value::Text(text) if !text.is_empty() => Some(text),
            _ => None,
        }
    }

    /// Whether a header's or cookie's value is this very token, or its payload as `jwt_authn`
    /// passes it on. A token with any other claim is another credential.
    pub fn is(&self, value: &[u8]) -> bool {
        let claims = payload_of(value).unwrap_or_default();
        claims.contains_key("sub")
            && claims.iter().all(|(name, claim)| match self.claim(name) {
                // Envoy may split a claim such as `scope` into a list.
                Some(Value::List(_)) if claim.is_string() => true,
                Some(verified) => verified.clone().encode() == Value::of_json(claim).encode(),
                None => claim.is_null(),
            })
    }

    fn claim(&self, name: &str) -> Option<&Value> {
        let Value::Map(members) = &self.claims else {
            return None;
        };
        let member = members.iter().find(|member| member.0 == name.as_bytes());
        member.map(|member| &member.1)
    }
}

fn payload_of(value: &[u8]) -> Option<serde_json::Map<String, Json>> {
    let token = value.rsplit(|byte| *byte == b' ').next()?;
    let payload = match *token.splitn(4, |byte| *byte == b'.').collect::<Vec<_>>() {
        [payload] | [_, payload, _] => payload,
        _ => return None,
    };
    let unpadded = payload.split(|byte| *byte == b'=').next()?;
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(unpadded).ok()?).ok()
}
