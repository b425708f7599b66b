//! What the service says of a run, in `Idempotency-Outcome`.

use super::Headers;

pub const OUTCOME_HEADER: &str = "idempotency-outcome";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Completed,
    NotRun,
    Unknown,
}

impl Outcome {
    /// Reads the header and removes it. Lines that disagree mean that nothing is known.
    pub fn take_from(headers: &mut Headers) -> Option<Self> {
        let values = headers.list(OUTCOME_HEADER);
        let agreed = |one, other| if one == other { one } else { Self::Unknown };
        let outcome = values.map(Self::named).reduce(agreed)?;
        headers.remove(OUTCOME_HEADER);
        Some(outcome)
    }

    fn named(value: &[u8]) -> Self {
        match value.to_ascii_lowercase().as_slice() {
            b"completed" => Self::Completed,
            b"not-run" => Self::NotRun,
            _ => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::*;
    use super::*;

    #[test]
    fn anything_but_one_known_value_is_unknown() {
        for (lines, expected) in [
            (&[][..], None),
            (&[" Completed "], Some(Completed)),
            (&["NOT-RUN", "not-run, not-run"], Some(NotRun)),
            (&["not-run", "completed"], Some(Unknown)),
            (&["not_run"], Some(Unknown)),
            (&[""], Some(Unknown)),
        ] {
            let mut headers = lines.iter().map(|line| (OUTCOME_HEADER, line)).collect();
            assert_eq!(Outcome::take_from(&mut headers), expected, "{lines:?}");
            assert_eq!(headers.iter().len(), 0);
        }
    }
}
