//! Keeps the history of each request's store calls.

use idempotency_core::model::{RecordId, Stamp, State};
use idempotency_core::store::redis::{RedisCommand, Script};
use idempotency_core::store::{Answer, Command, Operation, Ticket};

use crate::history::{CallKind, CallLog};
use crate::world::{World, trace};

#[derive(Clone, Copy)]
pub struct CallId {
    pub request: usize,
    pub call: usize,
    pub ticket: Ticket,
}

/// One command of a call to Redis.
#[derive(Clone)]
pub struct SentCommand {
    pub record: RecordId,
    pub command: Command,
    pub script: Script,
}

impl From<RedisCommand> for SentCommand {
    fn from(sent: RedisCommand) -> Self {
        let RedisCommand::Record(key, command, script) = sent else {
            panic!("{sent:?} is not a command on a record");
        };
        let id = key.strip_prefix(b"idempotency:").unwrap();
        Self {
            record: str::from_utf8(id).unwrap().parse().unwrap(),
            script,
            command,
        }
    }
}

/// A call that has had no result yet.
pub struct OpenCall {
    pub id: CallId,
    operation: Operation,
    is_out: bool,
}

impl OpenCall {
    fn is(&self, sent: &SentCommand) -> bool {
        // A create that was held is repeated as a swap.
        let is_repeat = matches!((&self.operation.command, &sent.command), (Command::Create(own), Command::Swap(write, Some(_))) if own == write);
        self.operation.record == sent.record
            && (self.operation.command == sent.command || is_repeat)
    }
}

pub fn stamp_of(command: &Command) -> Option<Stamp> {
    Stamp::of(&command.write()?.value)
}

impl World {
    pub fn call_log(&mut self, id: CallId) -> &mut CallLog {
        &mut self.history.requests[id.request].calls[id.call]
    }

    pub fn read_spy(&mut self, worker: usize) {
        let mut notes = self.proxies[worker].notes.lock().unwrap();
        let submitted = std::mem::take(&mut notes.submitted);
        let answered = std::mem::take(&mut notes.answered);
        drop(notes);
        for operation in submitted {
            self.open_call(worker, operation);
        }
        for ticket in answered {
            let calls = &mut self.proxies[worker].open_calls;
            let place = calls.iter().position(|call| call.id.ticket == ticket);
            let id = calls.remove(place.expect("a call has two results")).id;
            self.call_log(id).answered_at = Some(self.now);
            trace!(
                self,
                "request {} hears back on call {}", id.request, id.call
            );
        }
    }

    fn open_call(&mut self, worker: usize, operation: Operation) {
        let (stamp, ticket) = (stamp_of(&operation.command), operation.ticket);
        let owner = stamp.and_then(|stamp| self.token_owners.get(&stamp.token.0).copied());
        let request = ticket
            .stream
            .map(|stream| stream as usize)
            .or(owner)
            .unwrap();
        if let Some(stamp) = stamp {
            self.token_owners.entry(stamp.token.0).or_insert(request);
        }
        if ticket.stream.is_none() {
            self.coverage.reach("store", "background write");
        }
        let is_sent = !self.history.requests[request].sent.is_empty();
        let calls = &mut self.history.requests[request].calls;
        let call = calls.len();
        let kind = match (&operation.command, stamp.map(|stamp| stamp.state)) {
            _ if ticket.stream.is_none() => CallKind::Background,
            // After a slow claim, the first renewal can leave in the same instant as the request.
            (_, Some(State::Running | State::Reserved)) if is_sent => CallKind::Renewal,
            (_, Some(State::Reserved)) => CallKind::Reservation,
            // It makes a redirect last longer.
            (Command::Swap(_, Some(_)), Some(State::Completed | State::NotKept))
                if owner.is_some() =>
            {
                CallKind::Background
            }
            (Command::Swap(_, None), state) if state != Some(State::Running) => CallKind::LastWrite,
            _ => CallKind::Claim,
        };
        calls.push(CallLog::new(self.now, kind));
        self.last_asked_about.insert(request, operation.record);
        trace!(
            self,
            "request {request} makes call {call} on {:.4}: {}",
            operation.record.to_string(),
            describe(&operation.command)
        );
        self.proxies[worker].open_calls.push(OpenCall {
            id: CallId {
                request,
                call,
                ticket,
            },
            operation,
            is_out: false,
        });
    }

    /// The call that a command on the wire must be, byte for byte. `None` for the store's own: a
    /// restore, or a read in place of a claim.
    pub fn call_behind(&mut self, worker: usize, sent: &SentCommand) -> Option<CallId> {
        let calls = self.proxies[worker].open_calls.iter_mut();
        let call = calls
            .filter(|call| call.is(sent))
            // Of equal calls, the first that is unsent; else the last, which is being sent again.
            .reduce(|first, later| if first.is_out { later } else { first });
        assert!(
            call.is_some() || self.scenario.store_forgets,
            "the wire carries a command that nobody waits for"
        );
        let call = call?;
        call.is_out = true;
        Some(call.id)
    }

    /// Two requests can read one record at once, and the wire does not say whose read is whose.
    pub fn calls_like(&self, worker: usize, sent: &SentCommand) -> Vec<CallId> {
        let calls = self.proxies[worker].open_calls.iter();
        let equal = calls.filter(|call| call.is_out && call.is(sent));
        equal.map(|call| call.id).collect()
    }

    pub fn describe_answer(&self, answer: &Answer) -> String {
        let Answer::Found { value, expires_in } = answer else {
            return format!("{answer:?}");
        };
        let stamp = Stamp::of(value).unwrap();
        let owner = self.token_owners.get(&stamp.token.0);
        let owner = owner.map_or("the operator".into(), |request| {
            format!("request {request}")
        });
        let left = expires_in.map_or(String::new(), |left| format!(", {left} ms left"));
        format!("found {:?} by {owner}{left}", stamp.state)
    }
}

fn describe(command: &Command) -> String {
    let verb = match command {
        Command::Read => return "read".into(),
        Command::Create(_) => "create",
        Command::Swap(_, None) => "swap its own record for",
        Command::Swap(_, Some(_)) => "swap the record it found for",
    };
    let (state, life) = (
        stamp_of(command).unwrap().state,
        command.write().unwrap().expires_in,
    );
    format!("{verb} {state:?}, to last {life} ms")
}
