//! One Redis server. It applies `Command::decide`, which `tests/stores` holds to real Redis.

use std::collections::BTreeMap;
use std::sync::Arc;

use idempotency_core::model::Millis;
use idempotency_core::store::redis::{RedisCommand, RedisValue, StoreReply};
use idempotency_core::store::{Answer, Command, Decision};

use super::fakes::redis_reply;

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
    held_replies: Vec<RedisValue>,
    early_replies: Vec<RedisValue>,
}

impl Redis {
    /// How many keys have ever been written.
    pub fn keys(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes_stored(&self) -> usize {
        self.entries.values().map(|(value, _)| value.len()).sum()
    }

    /// Each key that has been written, and its latest value.
    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        (self.entries.iter()).map(|(key, (value, _))| (key.as_slice(), value.as_slice()))
    }

    pub(super) fn apply_all_but_last(&mut self, now: Millis, commands: &[RedisCommand]) {
        for command in &commands[..commands.len() - 1] {
            let reply = self.reply_to(now, command);
            self.held_replies.push(reply);
        }
    }

    /// The call that was held comes next.
    pub(super) fn resume(&mut self) {
        self.early_replies = std::mem::take(&mut self.held_replies);
    }

    pub(super) fn call(&mut self, now: Millis, commands: &[RedisCommand]) -> Option<StoreReply> {
        let size: usize = commands.iter().map(RedisCommand::size).sum();
        if matches!(self.health, Health::RefusingOver(limit) if size > limit) {
            return Some(StoreReply::reset_or_timeout());
        }
        let mut replies = std::mem::take(&mut self.early_replies);
        for command in &commands[replies.len()..] {
            replies.push(match self.health {
                Health::Down => RedisValue::Error("MISCONF cannot write to disk".into()),
                _ => self.reply_to(now, command),
            });
        }
        self.calls.push(replies.len());
        if self.health == Health::StallingAfterOneCall {
            self.health = Health::Stalled;
        }
        (self.health != Health::LosingReplies).then(|| StoreReply::answered(replies))
    }

    fn reply_to(&mut self, now: Millis, command: &RedisCommand) -> RedisValue {
        let RedisCommand::Record(key, command, _) = command else {
            panic!("a lone server with no replicas got {command:?}");
        };
        redis_reply(command, self.execute(now, key, command))
    }

    fn execute(&mut self, now: Millis, key: &[u8], command: &Command) -> Answer {
        let held = self
            .entries
            .get(key)
            .filter(|(_, expires_at)| *expires_at > now);
        match command.decide(held.map(|(value, expires_at)| (value.as_slice(), expires_at - now))) {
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
