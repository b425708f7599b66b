//! Asking the service what became of a run, for the filter and for `idemctl settle`.

use std::str::FromStr;

use super::run_ids::{RECORD_HEADER, RUN_HEADER};
use super::target::Target;
use super::{
    Action, Change, Event, Headers, Millis, Outcome, Record, RecordId, Response, RunId, State,
    Token,
};

/// A path such as `/internal/outcomes/{run}`. It may have a query, and name `{record}` too.
#[derive(Clone, Debug, PartialEq)]
pub struct LookupPath {
    template: String,
    /// The segments of its path. One that has an id in it is `None`, and matches any.
    segments: Vec<Option<Vec<u8>>>,
}

impl FromStr for LookupPath {
    type Err = &'static str;

    fn from_str(template: &str) -> Result<Self, Self::Err> {
        let fixed = template.replace("{run}", "").replace("{record}", "");
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"{}#".contains(&byte);
        if !template.starts_with('/') || !fixed.bytes().all(is_plain) {
            return Err("expected a path such as \"/internal/outcomes/{run}\"");
        }
        let path = template.split('?').next().unwrap_or_default();
        let literal = |segment: Vec<u8>| (!segment.contains(&b'{')).then_some(segment);
        let segments: Vec<_> = loosest_reading(path.as_bytes()).map(literal).collect();
        if segments.iter().all(Option::is_none) {
            return Err("clients are refused this path, so it needs a fixed part of its own");
        }
        let template = template.into();
        Ok(Self { template, segments })
    }
}

impl LookupPath {
    /// Whether some service could take this request for a lookup.
    pub fn could_match(&self, target: &Target) -> bool {
        let segments = loosest_reading(target.path);
        segments.len() == self.segments.len()
            && (segments.zip(&self.segments))
                .all(|(given, fixed)| fixed.as_ref().is_none_or(|fixed| *fixed == given))
    }
}

/// A path's segments as the most lenient framework would read them.
fn loosest_reading(path: &[u8]) -> impl ExactSizeIterator<Item = Vec<u8>> + use<> {
    let decoded: Vec<u8> = percent_encoding::percent_decode(path).collect();
    let mut segments = Vec::new();
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|byte| *byte == b';').next() {
            None | Some(b"" | b".") => {}
            Some(b"..") => drop(segments.pop()),
            Some(name) => segments.push(name.to_ascii_lowercase()),
        }
    }
    segments.into_iter()
}

/// One lookup, about a record as it was read.
#[derive(Clone, Debug)]
pub struct Question {
    pub record: Record,
    pub run: RunId,
    /// The time that the key had left. If it has more when the answer is written, the owner has
    /// renewed its lease, and the write fails.
    pub left: Millis,
    /// How long the outcome had been unknown, by the store's clock.
    pub age: Millis,
}

/// What follows from a lookup's answer.
#[derive(Debug, PartialEq)]
pub enum Conclusion {
    Completed(Response),
    NotRun,
    /// The service says that it has not run, which can be believed only this much later.
    TooEarly(Millis),
    /// The service says that it has not run, and may be wrong.
    Doubted(Doubt),
    None,
}

/// Why a service's `not-run` is not believed.
#[derive(Debug, PartialEq)]
pub enum Doubt {
    /// The store had lost the record, and perhaps a later run with it.
    Restored,
    RanWithNoLookup,
    OtherService,
}

/// What the settings say of the service that is asked.
pub struct Asked {
    pub not_run_after: Option<Millis>,
    pub got_the_run: bool,
    /// An operator vouches that it kept run ids before it had a lookup.
    pub always_kept_ids: bool,
}

impl Question {
    /// `None` unless the outcome is unknown or the response was lost, and the service was told the
    /// run's id.
    pub fn about(record: &Record, left: Millis) -> Option<Self> {
        Some(Self {
            run: record.run().filter(|_| !record.observed)?,
            age: (record.unknown_for(left)).or(record.has_lost_response().then_some(0))?,
            record: record.clone(),
            left,
        })
    }

    /// The lookup's `:path` and ids. It has the run's scheme too, or a service might redirect it.
    pub fn headers(&self, id: &RecordId, path: &LookupPath) -> Headers {
        let (run, id) = (self.run.to_string(), id.to_string());
        let path = (path.template.replace("{run}", &run)).replace("{record}", &id);
        let mut headers =
            Headers::from_iter([(":path", path), (RECORD_HEADER, id), (RUN_HEADER, run)]);
        let scheme = &self.record.details.scheme;
        if !scheme.is_empty() {
            headers.push("x-forwarded-proto", scheme.as_bytes());
        }
        headers
    }

    /// `reply` is the service's own, and `outcome` was taken from it.
    pub fn conclude(
        &self,
        outcome: Option<Outcome>,
        mut reply: Response,
        asked: &Asked,
    ) -> Conclusion {
        let wait = match self.record.ended_in_500() {
            true => 0,
            false => asked.not_run_after.unwrap_or(0).saturating_sub(self.age),
        };
        match (outcome, wait) {
            (Some(Outcome::Completed), _) if reply.status >= 200 => {
                reply.headers = reply.replayable_headers().collect();
                Conclusion::Completed(reply)
            }
            (Some(Outcome::NotRun), _) if let Some(doubt) = self.doubt(asked) => {
                Conclusion::Doubted(doubt)
            }
            (Some(Outcome::NotRun), 0) => Conclusion::NotRun,
            (Some(Outcome::NotRun), wait) => Conclusion::TooEarly(wait),
            _ => Conclusion::None,
        }
    }

    fn doubt(&self, asked: &Asked) -> Option<Doubt> {
        let run = &self.record.details;
        if run.restored {
            Some(Doubt::Restored)
        } else if !run.had_lookup && !asked.always_kept_ids {
            Some(Doubt::RanWithNoLookup)
        } else {
            (!asked.got_the_run).then_some(Doubt::OtherService)
        }
    }

    /// The record that follows from `completed`. A body over `limit` is not kept.
    pub fn completed(self, token: Token, response: Response, limit: usize) -> Change {
        let fits = response.body.len() <= limit;
        let kept = if fits { response } else { response.summary() };
        let mut change = self.record.resolved(token, kept);
        change.record.details_mut().from_lookup = true;
        if !fits {
            change.record.stamp.state = State::NotKept;
        }
        change
    }
}

impl Event {
    /// For a change that follows from a lookup.
    pub fn of_lookup(action: Action, by: &str, at: Millis) -> Self {
        let reason: &[u8] = match action {
            Action::Resolve => b"the service answered completed",
            _ => b"the service answered not-run",
        };
        Self::change(action, at, by.as_bytes(), reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(template: &str, path: &str) -> bool {
        let headers = Headers::from_iter([(":path", path)]);
        let template: LookupPath = template.parse().unwrap();
        template.could_match(&Target::of(&headers))
    }

    #[test]
    fn no_spelling_of_the_path_gets_past() {
        for path in [
            "/internal/outcomes/1?x=1",
            "//Internal/./OUTCOMES/1/",
            "/internal%2foutcomes%2F1",
            "/pay/..;/internal;v=1/%6futcomes/1",
            "/internal\\outcomes\\1",
        ] {
            assert!(matches("/internal/outcomes/{run}", path), "{path}");
        }
        assert!(matches("/outcome?run={run}", "/outcome"));
        for path in ["/internal/outcomes", "/internal/other/1", "/"] {
            assert!(!matches("/internal/outcomes/{run}", path), "{path}");
        }
    }

    #[test]
    fn a_path_that_cannot_work_is_refused() {
        for template in [
            "outcomes/{run}",
            "/a/{id}",
            "/a b",
            "/{run}",
            "/",
            "/a#{run}",
        ] {
            assert!(template.parse::<LookupPath>().is_err(), "{template}");
        }
    }
}
