//! One place that can say who is calling, and how its value is read.

use crate::model::Headers;
use crate::model::property::{Properties, UnreadableProperty, Value};
use crate::model::target::host_of;

/// Where `jwt_authn` leaves the claims it verified, given `payload_in_metadata: payload`.
pub const JWT_PAYLOAD: [&str; 4] = [
    "metadata",
    "filter_metadata",
    "envoy.filters.http.jwt_authn",
    "payload",
];

/// The native module reads metadata from a JSON copy in filter state. The copy's name is this,
/// followed by the metadata's namespace.
pub const METADATA_COPY: &str = "idempotency.metadata.";

/// Headers in which proxies pass on a client's address or certificate.
const CONNECTION_HEADERS: [&str; 9] = [
    "cf-connecting-ip",
    "fastly-client-ip",
    "forwarded",
    "true-client-ip",
    "x-client-ip",
    "x-envoy-external-address",
    "x-forwarded-client-cert",
    "x-forwarded-for",
    "x-real-ip",
];

/// The order of the variants is part of every record id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallerSource {
    Header(String),
    Cookie(String),
    JwtClaim(String),
    Property(Vec<String>),
}

/// Why a request's caller cannot be told from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unidentifiable {
    UnreadableProperty,
    /// Envoy holds numbers as doubles, so it has already merged this one with its neighbours.
    InexactNumber,
}

impl Unidentifiable {
    /// For the client.
    pub fn cause(self) -> &'static str {
        match self {
            Self::UnreadableProperty => "The proxy could not read the caller's identity.",
            Self::InexactNumber => {
                "The caller's identity has a number of 2^53 or more, which must be a string."
            }
        }
    }
}

impl From<UnreadableProperty> for Unidentifiable {
    fn from(_: UnreadableProperty) -> Self {
        Self::UnreadableProperty
    }
}

impl CallerSource {
    /// The header that this names, directly or as a property.
    pub fn header(&self) -> Option<&str> {
        match self {
            Self::Header(name) => Some(name),
            Self::Property(path) => match path.as_slice() {
                [request, headers, name] if request == "request" && headers == "headers" => {
                    Some(name)
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether it is an address or the mTLS peer, which many users can share.
    pub fn describes_connection(&self) -> bool {
        let is_listed = |name: &str| {
            let mut listed = CONNECTION_HEADERS.iter();
            listed.any(|header| header.eq_ignore_ascii_case(name))
        };
        let group = match self {
            Self::Property(path) => path.first().map(String::as_str),
            _ => None,
        };
        matches!(group, Some("source" | "destination" | "connection"))
            || self.header().is_some_and(is_listed)
    }

    /// Its value as operators would write it, if it is a single one.
    pub fn text(&self, headers: &Headers, properties: &dyn Properties) -> Option<Vec<u8>> {
        let text = match self {
            Self::Header(name) => headers.get(name)?.into(),
            _ => match self.property(properties).ok()?? {
                Value::Text(text) => text,
                Value::Bool(flag) => flag.to_string().into(),
                Value::Integer(number) => number.to_string().into(),
                Value::Number(number) => number.to_string().into(),
                Value::Null | Value::List(_) | Value::Map(_) => return None,
            },
        };
        (!text.is_empty()).then_some(text)
    }

    /// The claim that this names, directly or as a property under any provider's name.
    pub(super) fn claim(&self) -> Option<&str> {
        match self {
            Self::JwtClaim(name) => Some(name),
            Self::Property(path) if path.first().is_some_and(|group| group == "metadata") => {
                path.last().map(String::as_str)
            }
            _ => None,
        }
    }

    /// Its kind and name, as a record id hashes them.
    pub(super) fn label(&self) -> (&'static str, String) {
        match self {
            Self::Header(name) => ("header", name.clone()),
            Self::Cookie(name) => ("cookie", name.clone()),
            Self::JwtClaim(name) => ("jwt_claim", name.clone()),
            Self::Property(path) => ("property", path.join("\0")),
        }
    }

    /// The bytes of each of its values, or `None` if it has none that is not empty.
    pub(super) fn read(
        &self,
        headers: &Headers,
        properties: &dyn Properties,
    ) -> Result<Option<Vec<Vec<u8>>>, Unidentifiable> {
        let mut values: Vec<Vec<u8>> = match self {
            Self::Header(name) => headers.all(name).map(Into::into).collect(),
            Self::Cookie(wanted) => cookies(headers)
                .filter(|(name, _)| *name == wanted.as_bytes())
                .map(|(_, value)| value.into())
                .collect(),
            _ => (self.property(properties)?.map(Value::encode).into_iter()).collect(),
        };
        values.retain(|value| !value.is_empty());
        Ok((!values.is_empty()).then_some(values))
    }

    fn property(&self, properties: &dyn Properties) -> Result<Option<Value>, Unidentifiable> {
        let path: Vec<&str> = match self {
            Self::Header(_) | Self::Cookie(_) => return Ok(None),
            Self::JwtClaim(name) => return claim(properties, name),
            Self::Property(path) => path.iter().map(String::as_str).collect(),
        };
        Ok(match (&path[..], exact(properties.get(&path)?)?) {
            // A retry comes from another port.
            (["source", "address"], Some(Value::Text(address))) => {
                Some(Value::Text(host_of(&address)))
            }
            (_, value) => value,
        })
    }
}

/// A top-level claim of the verified JWT.
pub(super) fn claim(
    properties: &dyn Properties,
    name: &str,
) -> Result<Option<Value>, Unidentifiable> {
    exact(properties.get(&[&JWT_PAYLOAD[..], &[name]].concat())?)
}

/// Refuses a value with a number that Envoy may have rounded to another caller's.
pub(super) fn exact(value: Option<Value>) -> Result<Option<Value>, Unidentifiable> {
    match value {
        Some(value) if value.has_inexact_number() => Err(Unidentifiable::InexactNumber),
        value => Ok(value),
    }
}

/// Each cookie's name and value.
pub(super) fn cookies(headers: &Headers) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = headers.all("cookie");
    let pairs = lines.flat_map(|line| line.split(|byte| *byte == b';'));
    pairs.filter_map(|pair| {
        let mut parts = pair.splitn(2, |byte| *byte == b'=');
        Some((parts.next()?.trim_ascii(), parts.next()?.trim_ascii()))
    })
}
