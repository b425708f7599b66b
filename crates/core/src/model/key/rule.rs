//! Where a policy finds its key, and how several values become one key.

use super::{FromText, Key, KeyError, agreed, form, values_at};
use crate::model::digest::FieldHasher;
use crate::model::fingerprint::{self, BodyRule, Ignored};
use crate::model::json::{self, Pointer};
use crate::model::target::Target;
use crate::model::{Headers, Sources};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeySource {
    Header(String),
    Query(String),
    Form(String),
    Json(Pointer),
    /// Like `Json`, but it refuses an object or an array, and lets equal duplicates pass.
    JsonScalar(Pointer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    Any,
    Uuid,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeyRule {
    pub sources: Sources<KeySource>,
    pub format: KeyFormat,
    /// With `key_scope: "request"`, how requests are compared.
    pub per_request: Option<(BodyRule, Ignored)>,
}

impl KeyRule {
    pub fn new(sources: Sources<KeySource>, format: KeyFormat) -> Self {
        Self {
            sources,
            format,
            per_request: None,
        }
    }

    pub fn reads_body(&self) -> bool {
        let mut sources = self.sources.iter();
        matches!(
            self.per_request,
            Some((BodyRule::Bytes | BodyRule::Json, _))
        ) || !sources.all(|source| matches!(source, KeySource::Header(_) | KeySource::Query(_)))
    }

    pub fn headers(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().filter_map(|source| match source {
            KeySource::Header(name) => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn is_only_in_headers(&self) -> bool {
        self.headers().count() == self.sources.iter().count()
    }

    /// Whether the key changes with this member of the body.
    pub fn includes(&self, member: &Pointer) -> bool {
        self.sources.iter().any(|source| match source {
            KeySource::Json(outer) => member != outer && member.is_within(outer),
            _ => false,
        })
    }

    /// Whether this is the text of a header that holds the key, or a part of it.
    pub fn is_sent_as(&self, headers: &Headers, text: &[u8]) -> bool {
        self.headers().any(|name| headers.get(name) == Some(text))
    }

    /// `None` if no source has a value.
    pub fn find(&self, headers: &Headers, body: &[u8]) -> Result<Option<Key>, KeyError> {
        let mut key = self.of_sources(headers, body)?;
        if let (Some(key), Some((rule, ignored))) = (&mut key, &self.per_request) {
            key.request = Some(fingerprint::by_sha256(headers, body, *rule, ignored));
        }
        Ok(key)
    }

    fn of_sources(&self, headers: &Headers, body: &[u8]) -> Result<Option<Key>, KeyError> {
        let read = |source: &KeySource, from_text| match source.read(headers, body, from_text)? {
            Some(key) if self.format == KeyFormat::Uuid && !key.is_uuid() => Err(KeyError::NotUuid),
            key => Ok(key),
        };
        if let Some(only) = self.sources.only() {
            return read(only, Key::new);
        }
        // Every JSON request has a whole body, so in an alternative that is no sign of a key.
        let mut has_more_than_body = false;
        let chosen = self.sources.choose(|source| {
            let part = read(source, Key::part)?;
            has_more_than_body |= part.is_some() && !source.is_whole_body();
            Ok(part)
        })?;
        let is_keyless =
            chosen.is_blank || (self.sources.has_alternatives() && !has_more_than_body);
        match chosen.values[..] {
            _ if !chosen.is_whole && is_keyless => Ok(None),
            _ if !chosen.is_whole => Err(KeyError::Partial),
            [(only, _)] if !only.is_whole_body() => read(only, Key::new),
            _ => {
                let mut parts: Vec<_> = chosen.values.into_iter().map(|(_, part)| part).collect();
                Ok(match parts.len() {
                    1 => parts.pop(),
                    _ => Some(Key::of_parts(parts)),
                })
            }
        }
    }

    /// Tells a client that sent no key where to put one.
    pub fn requirement(&self) -> String {
        let place = |source: &KeySource| match source {
            KeySource::Header(name) => format!("the {name} header"),
            KeySource::Query(name) => format!("the query parameter {name}"),
            KeySource::Form(name) => format!("the form field {name}"),
            KeySource::Json(_) | KeySource::JsonScalar(_) => "the JSON body".into(),
        };
        match self.sources.only() {
            Some(KeySource::Header(name)) => format!("The {name} header is required."),
            Some(KeySource::Json(_) | KeySource::JsonScalar(_)) => "The body has no key.".into(),
            _ => {
                let mut places: Vec<_> = self.sources.iter().map(place).collect();
                places.dedup();
                let joint = match self.sources.has_alternatives() {
                    true => " or ",
                    false => " and ",
                };
                format!("The key is read from {}.", places.join(joint))
            }
        }
    }
}

impl KeySource {
    fn is_whole_body(&self) -> bool {
        matches!(self, Self::Json(pointer) if pointer.is_root())
    }

    fn read(
        &self,
        headers: &Headers,
        body: &[u8],
        from_text: FromText,
    ) -> Result<Option<Key>, KeyError> {
        match self {
            Self::Header(name) => agreed(
                headers
                    .all(name)
                    .map(|line| Key::from_line(line, from_text)),
            ),
            Self::Query(name) => only(form::urlencoded(Target::of(headers).query, name, from_text)),
            Self::Form(name) => only(form::field(headers, body, name, from_text)?.into_iter()),
            Self::Json(pointer) => {
                let values = values_at(headers, body, pointer)?;
                match values[..] {
                    [] | [b"null"] => Ok(None),
                    [content @ [b'{' | b'[', ..]] => of_content(content).map(Some),
                    [scalar] => Key::from_json(scalar, from_text).map(Some),
                    _ => Err(KeyError::Conflicting),
                }
            }
            Self::JsonScalar(pointer) => Key::from_body(headers, body, pointer),
        }
    }
}

/// Refuses repeated values, since a service may take the first, or the last, or join them.
fn only(mut keys: impl Iterator<Item = Result<Key, KeyError>>) -> Result<Option<Key>, KeyError> {
    match (keys.next(), keys.next()) {
        (key, None) => key.transpose(),
        _ => Err(KeyError::Conflicting),
    }
}

fn of_content(value: &[u8]) -> Result<Key, KeyError> {
    let mut hasher = FieldHasher::new("key of content");
    hasher.field(&json::canonical(value, &[]).ok_or(KeyError::NoCanonicalForm)?);
    Ok(Key::of_digest(hasher, Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::KeySource::*;
    use super::*;

    fn find(sources: &[KeySource], path: &str, body: &str) -> Result<Option<Key>, KeyError> {
        let rule = KeyRule::new(Sources::all_of(sources.to_vec()), KeyFormat::Any);
        rule.find(&Headers::from_iter([(":path", path)]), body.as_bytes())
    }

    fn json(pointers: &[&str], body: &str) -> Result<Option<Key>, KeyError> {
        let sources = pointers.iter().map(|text| Json(text.parse().unwrap()));
        find(&sources.collect::<Vec<_>>(), "/", body)
    }

    #[test]
    fn a_query_is_decoded_and_a_repeated_parameter_is_refused() {
        let query = |path| find(&[Query("request id".into())], path, "");
        let key = Key::new(b"a b+c").map(Some);
        assert_eq!(query("/?x=1&request+%69d=a+b%2Bc"), key);
        assert_eq!(query("/?Request+id=a"), Ok(None));
        assert_eq!(query("/?request+id"), Err(KeyError::Empty));
        assert_eq!(query("/?request+id=%FF"), Err(KeyError::NotPrintable));
        let repeated = query("/?request+id=a&request%20id=a");
        assert_eq!(repeated, Err(KeyError::Conflicting));
    }

    #[test]
    fn parts_never_run_together_and_none_may_be_missing() {
        let event = |source, id| json(&["/s", "/i"], &format!(r#"{{"s":{source},"i":{id}}}"#));
        assert_ne!(event(r#""a""#, r#""bc""#), event(r#""ab""#, r#""c""#));
        assert_ne!(event("1", "2"), event("2", "1"));
        assert_ne!(event(r#""{}""#, "1"), event("{}", "1"));
        assert_eq!(event("1", "null"), Err(KeyError::Partial));
        assert_eq!(event("null", "null"), Ok(None));
    }

    #[test]
    fn each_uuid_among_the_parts_has_one_caseless_form() {
        let body = r#"{"a":"8e03978e-40d5-43e8-bc93-6894a57f9324","b":"8E03978E-40D5-43E8-BC93-6894A57F9324","c":"8e03978e-40d5-43e8-bc93-6894a57f9324"}"#;
        let key = |pointers: &[&str]| json(pointers, body).unwrap().unwrap();
        assert_ne!(key(&["/a", "/b"]), key(&["/a", "/c"]));
        assert_eq!(key(&["/a", "/b"]).caseless(), key(&["/a", "/c"]));
        assert_eq!(key(&["/b"]).caseless(), key(&["/a"]));
    }

    #[test]
    fn the_key_of_a_first_is_that_of_the_chosen_sources_alone() {
        let (header, pair) = (
            Query("k".into()),
            ["/s", "/i"].map(|name| Json(name.parse().unwrap())),
        );
        let sources = Sources::new(vec![vec![vec![header.clone()], pair.to_vec()]]);
        let rule = KeyRule::new(sources, KeyFormat::Any);
        let first =
            |path, body: &str| rule.find(&Headers::from_iter([(":path", path)]), body.as_bytes());
        let body = r#"{"s":1,"i":2}"#;
        assert_eq!(first("/?k=a", body), find(&[header], "/?k=a", body));
        assert_eq!(first("/", body), find(&pair, "/", body));
        assert_eq!(first("/?k=", body), Err(KeyError::Empty));
        assert_eq!(first("/", r#"{"s":1}"#), Err(KeyError::Partial));
        assert_eq!(first("/", "{}"), Ok(None));
        assert_eq!(first("/?k=%C3%A9", body), Err(KeyError::NotPrintable));
    }

    #[test]
    fn a_part_may_be_any_text_but_a_lone_key_may_not() {
        let event = |id: &str| json(&["/s", "/i"], &format!(r#"{{"s":1,"i":"{id}"}}"#));
        let long = "a".repeat(300);
        let keys = ["é", "è", &long, &long[1..]].map(|id| event(id).unwrap().unwrap());
        assert!(keys[0] != keys[1] && keys[2] != keys[3]);
        assert_eq!(event("é"), event(r"\u00e9"));
        assert_eq!(event(""), Err(KeyError::Empty));
        assert_eq!(json(&["/i"], r#"{"i":"é"}"#), Err(KeyError::NotPrintable));
        let pair = ["a", "b"].map(|name| Query(name.into()));
        assert_eq!(find(&pair, "/?a=1&b=%FF", ""), Err(KeyError::NotPrintable));
    }

    #[test]
    fn content_counts_by_its_canonical_form() {
        let content = |body| json(&[""], body).unwrap().unwrap();
        assert_eq!(
            content(r#"{"a":1,"b":[2]}"#),
            content(r#" {"b":[ 2 ],"a":1}"#)
        );
        assert_ne!(content(r#"{"a":1}"#), content(r#"{"a":1.0}"#));
        let deep = "[".repeat(40) + &"]".repeat(40);
        assert_eq!(json(&[""], &deep), Err(KeyError::NoCanonicalForm));
        assert_eq!(json(&[""], "{broken"), Err(KeyError::MalformedBody));
        assert_eq!(
            json(&["/a"], r#"{"a":1,"a":1}"#),
            Err(KeyError::Conflicting)
        );
    }
}
