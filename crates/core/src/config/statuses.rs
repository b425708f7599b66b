//! The lists that say what each of the service's statuses means for its key.

use std::ops::RangeInclusive;

use super::values::StatusRange;

/// Each says that the request was turned away, or asks for it again with other headers or on
/// another connection.
const SKIPPED: [u16; 21] = [
    401, 403, 404, 405, 406, 407, 408, 409, 411, 412, 413, 414, 415, 417, 421, 422, 425, 426, 428,
    429, 431,
];

#[derive(Clone, Debug, PartialEq)]
pub struct Statuses {
    ranges: Vec<RangeInclusive<u16>>,
    /// A list that the user sets is used as it is.
    pub(super) is_default: bool,
}

impl Statuses {
    pub fn contains(&self, status: u16) -> bool {
        self.ranges.iter().any(|range| range.contains(&status))
    }

    pub(super) fn written(ranges: Option<Vec<StatusRange>>) -> Self {
        Self {
            ranges: ranges.into_iter().flatten().map(Into::into).collect(),
            is_default: false,
        }
    }

    pub(super) fn default_stored() -> Self {
        Self::by_default([200..=499])
    }

    pub(super) fn default_skipped() -> Self {
        Self::by_default(SKIPPED.map(|status| status..=status))
    }

    /// A service that can be asked is asked about its 500 too, which may have come after a commit.
    pub(super) fn default_unknown(has_lookup: bool) -> Self {
        match has_lookup {
            true => Self::by_default([500..=599]),
            false => Self::by_default([502..=502, 504..=504]),
        }
    }

    fn by_default(ranges: impl Into<Vec<RangeInclusive<u16>>>) -> Self {
        Self {
            ranges: ranges.into(),
            is_default: true,
        }
    }
}
