//! One Redis server. It applies `Command::decide`, which `tests/stores` holds to real Redis.

use idempotency_core::model::Millis;
use idempotency_core::store::redis::{RedisCommand, RedisValue, StoreReply};

use super::fakes::{Keys, describe, is_record, key_of};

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
    keys: Keys,
    /// Until then it looks as if it had long been in use.
    has_been_flushed: bool,
    /// How many replies have carried a record.
    pub fetches: usize,
    /// How many operations each batch has had.
    pub calls: Vec<usize>,
    /// The replies to the commands of a held call that have been applied.
    held_replies: Vec<RedisValue>,
    early_replies: Vec<RedisValue>,
}

impl Redis {
    /// How many keys have ever been written.
    pub fn keys(&self) -> usize {
        self.values().count()
    }

    pub fn bytes_stored(&self) -> usize {
        self.values().map(|(_, value)| value.len()).sum()
    }

    /// Each key that has been written, and its latest value.
    pub(super) fn values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let records = self.keys.0.iter().filter(|(key, _)| is_record(key));
        records.map(|(key, (value, _))| (key.as_slice(), value.as_slice()))
    }

    pub fn flush(&mut self) {
        (self.keys, self.has_been_flushed) = (Keys::default(), true);
    }

    /// `None` if it is a batch. The stories' faults spare polls.
    pub(super) fn answer_poll(
        &mut self,
        now: Millis,
        commands: &[RedisCommand],
    ) -> Option<StoreReply> {
        let replies = commands.iter().map(|command| self.reply_to(now, command));
        (operations_in(commands) == 0).then(|| StoreReply::answered(replies.collect()))
    }

    pub(super) fn apply_all_but_last(&mut self, now: Millis, commands: &[RedisCommand]) {
        for command in &commands[..operations_in(commands) - 1] {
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
                Health::Down if operations_in(std::slice::from_ref(command)) == 1 => {
                    RedisValue::Error("MISCONF cannot write to disk".into())
                }
                _ => self.reply_to(now, command),
            });
        }
        self.calls.push(operations_in(commands));
        if self.health == Health::StallingAfterOneCall {
            self.health = Health::Stalled;
        }
        (self.health != Health::LosingReplies).then(|| StoreReply::answered(replies))
    }

    fn reply_to(&mut self, now: Millis, command: &RedisCommand) -> RedisValue {
        let Some(key) = key_of(command) else {
            return describe(command, true, 0, 0, false);
        };
        let (reply, wrote) = self.keys.execute(now, command);
        if wrote && key.ends_with(b":era") && !self.has_been_flushed {
            self.keys.age_eras();
        }
        self.fetches +=
            usize::from(is_record(key) && reply.as_bytes().is_some_and(|reply| reply.len() > 1));
        reply
    }
}

fn operations_in(commands: &[RedisCommand]) -> usize {
    commands
        .iter()
        .filter_map(key_of)
        .filter(|key| is_record(key))
        .count()
}
