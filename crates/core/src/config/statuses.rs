//! The lists that say what each of the service's statuses means for its key.

use std::ops::RangeInclusive;

use super::values::{Given, StatusRange};

pub const DEFAULT_STORED: &[RangeInclusive<u16>] = &[200..=499];
/// Each says that the request was turned away, or asks for it again with other headers or on
/// another connection.
pub const DEFAULT_SKIPPED: &[RangeInclusive<u16>] = &[
    401..=401,
    403..=409,
    411..=415,
    417..=417,
    421..=422,
    425..=426,
    428..=429,
    431..=431,
];
pub const DEFAULT_UNKNOWN: &[RangeInclusive<u16>] = &[502..=502, 504..=504];
/// A service that can be asked is asked about its 500 too, which may have come after a commit.
pub const DEFAULT_UNKNOWN_WITH_LOOKUP: &[RangeInclusive<u16>] = &[500..=599];

/// A list as it is written. `null` is an empty one.
pub type StatusesSetting = Option<Vec<StatusRange>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Statuses(Vec<RangeInclusive<u16>>);

impl Statuses {
    pub(super) fn new(written: Given<StatusesSetting>, default: &[RangeInclusive<u16>]) -> Self {
        Self(match written.0 {
            Some(ranges) => ranges.into_iter().flatten().map(Into::into).collect(),
            None => default.into(),
        })
    }

    pub fn contains(&self, status: u16) -> bool {
        self.0.iter().any(|range| range.contains(&status))
    }
}
