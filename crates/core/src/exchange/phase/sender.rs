//! All that a request says of who sent it.

use crate::config::Policy;
use crate::model::caller::{Caller, Credentials, Subject, Unidentifiable, VerifiedJwt};
use crate::model::key::Key;
use crate::model::{Headers, Holder, Properties, RecordId};

pub struct Sender {
    pub caller: Caller,
    /// `None` if the caller is named: its credentials may then change.
    pub credentials: Option<Credentials>,
    /// Of its verified JWT, where that could matter.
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
            // Without its token, it is only refused where it might have run.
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
