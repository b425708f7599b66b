//! One random key is one operation, whatever credentials its retries have.
//!
//! Credentials are part of a record's id, so a retry with a new token finds no record. A random key
//! therefore has a second entry in the store, its reservation. That is found without the caller, and
//! says which record the key is for.

use std::sync::Arc;

use super::digest::ShortDigest;
use super::{Details, Millis, Record, RecordId, State, Token};

/// Stands for the subjects of several callers. It differs from every real subject's digest.
const SEVERAL_SUBJECTS: ShortDigest = [0; 16];

/// Whom a random key is reserved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// `None` once several callers have used the key. It then stays reserved until it expires.
    pub record: Option<RecordId>,
    /// A digest of the sources that named the caller, if it was named.
    pub named_by: Option<ShortDigest>,
    /// A digest of the issuer and subject of its verified JWT, if it had one.
    pub subject: Option<ShortDigest>,
}

impl Holder {
    /// Two callers may share a key only if they are known to be different: the same sources named
    /// both, or their subjects differ. Gives the holder that then stands for both. It keeps only
    /// what both had, so a third caller is let in only if it differs from each of them.
    pub fn shared_with(&self, other: &Self) -> Option<Self> {
        let named_by = self.named_by.filter(|_| self.named_by == other.named_by);
        let subjects = self.subject.zip(other.subject);
        let differ = subjects.is_some_and(|(one, other)| one != other);
        (named_by.is_some() || differ).then_some(Self {
            record: None,
            named_by,
            subject: subjects.map(|_| SEVERAL_SUBJECTS),
        })
    }

    pub fn to_record(self, token: Token, ttl: Millis) -> Record {
        Record {
            details: Arc::new(Details {
                holder: Some(self),
                ..Details::default()
            }),
            ..Record::blank(State::Reserved, token, ttl)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holder(named_by: Option<u8>, subject: Option<u8>) -> Holder {
        Holder {
            record: Some(RecordId([1; 32])),
            named_by: named_by.map(|byte| [byte; 16]),
            subject: subject.map(|byte| [byte; 16]),
        }
    }

    #[test]
    fn callers_are_known_to_differ_by_the_same_sources_or_by_their_subjects() {
        for (one, other, differ) in [
            ((None, None), (None, None), false),
            ((Some(1), None), (None, None), false),
            ((Some(1), None), (Some(2), None), false),
            ((None, Some(1)), (None, None), false),
            ((None, Some(1)), (None, Some(1)), false),
            ((Some(1), None), (Some(1), Some(1)), true),
            ((Some(1), Some(1)), (Some(2), Some(2)), true),
        ] {
            let shared = holder(one.0, one.1).shared_with(&holder(other.0, other.1));
            assert_eq!(shared.is_some(), differ, "{one:?} {other:?}");
        }
    }

    #[test]
    fn a_shared_key_takes_only_callers_that_differ_from_all_before() {
        let (ann, bob) = (holder(Some(1), Some(1)), holder(Some(1), None));
        let both = ann.shared_with(&bob).unwrap();
        assert!(both.shared_with(&ann).is_some());
        assert!(both.shared_with(&holder(Some(2), Some(3))).is_none());
    }
}
