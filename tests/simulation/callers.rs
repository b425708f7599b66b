//! How a seed's clients say who they are, and what Envoy knows of them.

use idempotency_core::model::caller::JWT_PAYLOAD;
use idempotency_core::model::{Headers, Properties, UnreadableProperty, Value};

use crate::dialect::{Keys, OTHER_CREDENTIALS};
use crate::history::Operation;
use crate::scenario::Scenario;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callers {
    /// An opaque token, so a new one gives another record id.
    Tokens,
    /// A JWT that Envoy has verified, and that is new on each attempt.
    Subjects,
    /// A header that `caller` lists, beside a token that is new on each attempt.
    Named,
}

impl Callers {
    pub fn settings(self) -> &'static str {
        match self {
            Self::Tokens | Self::Subjects => r#""caller":null"#,
            Self::Named => r#""caller":[{"header":"x-user"}]"#,
        }
    }
}

pub struct Facts {
    cluster: &'static str,
    claims: Vec<(Vec<u8>, Value)>,
}

impl Properties for Facts {
    fn get(&self, path: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
        Ok(match (path, path.strip_prefix(&JWT_PAYLOAD)) {
            (["xds", "cluster_name"], _) => Some(Value::Text(self.cluster.into())),
            (_, Some([])) if !self.claims.is_empty() => Some(Value::Map(self.claims.clone())),
            (_, Some([name])) => (self.claims.iter())
                .find(|claim| claim.0 == name.as_bytes())
                .map(|claim| claim.1.clone()),
            _ => None,
        })
    }
}

impl Scenario {
    /// Whether one record can be found with credentials that have no right to it.
    pub fn has_other_credentials(&self) -> bool {
        self.keys == Keys::Global || self.callers != Callers::Named
    }

    /// Adds a request's credentials. Other ones are another user's in the global scope, and
    /// elsewhere another tenant's, which is no part of the record's id.
    pub fn identify(
        &self,
        operation: Operation,
        payload: u8,
        number: usize,
        headers: &mut Headers,
    ) -> Facts {
        let mut user = operation.caller.to_string();
        match (payload & OTHER_CREDENTIALS != 0, self.keys) {
            (true, Keys::Global) => user += "'s neighbour",
            (true, _) => headers.push("x-tenant-id", "other"),
            (false, _) => {}
        }
        let mut claims = Vec::new();
        match self.callers {
            Callers::Tokens => headers.push("authorization", format!("{user}-{}", operation.token)),
            Callers::Subjects => claims.extend([
                ("iss".into(), Value::Text("id".into())),
                ("sub".into(), Value::Text(user.into())),
                ("exp".into(), Value::Number(number as f64)),
            ]),
            Callers::Named => {
                headers.push("x-user", user);
                headers.push("authorization", number.to_string());
            }
        }
        let cluster = match operation.is_foreign {
            true => "another service",
            false => "service",
        };
        Facts { cluster, claims }
    }
}
