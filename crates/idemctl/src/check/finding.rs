//! What `check` has to say: each problem with its place, its cause and its fix.

use std::collections::HashSet;
use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub code: &'static str,
    pub place: String,
    pub problem: String,
    pub fix: String,
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// Where the next finding is.
    #[serde(skip)]
    pub place: String,
    #[serde(rename = "findings")]
    pub list: Vec<Finding>,
    #[serde(skip)]
    seen: HashSet<Finding>,
}

impl Findings {
    pub fn error(&mut self, code: &'static str, problem: impl ToString, fix: impl ToString) {
        self.report(Severity::Error, code, problem, fix);
    }

    pub fn warn(&mut self, code: &'static str, problem: impl ToString, fix: impl ToString) {
        self.report(Severity::Warning, code, problem, fix);
    }

    pub fn report(
        &mut self,
        severity: Severity,
        code: &'static str,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        self.add(Finding {
            severity,
            code,
            place: self.place.clone(),
            problem: problem.to_string(),
            fix: fix.to_string(),
        });
    }

    /// Unless it is there already.
    pub fn add(&mut self, finding: Finding) {
        if self.seen.insert(finding.clone()) {
            self.list.push(finding);
        }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.list
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for finding in &self.list {
            let severity = match finding.severity {
                Severity::Error => "error",
                Severity::Warning => "warning",
            };
            let (code, place) = (finding.code, &finding.place);
            writeln!(out, "{severity}[{code}] {place}: {}", finding.problem)?;
            writeln!(out, "  fix: {}", finding.fix)?;
        }
        Ok(())
    }
}
