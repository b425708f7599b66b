//! Working out a record's id from a key and its caller.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use idempotency_core::model::caller::{Caller, JWT_PAYLOAD};
use idempotency_core::model::{Headers, Properties, RecordId, UnreadableProperty, Value};
use idempotency_ops::{Entry, Failure, Records};

use crate::arguments::{parse_header, parse_key};

#[derive(clap::Args)]
#[group(id = "request")]
#[command(next_help_heading = "Instead of RECORD")]
pub struct Args {
    /// The idempotency key. Without it, the key is read from the request as --config says
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// A request header that identifies the caller, such as Authorization, or holds the key
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// A text claim of the caller's verified JWT; by default iss and sub count
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    jwt_claim: Vec<(String, String)>,
    /// A text property that `caller` names, with dots between the parts of its path
    #[arg(long, value_name = "PATH=VALUE", value_parser = assignment)]
    property: Vec<(String, String)>,
    /// The request's body, where the key is in it; - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "key")]
    request_body: Option<PathBuf>,
    /// The request's URL, where key_scope is "endpoint" or the key is in the query
    #[arg(long)]
    url: Option<String>,
    /// The request's method, where key_scope is "endpoint"
    #[arg(long, default_value = "POST")]
    method: String,
}

fn assignment(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl Args {
    pub fn find(&self, records: &mut Records) -> Result<Entry> {
        let mut found = Vec::new();
        for id in self.candidates(records)? {
            found.extend(records.find(id)?);
        }
        if found.len() > 1 {
            let ids: Vec<_> = found.iter().map(|entry| entry.id.to_string()).collect();
            bail!(
                "the key has records under several policies; pick one of {}",
                ids.join(", ")
            );
        }
        found.pop().ok_or_else(|| {
            Failure::NotFound.because(format!(
                "that key and caller have no record in namespace {}. Give the caller exactly as \
                 the filter saw it, --config if it sets `caller` or `key_scope`, and --url if \
                 keys are per endpoint. `idemctl list --key` needs no caller",
                records.namespace()
            ))
        })
    }

    /// The id under each policy, so that the operator need not know which route was taken.
    fn candidates(&self, records: &Records) -> Result<BTreeSet<RecordId>> {
        let given = self.key.as_deref().map(parse_key).transpose();
        let given = given.context("--key")?;
        let body = self.request_body.as_deref().map(crate::read_file);
        let body = body.transpose()?.unwrap_or_default();
        let mut fault = "no policy finds one";
        let headers = self.headers()?;
        let mut ids = BTreeSet::new();
        for policy in records.policies() {
            let found = match &given {
                Some(key) => Ok(Some(key.clone())),
                None => policy.key_rule.find(&headers, &body),
            };
            let Ok(Some(key)) = found.inspect_err(|error| fault = error.cause()) else {
                continue;
            };
            let Ok(caller) = Caller::of(policy.caller.as_ref(), &headers, self) else {
                continue;
            };
            ids.insert(policy.scope().record_id(&caller, &key, &headers));
        }
        ensure!(
            !ids.is_empty(),
            "the request has no valid key: {fault}. Give --key, or --config with the --url, \
             --header or --request-body that holds it"
        );
        Ok(ids)
    }

    fn headers(&self) -> Result<Headers> {
        let lines = self.header.iter().map(|line| parse_header(line));
        let mut headers: Headers = lines.collect::<Result<_>>()?;
        let url = self.url.as_deref().unwrap_or_default();
        let url = url.split_once("://").map_or(url, |(_, rest)| rest);
        let (host, path) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
        headers.push(":method", self.method.to_ascii_uppercase());
        headers.push(":authority", host);
        headers.push(":path", path);
        Ok(headers)
    }
}

impl Properties for Args {
    fn get(&self, path: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
        let value = |given: &[(String, String)], wanted: &str| {
            let pair = given.iter().find(|(name, _)| name == wanted);
            pair.map(|(_, value)| Value::Text(value.clone().into()))
        };
        let claim = match path.strip_prefix(&JWT_PAYLOAD[..]) {
            Some([name]) => value(&self.jwt_claim, name),
            _ => None,
        };
        Ok(claim.or_else(|| value(&self.property, &path.join("."))))
    }
}
