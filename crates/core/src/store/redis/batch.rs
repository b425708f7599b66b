//! Operations for one primary, and the proof that its replicas hold what they did.
//!
//! One `WAIT` ends the batch, but it covers only what its own connection wrote. That is enough for a
//! create that wrote. A repeated command writes nothing, and a swap's reply does not show whether it
//! was a repeat. So for those a [barrier](RedisCommand::barrier) comes first.

use super::call::{Fault, describe_error};
use super::node::Redirect;
use super::pending::Pending;
use super::script::{Failure, Script, interpret};
use super::watch::{Check, Gate, Watch};
use super::{Node, RedisCommand, RedisOptions, RedisValue};
use crate::model::{Millis, Stamp};
use crate::store::{Answer, Command, StoreError};

/// The refusals of a server that is not, or not yet, the primary.
const WRONG_SERVER: [&str; 4] = ["READONLY", "LOADING", "MASTERDOWN", "CLUSTERDOWN"];
const A_REPLICA: &str = "a server that is a replica, to which nothing is written; give an address that leads to the primary";

/// How many replicas must hold a write, and how long `WAIT` gives them.
#[derive(Clone, Copy)]
pub struct Quorum {
    pub replicas: u8,
    pub patience: Millis,
}

pub struct Batch {
    pub operations: Vec<Pending>,
    pub quorum: Option<Quorum>,
    /// When it was sent. `None` if the node is not known to be a primary.
    gate: Option<Gate>,
    /// The replicas did not answer last time, so claims only read until they do. Otherwise each
    /// refused request would leave a claim and a withdrawal, neither of which can be confirmed.
    probing: bool,
    check: Option<Check>,
    has_barrier: bool,
    /// The server takes `SET … IFEQ`.
    has_ifeq: bool,
}

/// What a batch's replies have shown.
pub struct Outcome {
    pub proof: Proof,
    pub steps: Vec<(Pending, Next)>,
    /// The shard's own keys are elsewhere, or on their way there.
    pub redirect: Option<Redirect>,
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
    /// Until a poll has seen what the server is, and for a claim until any pause is over.
    Hold,
}

impl Batch {
    /// `unconfirmed` says that too few replicas answered the last `WAIT`.
    pub fn new(
        now: Millis,
        operations: Vec<Pending>,
        watch: Option<&Watch>,
        unconfirmed: bool,
        options: &RedisOptions,
    ) -> (Self, Vec<RedisCommand>) {
        let writes = |pending: &Pending| pending.operation.command.write().is_some();
        let watch = watch.filter(|_| operations.iter().any(writes));
        let gate = watch.map(|watch| watch.gate(now));
        let replicas = watch.map_or(0, |watch| watch.quorum(options));
        let mut batch = Self {
            operations,
            quorum: None,
            probing: unconfirmed && replicas > 0 && gate == Some(Gate::Open),
            gate,
            check: None,
            has_barrier: false,
            has_ifeq: watch.is_some_and(|watch| watch.has_ifeq),
        };
        let mut commands = Vec::with_capacity(batch.operations.len() + 4);
        let mut has_writes = false;
        for pending in &batch.operations {
            let (key, command) = (
                pending.operation.record.store_key(&options.namespace),
                batch.command(pending),
            );
            has_writes |= command.write().is_some();
            commands.extend(pending.asking.then_some(RedisCommand::Asking));
            commands.push(RedisCommand::Record(
                key,
                command.clone(),
                batch.script(pending),
            ));
        }
        let Some(watch) = watch else {
            return (batch, commands);
        };
        batch.check = Some(watch.check(options, &mut commands));
        if replicas > 0 && (has_writes || batch.probing) {
            let patience = options.patience();
            batch.quorum = Some(Quorum { replicas, patience });
            batch.has_barrier =
                batch.probing || batch.operations.iter().any(Pending::needs_barrier);
            commands.extend(
                batch
                    .has_barrier
                    .then(|| RedisCommand::barrier(watch.keys.named("barrier"))),
            );
            commands.push(RedisCommand::Wait { replicas, patience });
        }
        (batch, commands)
    }

    /// The latest deadline of its operations.
    pub fn deadline(&self) -> Millis {
        let deadline = |pending: &Pending| pending.operation.deadline;
        self.operations.iter().map(deadline).max().unwrap_or(0)
    }

    /// Takes `node`'s reply to each of its commands.
    pub fn read(
        mut self,
        now: Millis,
        node: &Node,
        watch: Option<&mut Watch>,
        mut values: Vec<RedisValue>,
    ) -> Outcome {
        let wait = self.quorum.and_then(|_| values.pop());
        let barrier = values.pop_if(|_| self.has_barrier);
        let mut values = values.into_iter();
        let take = |pending: &Pending| values.nth(pending.asking.into());
        let replies: Vec<_> = self.operations.iter().map(take).collect();
        let checked = watch.zip(self.check.as_ref());
        let gate = checked.and_then(|(watch, check)| watch.on_check(now, check, values.as_slice()));
        let mut errors = values
            .as_slice()
            .iter()
            .chain(&barrier)
            .filter_map(RedisValue::as_error);
        let redirect = errors.find_map(|error| Redirect::read(error, node));
        let proof = self.proof(barrier.as_ref().filter(|_| redirect.is_none()), wait);
        // A demoted primary still answers reads, so the barrier may be the only command it refuses.
        let demotion = barrier.as_ref().and_then(wrong_server);

        let operations = std::mem::take(&mut self.operations);
        let decide = |(mut pending, reply): (Pending, Option<RedisValue>)| {
            let next =
                reply.map(|reply| self.judge(node, &mut pending, reply, &proof, gate.as_ref()));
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
        Outcome {
            proof,
            steps,
            redirect,
        }
    }

    fn only_reads(&self, pending: &Pending) -> bool {
        match self.gate {
            None | Some(Gate::Replica) => true,
            Some(Gate::Open) => self.probing && pending.is_claim && !pending.applied,
            Some(_) => pending.is_claim,
        }
    }

    fn command<'a>(&self, pending: &'a Pending) -> &'a Command {
        match self.only_reads(pending) {
            true => &Command::Read,
            false => &pending.operation.command,
        }
    }

    fn script(&self, pending: &Pending) -> Script {
        match pending.script {
            Script::Avoided if !self.has_ifeq || self.only_reads(pending) => Script::ByHash,
            script => script,
        }
    }

    fn proof(&self, barrier: Option<&RedisValue>, wait: Option<RedisValue>) -> Proof {
        let Some(Quorum { replicas, patience }) = self.quorum else {
            return Proof::Unneeded;
        };
        let holding: u64 = wait.as_ref().and_then(RedisValue::as_number).unwrap_or(0);
        match (barrier, wait) {
            (_, Some(RedisValue::Error(message))) => Proof::Lacking(describe_error(&message)),
            _ if holding < replicas.into() => Proof::Lacking(format!(
                "{holding} of {replicas} replicas confirming within {patience} ms"
            )),
            (Some(RedisValue::Error(message)), _) => Proof::Lacking(describe_error(message)),
            (Some(_), _) => Proof::Everything,
            (None, _) => Proof::OwnWrites,
        }
    }

    /// `gate` is what the check has shown.
    fn judge(
        &self,
        node: &Node,
        pending: &mut Pending,
        reply: RedisValue,
        proof: &Proof,
        gate: Option<&Gate>,
    ) -> Next {
        let error = reply.as_error();
        let redirect = match error.and_then(|message| Redirect::read(message, node)) {
            // It says that the key is absent here, which is believed no sooner than from a claim.
            Some(redirect) if redirect.asking && pending.is_claim && gate != Some(&Gate::Open) => {
                return stop_claim(gate, pending.applied);
            }
            redirect => redirect,
        };
        if let Some(redirect) = redirect {
            return Next::Follow(redirect);
        }
        if let Some(fault) = wrong_server(&reply) {
            return Next::Reroute(fault);
        }
        let is_error = error.is_some();
        let answer = match interpret(self.command(pending), self.script(pending), reply) {
            Ok(answer) => answer,
            Err(Failure::Fault(fault)) => return Next::Fail(fault),
            Err(Failure::Needs(script)) => {
                pending.script = script;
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
        let was_read = self.only_reads(pending);
        let fault = |cause: &str| match was_read {
            true => Fault::not_applied(cause),
            false => Fault::in_doubt(cause),
        };
        let next = match (gate, proof) {
            (Some(Gate::Replica), _) if command.write().is_some() => {
                Next::Reroute(fault(A_REPLICA))
            }
            _ if needs_none => return Next::Report(answer),
            (None, _) => Next::Hold,
            (Some(gate), _) if pending.is_claim && *gate != Gate::Open => {
                stop_claim(Some(gate), pending.applied || !was_read)
            }
            (_, Proof::Lacking(cause)) => Next::Fail(fault(cause)),
            _ if was_read => Next::Repeat,
            (_, Proof::OwnWrites) if !wrote => Next::Repeat,
            (_, Proof::Unneeded | Proof::Everything | Proof::OwnWrites) => Next::Report(answer),
        };
        pending.applied |= !was_read;
        next
    }
}

/// For a claim whose gate is not open.
fn stop_claim(gate: Option<&Gate>, may_be_applied: bool) -> Next {
    match gate {
        Some(Gate::Evicting) => Next::Report(Answer::Evicting { may_be_applied }),
        Some(Gate::Refused(cause)) => Next::Fail(Fault::not_applied(&**cause)),
        _ => Next::Hold,
    }
}

fn wrong_server(reply: &RedisValue) -> Option<Fault> {
    let message = reply.as_error()?;
    let is_wrong = WRONG_SERVER.iter().any(|code| message.starts_with(code));
    is_wrong.then(|| Fault::not_applied(describe_error(message)))
}
