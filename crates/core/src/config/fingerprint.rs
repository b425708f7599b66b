//! The `fingerprint_ignore` setting: the parts of a request that its retry may change.

use serde::Deserialize;

use super::values::Name;
use crate::model::fingerprint::Ignored;
use crate::model::json::Pointer;

#[derive(Clone, Deserialize)]
#[serde(try_from = "Name")]
pub enum IgnoredPart {
    MultipartBoundary,
    Host,
    Query,
    Member(Pointer),
}

impl TryFrom<Name> for IgnoredPart {
    type Error = String;

    fn try_from(Name(text): Name) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "multipart_boundary" => Ok(Self::MultipartBoundary),
            "host" => Ok(Self::Host),
            "query" => Ok(Self::Query),
            _ if text.starts_with('/') => Ok(Self::Member(text.parse()?)),
            _ => Err(format!(
                "expected `multipart_boundary`, `host`, `query` or a JSON Pointer such as \
                 \"/sent_at\", not {text:?}"
            )),
        }
    }
}

pub fn ignored(parts: Option<Vec<IgnoredPart>>) -> Ignored {
    let mut ignored = Ignored::default();
    for part in parts.into_iter().flatten() {
        match part {
            IgnoredPart::MultipartBoundary => ignored.multipart_boundary = true,
            IgnoredPart::Host => ignored.host = true,
            IgnoredPart::Query => ignored.query = true,
            IgnoredPart::Member(pointer) => ignored.members.push(pointer),
        }
    }
    ignored
}
