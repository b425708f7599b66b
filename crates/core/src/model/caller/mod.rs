//! Who sent a request. Keys are private to their caller, because a record's id hashes both.

mod credentials;
pub mod names;
mod source;
mod token;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::digest::{FieldHasher, ShortDigest};
use super::property::{Properties, Value};
use super::{Headers, Sources};

pub use credentials::Credentials;
pub use source::{CallerSource, JWT_PAYLOAD, METADATA_COPY, Unidentifiable};
pub use token::{Subject, VerifiedJwt};

/// Claims that every token of one issuer or audience has in common.
const SHARED_CLAIMS: [&str; 2] = ["iss", "aud"];

/// How much of the `caller` setting a request has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Every entry, or one of the default rule's sources.
    Whole,
    Partial,
    /// The subject is missing, and what is there would be the same for all of an issuer's tokens.
    OnlyIssuer,
    Anonymous,
}

/// Tells callers apart, to be fair under overload. It decides no access, so a cheap hash will do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallerId(pub u64);

/// A hash of a caller's identity, never the identity itself.
#[derive(Clone)]
pub struct Caller {
    hasher: FieldHasher,
    id: CallerId,
    values: usize,
    pub presence: Presence,
    /// A caller is **named** if every entry of `caller` has a value, and not all are addresses or
    /// the mTLS peer. This is then a digest of the sources that named it.
    pub named_by: Option<ShortDigest>,
}

impl Caller {
    /// `sources` is the `caller` setting; `None` is the default rule.
    pub fn of(
        sources: Option<&Sources<CallerSource>>,
        headers: &Headers,
        properties: &dyn Properties,
    ) -> Result<Self, Unidentifiable> {
        let mut caller = Self {
            hasher: FieldHasher::new("record"),
            id: CallerId::default(),
            values: 0,
            presence: Presence::Whole,
            named_by: None,
        };
        match sources {
            Some(sources) if sources.is_empty() => {
                caller.fold("shared", "", b"all");
                caller.named_by = Some(ShortDigest::default());
            }
            Some(sources) => caller.fold_listed(sources, headers, properties)?,
            None => caller.fold_default(headers, properties)?,
        }
        if caller.values == 0 {
            caller.presence = Presence::Anonymous;
        }
        Ok(caller)
    }

    pub fn id(&self) -> CallerId {
        self.id
    }

    pub(super) fn hasher(&self) -> FieldHasher {
        self.hasher.clone()
    }

    fn fold_listed(
        &mut self,
        sources: &Sources<CallerSource>,
        headers: &Headers,
        properties: &dyn Properties,
    ) -> Result<(), Unidentifiable> {
        let chosen = sources.choose(|source| source.read(headers, properties))?;
        let mut labels = FieldHasher::new("sources");
        for (source, values) in &chosen.values {
            let (kind, name) = source.label();
            labels.field(kind.as_bytes()).field(name.as_bytes());
            for value in values {
                self.fold(kind, &name, value);
            }
        }
        let mut present = chosen.values.iter().map(|(source, _)| *source);
        if chosen.is_whole {
            let is_named = !present.all(CallerSource::describes_connection);
            self.named_by = is_named.then(|| labels.finish_short());
            return Ok(());
        }
        let is_shared = |source: &CallerSource| {
            (source.claim()).is_some_and(|claim| SHARED_CLAIMS.contains(&claim))
        };
        let wants_subject = sources.iter().any(|source| source.claim() == Some("sub"));
        self.presence = match wants_subject && present.all(is_shared) {
            true => Presence::OnlyIssuer,
            false => Presence::Partial,
        };
        Ok(())
    }

    fn fold_default(
        &mut self,
        headers: &Headers,
        properties: &dyn Properties,
    ) -> Result<(), Unidentifiable> {
        let encoded = |value: Option<Value>| value.map(Value::encode).unwrap_or_default();
        let subject = encoded(source::claim(properties, "sub")?);
        if subject.is_empty() {
            let claims = source::exact(properties.get(&JWT_PAYLOAD)?)?;
            self.fold("jwt", "", &encoded(claims));
        } else {
            let issuer = encoded(source::claim(properties, "iss")?);
            self.fold("jwt_claim", "iss", &issuer);
            self.fold("jwt_claim", "sub", &subject);
        }
        if self.values == 0 {
            self.fold_header(headers, "authorization");
            self.fold_header(headers, "x-api-key");
        }
        if self.values == 0 {
            self.fold_header(headers, "cookie");
        }
        Ok(())
    }

    fn fold_header(&mut self, headers: &Headers, name: &str) {
        for value in headers.all(name) {
            self.fold("header", name, value);
        }
    }

    /// The kind and name are hashed too, so that one source cannot pose as another.
    fn fold(&mut self, kind: &str, name: &str, value: &[u8]) {
        if !value.is_empty() {
            self.hasher
                .field(kind.as_bytes())
                .field(name.as_bytes())
                .field(value);
            let cheap = BuildHasherDefault::<DefaultHasher>::new();
            self.id = CallerId(cheap.hash_one((self.id, kind, name, value)));
            self.values += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::UnreadableProperty;

    /// A token with these claims.
    struct Claims(&'static [&'static str]);

    impl Properties for Claims {
        fn get(&self, path: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
            let has = self.0.contains(path.last().unwrap());
            Ok(has.then(|| Value::Text("x".into())))
        }
    }

    fn id(sources: Option<&[CallerSource]>, lines: &[(&str, &str)]) -> CallerId {
        let headers = lines.iter().copied().collect();
        let sources = sources.map(|list| Sources::all_of(list.to_vec()));
        let caller = Caller::of(sources.as_ref(), &headers, &Claims(&[]));
        caller.unwrap().id()
    }

    #[test]
    fn an_issuer_without_the_listed_subject_identifies_nobody() {
        use Presence::*;
        let forms: [fn(&str) -> CallerSource; 2] = [
            |name| CallerSource::JwtClaim(name.into()),
            |name| CallerSource::Property(["metadata", "provider", name].map(Into::into).into()),
        ];
        for (listed, present, expected) in [
            (&["iss", "sub"][..], &["iss", "sub"][..], Whole),
            (&["iss", "sub"], &["iss"], OnlyIssuer),
            (&["aud", "iss", "sub"], &["iss", "aud"], OnlyIssuer),
            (&["client_id", "iss", "sub"], &["iss", "client_id"], Partial),
            (&["iss", "sub"], &["sub"], Partial),
            (&["iss", "sub"], &[], Anonymous),
            (&["iss"], &["iss"], Whole),
        ] {
            for form in forms {
                let sources = Sources::all_of(listed.iter().map(|name| form(name)));
                let caller = Caller::of(Some(&sources), &Headers::default(), &Claims(present));
                assert_eq!(caller.unwrap().presence, expected, "{listed:?} {present:?}");
            }
        }
    }

    #[test]
    fn one_source_cannot_pose_as_another() {
        assert_ne!(
            id(None, &[("authorization", "a")]),
            id(None, &[("x-api-key", "a")])
        );
        assert_ne!(id(Some(&[]), &[]), id(None, &[]));
    }

    #[test]
    fn cookies_count_by_default_only_without_other_credentials() {
        let token = ("authorization", "a");
        assert_eq!(id(None, &[token, ("cookie", "c=1")]), id(None, &[token]));
        assert_ne!(
            id(None, &[("cookie", "c=1")]),
            id(None, &[("cookie", "c=2")])
        );
    }

    #[test]
    fn a_named_cookie_ignores_its_neighbours() {
        let sid = |cookie| {
            id(
                Some(&[CallerSource::Cookie("sid".into())]),
                &[("cookie", cookie)],
            )
        };
        assert_eq!(sid("sid2=x; sid=1"), sid("sid = 1;theme=dark"));
        assert_ne!(sid("sid=1"), sid("sid=2"));
    }
}
