//! Who sent a request. The caller picks the record, the credentials guard its replay, and the
//! subject of a verified JWT can tell two callers with the same random key apart.

use crate::config::Policy;
use crate::model::caller::{Caller, Credentials, Subject, Unidentifiable, VerifiedJwt};
use crate::model::key::Key;
use crate::model::{Headers, Holder, Properties, RecordId};

pub struct Sender {
    pub caller: Caller,
    /// `None` if the caller is named: its credentials may then change.
    pub credentials: Option<Credentials>,
    /// The subject of its verified JWT. Read only where a reservation could need it.
    subject: Option<Subject>,
}

impl Sender {
    pub fn of(
        policy: &Policy,
        headers: &Headers,
        properties: &dyn Properties,
    ) -> Result<Self, Unidentifiable> {
        let caller = Caller::of(policy.caller.as_ref(), headers, properties)?;
        let (token, credentials) = match caller.named_by {
            // An unreadable token is safe to ignore here. With no subject, the request is at worst
            // refused where it could have run.
            Some(_) if policy.reserves_random_keys() => {
                (VerifiedJwt::of(properties).unwrap_or_default(), None)
            }
            Some(_) => (None, None),
            None => {
                let (token, key_rule) = (VerifiedJwt::of(properties)?, &policy.key_rule);
                let credentials = Credentials::of(headers, properties, token.as_ref(), key_rule)?;
                (token, Some(credentials))
            }
        };
        Ok(Self {
            caller,
            credentials,
            subject: token.and_then(|token| token.subject()),
        })
    }

    pub fn holder(&self, record: RecordId, key: &Key) -> Holder {
        Holder {
            record: Some(record),
            named_by: self.caller.named_by,
            subject: (self.subject.as_ref()).map(|subject| subject.digest(key)),
        }
    }
}
