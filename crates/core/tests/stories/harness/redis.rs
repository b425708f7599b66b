//! Redis behind the bridge. It applies `Command::decide`, which `tests/stores` holds to real Redis.

use std::collections::BTreeMap;
use std::sync::Arc;

use idempotency_core::model::{Millis, Reply, Response};
use idempotency_core::store::resp::{self, read_reply};
use idempotency_core::store::{Answer, Command, Decision, Prior, Write};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Up,
    /// Calls fail at once, and change nothing.
    Down,
    /// Calls wait on the way there.
    Stalled,
    StallingAfterOneCall,
    /// The next call's last command waits at a slow shard, and so does its reply. Other calls pass.
    HoldingOneClaim,
    /// Calls are applied, and never answered.
    LosingReplies,
    /// A call of more bytes than this has its connection closed.
    RefusingOver(usize),
}

#[derive(Default)]
pub struct Redis {
    pub(super) health: Health,
    /// Each value, and when it expires.
    entries: BTreeMap<Vec<u8>, (Arc<Vec<u8>>, Millis)>,
    /// How many replies have carried a record.
    pub fetches: usize,
    /// How many commands each call has had.
    pub calls: Vec<usize>,
    /// The replies to the commands of a held call that have been applied.
    held_replies: Vec<Vec<u8>>,
    early_replies: Vec<Vec<u8>>,
}

impl Redis {
    /// How many keys have ever been written.
    pub fn keys(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes_stored(&self) -> usize {
        self.entries.values().map(|it| it.0.len()).sum()
    }

    /// Each key that has been written, and its latest value.
    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        (self.entries.iter()).map(|(key, (value, _))| (key.as_slice(), value.as_slice()))
    }

    pub(super) fn apply_all_but_last(&mut self, now: Millis, mut commands: &[u8]) {
        while let (key, command) = read_command(&mut commands)
            && !commands.is_empty()
        {
            let reply = encode(&command, self.execute(now, key, &command));
            self.held_replies.push(reply);
        }
    }

    /// The call that was held comes next.
    pub(super) fn resume(&mut self) {
        self.early_replies = std::mem::take(&mut self.held_replies);
    }

    pub(super) fn call(&mut self, now: Millis, mut commands: &[u8]) -> Option<Reply> {
        if matches!(self.health, Health::RefusingOver(limit) if commands.len() > limit) {
            return Some(Reply::Broken);
        }
        let mut replies = Vec::new();
        let mut early = std::mem::take(&mut self.early_replies).into_iter();
        while !commands.is_empty() {
            let (key, command) = read_command(&mut commands);
            replies.push(match self.health {
                _ if let Some(reply) = early.next() => reply,
                Health::Down => b"-MISCONF cannot write to disk\r\n".into(),
                _ => encode(&command, self.execute(now, key, &command)),
            });
        }
        self.calls.push(replies.len());
        if self.health == Health::StallingAfterOneCall {
            self.health = Health::Stalled;
        }
        (self.health != Health::LosingReplies).then_some(Reply::Answered(Response {
            status: 200,
            body: replies.concat().into(),
            ..Response::default()
        }))
    }

    fn execute(&mut self, now: Millis, key: &[u8], command: &Command) -> Answer {
        let held = self.entries.get(key).filter(|it| it.1 > now);
        match command.decide(held.map(|it| (it.0.as_slice(), it.1 - now))) {
            Decision::Answer(answer) => {
                self.fetches += usize::from(matches!(answer, Answer::Found { .. }));
                answer
            }
            Decision::Write(write) => {
                let entry = (Arc::clone(&write.value), now + write.expires_in);
                self.entries.insert(key.into(), entry);
                Answer::Written
            }
        }
    }
}

fn read_command<'a>(input: &mut &'a [u8]) -> (&'a [u8], Command) {
    let number = |digits: &[u8]| -> u64 { str::from_utf8(digits).unwrap().parse().unwrap() };
    let line_end = input.iter().position(|byte| *byte == b'\n').unwrap();
    let count = number(input.split_off(..=line_end).unwrap()[1..].trim_ascii());
    let argument = |_| match read_reply(input) {
        Ok(resp::Reply::Bulk(argument)) => argument,
        other => panic!("not an argument: {other:?}"),
    };
    let arguments: Vec<_> = (0..count).map(argument).collect();
    let write = |value: &[u8], expiry| Write {
        value: Arc::new(value.into()),
        expires_in: number(expiry),
    };
    match arguments[..] {
        [b"SET", key, value, b"NX", b"GET", b"PX", expiry] => {
            (key, Command::Create(write(value, expiry)))
        }
        [b"EVALSHA", _, b"1", key] => (key, Command::Read),
        [b"EVALSHA", _, b"1", key, value, expiry] => {
            (key, Command::Swap(write(value, expiry), None))
        }
        [b"EVALSHA", _, b"1", key, value, expiry, stamp, most] => {
            let prior = Prior::new(stamp, number(most));
            (key, Command::Swap(write(value, expiry), Some(prior)))
        }
        _ => panic!("an unknown command: {arguments:?}"),
    }
}

fn encode(command: &Command, answer: Answer) -> Vec<u8> {
    let text = match answer {
        Answer::Written if matches!(command, Command::Create(_)) => return b"$-1\r\n".into(),
        Answer::Written => b"W".into(),
        Answer::Absent => b"A".into(),
        Answer::Refused => b"R".into(),
        Answer::Found { value, expires_in } => match expires_in {
            Some(left) => [format!("F{left} ").into(), value].concat(),
            None => value,
        },
        Answer::Full => unreachable!("only the memory store is ever full"),
    };
    [format!("${}\r\n", text.len()).as_bytes(), &text, b"\r\n"].concat()
}
