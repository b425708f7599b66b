//! The three commands, and the rules by which every store applies them.

use std::sync::Arc;

use super::Memo;
use crate::model::{Millis, RecordId, STAMP_LEN, Stamp, State, StreamId};

/// Ties a store's result to the command that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket {
    /// The request that is waiting, or `None` for a background write.
    pub stream: Option<StreamId>,
    pub serial: u64,
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub ticket: Ticket,
    pub record: RecordId,
    pub command: Command,
    /// After this, nobody is waiting for the result.
    pub deadline: Millis,
}

/// Each is atomic, and safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Writes only if the key is absent. Answers `Written`, or `Found` with no expiry.
    Create(Write),
    /// Answers `Absent` or `Found`.
    Read,
    /// Writes if the key is absent, is running under the new record's token, or holds the prior.
    /// Answers `Written`; else `Found` if a prior was given, and `Refused` if not.
    Swap(Write, Option<Prior>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// A sealed record.
    pub value: Arc<Vec<u8>>,
    pub expires_in: Millis,
    pub memo: Option<Arc<Memo>>,
    /// A running record under the same token, which the key probably holds. It changes no answer,
    /// but can save Redis its script.
    pub likely_replaces: Option<Arc<Vec<u8>>>,
}

impl Write {
    /// One that no journal keeps.
    pub fn new(value: Vec<u8>, expires_in: Millis) -> Self {
        Self {
            value: Arc::new(value),
            expires_in,
            memo: None,
            likely_replaces: None,
        }
    }
}

/// Someone else's record that a swap may replace.
#[derive(Clone, Debug, PartialEq)]
pub struct Prior {
    /// The first [`STAMP_LEN`] bytes of the stored value, or all of a shorter one.
    pub stamp: Vec<u8>,
    /// The most time that the key may have left. For a running record this is its `ttl`, which
    /// means that the lease has lapsed.
    pub max_expires_in: Millis,
}

impl Prior {
    /// Matches the record with the same stamp as `value`, if it has at most this long left.
    pub fn new(value: &[u8], max_expires_in: Millis) -> Self {
        Self {
            stamp: stamp_bytes(value).into(),
            max_expires_in,
        }
    }

    /// Matches the same record, unless it is running and its lease is alive when the swap lands.
    pub fn unless_leased(value: &[u8], ttl: Millis) -> Self {
        let is_running = Stamp::of(value).is_some_and(|stamp| stamp.state == State::Running);
        Self::new(value, if is_running { ttl } else { NEVER })
    }
}

fn stamp_bytes(value: &[u8]) -> &[u8] {
    value.get(..STAMP_LEN).unwrap_or(value)
}

/// The expiry of a key that has none. Exact as a Lua number.
pub const NEVER: Millis = 1 << 52;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Written,
    Absent,
    Found {
        value: Vec<u8>,
        expires_in: Option<Millis>,
    },
    Refused,
    /// The memory store has no room.
    Full,
    /// Redis may be evicting records, so a key's absence proves nothing. The command is refused,
    /// but may have been applied before that was known.
    Evicting {
        may_be_applied: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreError {
    NotApplied,
    MaybeApplied,
}

pub type StoreResult = Result<Answer, StoreError>;

/// What a command does to a key.
pub enum Decision<'a> {
    Write(&'a Write),
    Answer(Answer),
}

impl Command {
    /// The rules of every store, given the key's value and the time it has left. `swap.lua` is the
    /// same rules for Redis.
    pub fn decide(&self, held: Option<(&[u8], Millis)>) -> Decision<'_> {
        let Some((value, expires_in)) = held else {
            return self
                .write()
                .map_or(Decision::Answer(Answer::Absent), Decision::Write);
        };
        let found = |expires_in| {
            Decision::Answer(Answer::Found {
                value: value.to_vec(),
                expires_in,
            })
        };
        match self {
            Self::Create(_) => found(None),
            Self::Read => found(Some(expires_in)),
            Self::Swap(write, prior) => {
                let (stamp, new) = (stamp_bytes(value), stamp_bytes(&write.value));
                // A stamp is a format, a state and a token. The format says nothing of its owner.
                let is_same_from = |at: usize| stamp.get(at..) == new.get(at..);
                let is_ours = stamp.get(1) == Some(&(State::Running as u8)) && is_same_from(2);
                let is_prior =
                    |prior: &Prior| prior.stamp == stamp && expires_in <= prior.max_expires_in;
                if is_ours || prior.as_ref().is_some_and(is_prior) {
                    Decision::Write(write)
                } else if is_same_from(1) {
                    Decision::Answer(Answer::Written)
                } else if prior.is_some() {
                    found(Some(expires_in))
                } else {
                    Decision::Answer(Answer::Refused)
                }
            }
        }
    }

    /// False for a swap that renews or ends a run, whose reply is always small.
    pub fn may_return_record(&self) -> bool {
        !matches!(self, Self::Swap(_, None))
    }

    pub fn write(&self) -> Option<&Write> {
        match self {
            Self::Create(write) | Self::Swap(write, _) => Some(write),
            Self::Read => None,
        }
    }
}
