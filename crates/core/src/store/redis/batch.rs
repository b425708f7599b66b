//! Operations for one primary, and the proof that its replicas hold what they did.
//!
//! One `WAIT` ends the batch, but it covers only what its own connection wrote. That is enough for a
//! create that wrote. A repeated command writes nothing, and a swap's reply does not show whether it
//! was a repeat. So for those a *barrier* comes first: a write that changes nothing, and that reaches
//! a replica only after every earlier write.

use super::call::{Fault, describe_error};
use super::node::Redirect;
use super::script::{Failure, Script, interpret};
use super::{Node, RedisCommand, RedisValue};
use crate::model::{Millis, Stamp, State};
use crate::store::{Answer, Command, Operation, Output, StoreError};

/// The refusals of a server that is not, or not yet, the primary.
const WRONG_SERVER: [&str; 4] = ["READONLY", "LOADING", "MASTERDOWN", "CLUSTERDOWN"];

/// An operation that has no result yet, and what its earlier tries have shown.
pub struct Pending {
    pub operation: Operation,
    pub script: Script,
    /// It is following an `ASK` redirect.
    pub asking: bool,
    /// An earlier try was applied, and not confirmed.
    pub applied: bool,
    /// It has met the wrong server and waited to be routed again, which it may do once.
    pub rested: bool,
    pub tries: u8,
}

impl From<Operation> for Pending {
    fn from(operation: Operation) -> Self {
        Self {
            operation,
            script: Script::ByHash,
            asking: false,
            applied: false,
            rested: false,
            tries: 0,
        }
    }
}

impl Pending {
    pub fn fail(self, error: StoreError) -> Output {
        let error = match self.applied {
            true => StoreError::MaybeApplied,
            false => error,
        };
        Output::Result(self.operation.ticket, Err(error))
    }

    fn needs_barrier(&self) -> bool {
        self.applied || matches!(self.operation.command, Command::Swap(..))
    }

    fn stamp(&self) -> Option<Stamp> {
        Stamp::of(&self.operation.command.write()?.value)
    }

    /// Whether it is a claim that has not been applied yet.
    fn is_new_claim(&self) -> bool {
        let takes_key = !matches!(self.operation.command, Command::Swap(_, None));
        let is_running = |stamp: Stamp| stamp.state == State::Running;
        takes_key && !self.applied && self.stamp().is_some_and(is_running)
    }
}

/// How many replicas must hold a write, and how long `WAIT` gives them.
#[derive(Clone, Copy)]
pub struct Quorum {
    pub replicas: u8,
    pub patience: Millis,
}

pub struct Batch {
    pub operations: Vec<Pending>,
    /// The replicas did not answer last time, so claims only read until they do. Otherwise each
    /// refused request would leave a claim and a withdrawal, neither of which can be confirmed.
    probing: bool,
    /// The operation whose key the barrier uses, since that key must be on this node.
    barrier: Option<usize>,
    quorum: Option<Quorum>,
}

/// What the replicas are known to hold.
#[derive(Clone)]
pub enum Proof {
    /// None was asked for.
    Unneeded,
    /// All that the primary held when it answered.
    Everything,
    /// What this batch wrote.
    OwnWrites,
    Lacking(String),
}

/// What to do about one operation.
pub enum Next {
    Report(Answer),
    Fail(Fault),
    /// To the same node.
    Repeat,
    Follow(Redirect),
    /// Nothing was done, and another server may be the primary.
    Reroute(Fault),
}

impl Batch {
    pub fn new(operations: Vec<Pending>, quorum: Option<Quorum>, probing: bool) -> Self {
        let writes = |pending: &Pending| pending.operation.command.write().is_some();
        let quorum = quorum.filter(|_| operations.iter().any(writes));
        let needs_barrier = |pending: &Pending| probing || pending.needs_barrier();
        Self {
            barrier: quorum.and_then(|_| operations.iter().rposition(needs_barrier)),
            operations,
            probing,
            quorum,
        }
    }

    /// The latest deadline of its operations.
    pub fn deadline(&self) -> Millis {
        let deadline = |pending: &Pending| pending.operation.deadline;
        self.operations.iter().map(deadline).max().unwrap_or(0)
    }

    pub fn commands(&self, namespace: &str) -> Vec<RedisCommand> {
        let mut commands = Vec::with_capacity(self.operations.len() + 2);
        let key = |pending: &Pending| pending.operation.record.store_key(namespace);
        for pending in &self.operations {
            let command = self.command(pending).clone();
            commands.extend(pending.asking.then_some(RedisCommand::Asking));
            commands.push(RedisCommand::Record(key(pending), command, pending.script));
        }
        if let Some(pending) = self.barrier_operation() {
            commands.extend(pending.asking.then_some(RedisCommand::Asking));
            commands.push(RedisCommand::Barrier(key(pending)));
        }
        if let Some(Quorum { replicas, patience }) = self.quorum {
            commands.push(RedisCommand::Wait { replicas, patience });
        }
        commands
    }

    /// Takes `node`'s reply to each of [`Self::commands`].
    pub fn read(mut self, node: &Node, values: Vec<RedisValue>) -> (Proof, Vec<(Pending, Next)>) {
        let mut values = values.into_iter();
        let mut take = |pending: &Pending| values.nth(pending.asking.into());
        let replies: Vec<_> = self.operations.iter().map(&mut take).collect();
        let barrier = self.barrier_operation().and_then(take);
        let proof = self.proof(node, barrier.as_ref(), values.next());
        // A demoted primary still answers reads, so the barrier may be the only command it refuses.
        let demotion = barrier.as_ref().and_then(wrong_server);

        let operations = std::mem::take(&mut self.operations);
        let decide = |(mut pending, reply): (Pending, Option<RedisValue>)| {
            let next = reply.map(|reply| self.judge(node, &mut pending, reply, &proof));
            let next = match (next, &demotion) {
                (Some(Next::Fail(Fault(StoreError::NotApplied, _))), Some(fault)) => {
                    Next::Reroute(fault.clone())
                }
                (Some(next), _) => next,
                (None, _) => Next::Fail(Fault::in_doubt("no reply")),
            };
            (pending, next)
        };
        let steps = operations.into_iter().zip(replies).map(decide).collect();
        (proof, steps)
    }

    fn barrier_operation(&self) -> Option<&Pending> {
        self.operations.get(self.barrier?)
    }

    fn only_reads(&self, pending: &Pending) -> bool {
        self.probing && pending.is_new_claim()
    }

    fn command<'a>(&self, pending: &'a Pending) -> &'a Command {
        match self.only_reads(pending) {
            true => &Command::Read,
            false => &pending.operation.command,
        }
    }

    fn proof(&self, node: &Node, barrier: Option<&RedisValue>, wait: Option<RedisValue>) -> Proof {
        let Some(Quorum { replicas, patience }) = self.quorum else {
            return Proof::Unneeded;
        };
        let holding: u64 = wait.as_ref().and_then(RedisValue::as_number).unwrap_or(0);
        // After such an error the barrier can be tried again, on another operation's key.
        let is_about_the_key = |message: &str| {
            message.starts_with("WRONGTYPE") || Redirect::read(message, node).is_some()
        };
        match (barrier, wait) {
            (_, Some(RedisValue::Error(message))) => Proof::Lacking(describe_error(&message)),
            _ if holding < replicas.into() => Proof::Lacking(format!(
                "{holding} of {replicas} replicas confirming within {patience} ms"
            )),
            (Some(RedisValue::Integer(1)), _) => Proof::Everything,
            // Such as a missing right, which no repeat would cure.
            (Some(RedisValue::Error(message)), _) if !is_about_the_key(message) => {
                Proof::Lacking(describe_error(message))
            }
            _ => Proof::OwnWrites,
        }
    }

    fn judge(&self, node: &Node, pending: &mut Pending, reply: RedisValue, proof: &Proof) -> Next {
        let error = reply.as_error();
        if let Some(redirect) = error.and_then(|message| Redirect::read(message, node)) {
            return Next::Follow(redirect);
        }
        if let Some(fault) = wrong_server(&reply) {
            return Next::Reroute(fault);
        }
        let is_error = error.is_some();
        let answer = match interpret(self.command(pending), reply) {
            Ok(answer) => answer,
            Err(Failure::Fault(fault)) => return Next::Fail(fault),
            Err(Failure::NoScript) => {
                pending.script = Script::InFull;
                return Next::Repeat;
            }
        };
        // Only a write or its refusal needs proof. A record that was merely read may yet be lost,
        // but the request that read it can run only after a confirmed write of its own.
        let command = &pending.operation.command;
        let needs_none = match (command, &answer) {
            (Command::Read, _) => true,
            (Command::Create(_), Answer::Found { value, .. }) => {
                Stamp::of(value) != pending.stamp()
            }
            // The key is of another type, which no write of ours can change.
            _ => is_error,
        };
        let wrote = matches!((command, &answer), (Command::Create(_), Answer::Written));
        match (proof, self.only_reads(pending)) {
            _ if needs_none => Next::Report(answer),
            (Proof::Lacking(cause), true) => Next::Fail(Fault::not_applied(cause)),
            (Proof::Lacking(cause), false) => Next::Fail(Fault::in_doubt(cause)),
            (_, true) => Next::Repeat,
            (Proof::OwnWrites, _) if !wrote => {
                pending.applied = true;
                Next::Repeat
            }
            (Proof::Unneeded | Proof::Everything | Proof::OwnWrites, _) => Next::Report(answer),
        }
    }
}

fn wrong_server(reply: &RedisValue) -> Option<Fault> {
    let message = reply.as_error()?;
    let is_wrong = WRONG_SERVER.iter().any(|code| message.starts_with(code));
    is_wrong.then(|| Fault::not_applied(describe_error(message)))
}
