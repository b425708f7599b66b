//! Nothing of a response goes to other credentials than those of the request that earned it.

use crate::coverage::Coverage;
use crate::dialect::OTHER_CREDENTIALS;
use crate::history::{History, RequestLog, problem_code};
use crate::service::LOOKED_UP_HEADER;

pub fn check(history: &History, coverage: &mut Coverage) -> Result<(), String> {
    for (request, log) in history.requests.iter().enumerate() {
        let Some(answer) = &log.answer else { continue };
        let is_own = |other: &RequestLog| {
            other.operation == log.operation
                && (other.payload ^ log.payload) & OTHER_CREDENTIALS == 0
        };
        // Even a summary has the `Location`, which ends with the request that ran.
        let location = answer.headers.get("location");
        let source = location.map(|url| str::from_utf8(url).unwrap().rsplit('#').next().unwrap());
        let is_allowed = match source {
            Some(source) => is_own(&history.requests[source.parse::<usize>().unwrap()]),
            // An operator's response is for whoever made the record.
            None if answer.headers.get("idempotent-replayed").is_some() => {
                (history.writes.iter()).any(|write| is_own(&history.requests[write.request]))
            }
            None => continue,
        };
        if !is_allowed {
            return Err(format!(
                "request {request} got the response of {source:?}, which had other credentials"
            ));
        }
        let mut others = history.requests_for(log.operation);
        if log.sent.is_empty() && others.any(|(_, other)| !is_own(other)) {
            let kind = match (problem_code(answer), answer.headers.get(LOOKED_UP_HEADER)) {
                (Some(_), _) => "a summary",
                (None, Some(_)) => "a lookup's answer",
                (None, None) => "a replay",
            };
            coverage.reach("kept from other credentials", kind);
        }
    }
    Ok(())
}
