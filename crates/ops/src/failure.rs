//! The kinds of error that a caller must tell apart. Any other error is bad input.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// What was asked would not be safe, so nothing was done.
    Refused,
    NotFound,
    /// Redis or Envoy could not be reached, or refused. A change may have been made.
    Server,
}

#[derive(Debug)]
struct Error(Failure, String);

impl Failure {
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Error(self, message.to_string()).into()
    }

    pub fn of(error: &anyhow::Error) -> Option<Self> {
        match error.downcast_ref() {
            Some(Error(failure, _)) => Some(*failure),
            None => error.is::<redis::RedisError>().then_some(Self::Server),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl std::error::Error for Error {}
