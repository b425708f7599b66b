//! An operation that has no result yet, and what its earlier tries have shown.

use super::Script;
use crate::model::{Millis, Stamp, State};
use crate::store::{Command, NEVER, Operation, Prior};

pub struct Pending {
    pub operation: Operation,
    /// A request may run if it is written, so it must not take a key that was lost.
    pub is_claim: bool,
    /// It is the journal's own.
    pub is_restore: bool,
    /// [`Script::Avoided`] only until a try has shown that it cannot be.
    pub script: Script,
    /// It is following an `ASK` redirect.
    pub asking: bool,
    /// An earlier try was applied, and not confirmed.
    pub applied: bool,
    /// It has met the wrong server and waited to be routed again, which it may do once.
    pub rested: bool,
    pub first_held_at: Option<Millis>,
    pub tries: u8,
}

impl From<Operation> for Pending {
    fn from(operation: Operation) -> Self {
        // A write that no request waits for is a repeat or a withdrawal, and would often miss.
        let is_likely = operation.ticket.stream.is_some()
            && matches!(&operation.command, Command::Swap(write, _) if write.likely_replaces.is_some());
        Self {
            is_claim: is_claim(&operation),
            operation,
            is_restore: false,
            script: if is_likely {
                Script::Avoided
            } else {
                Script::ByHash
            },
            asking: false,
            applied: false,
            rested: false,
            first_held_at: None,
            tries: 0,
        }
    }
}

impl Pending {
    pub fn needs_barrier(&self) -> bool {
        self.applied || matches!(self.operation.command, Command::Swap(..))
    }

    pub fn stamp(&self) -> Option<Stamp> {
        Stamp::of(&self.operation.command.write()?.value)
    }

    /// A create that has landed would only find itself later. A swap also starts its lease anew.
    pub fn renew_when_repeated(&mut self) {
        if let (Command::Create(write), true) = (&self.operation.command, self.applied) {
            let prior = Prior::new(&write.value, NEVER);
            self.operation.command = Command::Swap(write.clone(), Some(prior));
        }
    }
}

/// Taking a record or a reservation, or leaving a marker in a rival's record.
fn is_claim(
    Operation {
        ticket, command, ..
    }: &Operation,
) -> bool {
    let (write, prior) = match command {
        Command::Create(write) => (write, None),
        Command::Swap(write, Some(prior)) => (write, Some(prior)),
        Command::Swap(_, None) | Command::Read => return false,
    };
    let is_renewal = prior.is_some_and(|prior| write.value.starts_with(&prior.stamp));
    ticket.stream.is_some()
        && match Stamp::of(&write.value).map(|stamp| stamp.state) {
            Some(State::Running | State::Released) => true,
            Some(State::Reserved) => !is_renewal,
            _ => false,
        }
}
