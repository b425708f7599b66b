//! Exit codes, and which one an error leads to.

use idempotency_ops::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    /// A check failed, or a change was refused.
    Refused = 1,
    BadInput = 2,
    NotFound = 3,
    /// Redis or Envoy could not be reached, or refused.
    StoreFailed = 4,
}

impl Exit {
    pub fn of(error: &anyhow::Error) -> Self {
        match Failure::of(error) {
            Some(Failure::Refused) => Self::Refused,
            Some(Failure::NotFound) => Self::NotFound,
            Some(Failure::Server) => Self::StoreFailed,
            None => Self::BadInput,
        }
    }

    pub fn refused_if(failed: bool) -> Self {
        if failed { Self::Refused } else { Self::Done }
    }
}
