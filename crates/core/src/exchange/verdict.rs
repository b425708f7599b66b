//! What a record means for a request that finds it. [`judge`] only decides; the claim acts on it.

use crate::config::{OnDoubt, Policy};
use crate::model::fingerprint::{SHA256_OF_BLAKE3, have_one_owner};
use crate::model::redirect::{Redirected, redirected};
use crate::model::{Code, Headers, KeyScope, Millis, Problem, Question, Record, Response, State};

/// A response to replay.
pub struct StoredResponse {
    pub response: Response,
    /// It came from a lookup, so the route has not added its response headers.
    pub lacks_route_headers: bool,
}

pub enum Verdict {
    Replay(StoredResponse),
    /// The record holds a redirect, and this request follows it. Its own record is the next one.
    Follow(Redirected),
    Refuse(Problem),
    InProgress,
    /// The answer depends on the key's expiry, which was not read.
    NeedsExpiry,
    /// A released key.
    Free,
    /// The service can say what became of the earlier run.
    Ask(Box<Question>),
    /// The policy lets the operation run again, and the record has this long left.
    Rerun(Millis),
}

/// `ours` is the record that the request would write. `may_ask` is false if the service has been
/// asked about this run in vain, or cannot be asked.
pub fn judge(
    found: &Record,
    expires_in: Option<Millis>,
    ours: &Record,
    headers: &Headers,
    policy: &Policy,
    may_ask: bool,
) -> Verdict {
    let doubt = |rule, problem| match (rule, expires_in) {
        _ if found.details.restored => Verdict::Refuse(problem),
        (OnDoubt::Refuse, _) => Verdict::Refuse(problem),
        (OnDoubt::Rerun, Some(left)) => Verdict::Rerun(left),
        (OnDoubt::Rerun, None) => Verdict::NeedsExpiry,
    };
    let is_in_doubt = matches!(found.stamp.state, State::Running | State::Unknown);
    let asks = may_ask && found.run().is_some() && (is_in_doubt || found.has_lost_response());
    match (found.stamp.state, expires_in) {
        (State::Released, _) => Verdict::Free,
        (State::Erased, _) => Verdict::Refuse(Problem::not_kept(None)),
        (State::Reserved, _) => Verdict::Refuse(Code::RecordUnreadable.into()),
        _ if found.details.fingerprint_algorithm > SHA256_OF_BLAKE3 => {
            Verdict::Refuse(Code::RecordUnreadable.into())
        }
        _ if is_anothers(found, ours, policy) => Verdict::Refuse(Code::CallerMismatch.into()),
        _ if let Some(hop) = redirected(found, ours, headers) => Verdict::Follow(hop),
        // This request may be the one that followed it, and may have run.
        _ if found.fingerprint != ours.fingerprint && is_lost_redirect(found) => {
            Verdict::Refuse(Code::OutcomeUnknown.into())
        }
        _ if found.fingerprint != ours.fingerprint => Verdict::Refuse(key_reused(policy)),
        (State::Completed, _) => match &found.response {
            Some(response) => Verdict::Replay(StoredResponse {
                response: response.clone(),
                lacks_route_headers: found.details.from_lookup,
            }),
            None => Verdict::Refuse(Code::RecordUnreadable.into()),
        },
        (State::Running, None) => Verdict::NeedsExpiry,
        (State::Running, Some(left)) if found.lease_is_alive(left) => Verdict::InProgress,
        (_, None) if asks => Verdict::NeedsExpiry,
        (_, Some(left)) if asks && let Some(question) = Question::about(found, left) => {
            Verdict::Ask(question.into())
        }
        (State::NotKept, _) => doubt(
            policy.on_oversized_response,
            Problem::not_kept(found.response.clone()),
        ),
        (State::Running | State::Unknown, _) => {
            doubt(policy.on_unknown_outcome, Code::OutcomeUnknown.into())
        }
    }
}

pub fn key_reused(policy: &Policy) -> Problem {
    let mut problem = Problem::from(Code::KeyReused);
    problem.status = policy.mismatch_status;
    problem
}

/// Whether it held a redirect, and was restored without its `Location`.
fn is_lost_redirect(found: &Record) -> bool {
    let is_redirect = |response: &Response| matches!(response.status, 307 | 308);
    found.has_lost_response() && found.response.as_ref().is_some_and(is_redirect)
}

/// Whether someone else made the record. Credentials count only if both sides have a digest of them,
/// which a named caller and a record of an earlier format do not.
fn is_anothers(found: &Record, ours: &Record, policy: &Policy) -> bool {
    let digests = found.details.credentials.zip(ours.details.credentials);
    digests.is_some_and(|(first, retry)| first != retry)
        || (policy.key_scope == KeyScope::Global
            && !have_one_owner(&found.fingerprint, &ours.fingerprint))
}
