//! How a record stores the headers and trailers of its response, in every format.

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use crate::model::Headers;

/// Part of the record format: nothing may be added, removed or moved.
const COMMON: [&str; 24] = [
    "content-type",
    "content-length",
    "content-encoding",
    "date",
    "server",
    "location",
    "etag",
    "last-modified",
    "expires",
    "cache-control",
    "vary",
    "x-request-id",
    "x-powered-by",
    "x-envoy-upstream-service-time",
    "x-envoy-decorator-operation",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
    "referrer-policy",
    "content-security-policy",
    "strict-transport-security",
    "access-control-allow-origin",
    "access-control-allow-credentials",
    "access-control-expose-headers",
];

/// Names would be a sixth of a small record, so the common ones are numbered.
#[derive(Serialize, Deserialize)]
pub enum StoredName<'a> {
    Spelled(#[serde(borrow)] &'a Bytes),
    Common(usize),
}

impl<'a> StoredName<'a> {
    fn of(name: &'a [u8]) -> Self {
        let index = COMMON.iter().position(|known| known.as_bytes() == name);
        index.map_or(Self::Spelled(Bytes::new(name)), Self::Common)
    }

    fn text(&self) -> Option<&'a [u8]> {
        match *self {
            Self::Spelled(name) => Some(name),
            Self::Common(index) => COMMON.get(index).map(|name| name.as_bytes()),
        }
    }
}

pub type StoredLines<'a> = Vec<(StoredName<'a>, &'a Bytes)>;

pub fn store_lines<'a>(lines: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> StoredLines<'a> {
    let store = |(name, value)| (StoredName::of(name), Bytes::new(value));
    lines.map(store).collect()
}

pub fn read_lines(lines: StoredLines) -> Option<Headers> {
    let texts = (lines.iter()).map(|(name, value)| Some((name.text()?, &value[..])));
    (texts.clone().all(|line| line.is_some())).then(|| Headers::from_lines(texts.flatten()))
}
