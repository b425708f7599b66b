//! The parts of a pretend host that both simulations and the core's stories need.

#[path = "no_shared_data.rs"]
mod no_shared_data;

use std::collections::BTreeMap;
use std::sync::Arc;

use idempotency_core::model::Millis;
use idempotency_core::store::redis::{RedisCommand, RedisValue, Script};
use idempotency_core::store::{Answer, Command, Decision};

pub use no_shared_data::NoSharedData;

/// What Redis replies when a command has this answer. `tests/stores` checks the real replies.
fn redis_reply(command: &Command, answer: Answer) -> RedisValue {
    let expiry = command.write().map(|write| write.expires_in);
    assert_ne!(expiry, Some(0), "Redis refuses an expiry of zero");
    RedisValue::Bytes(match answer {
        Answer::Written if matches!(command, Command::Create(_)) => return RedisValue::Nil,
        Answer::Written => b"W".into(),
        Answer::Absent => b"A".into(),
        Answer::Refused => b"R".into(),
        Answer::Found { value, expires_in } => match expires_in {
            Some(left) => [format!("F{left} ").into(), value].concat(),
            None => value,
        },
        Answer::Full | Answer::Evicting { .. } => {
            return RedisValue::Error("OOM command not allowed".into());
        }
    })
}

/// The reply to a command on a record. `execute` applies it by the script's rules.
pub fn record_reply(
    command: &Command,
    script: Script,
    is_as_likely: bool,
    execute: impl FnOnce() -> Answer,
) -> RedisValue {
    if script == Script::Avoided && !is_as_likely {
        return RedisValue::Nil;
    }
    match execute() {
        Answer::Written if script == Script::Avoided => RedisValue::Status,
        Answer::Refused | Answer::Found { .. } if script == Script::Avoided => {
            panic!("IFEQ overwrites a record that the script would keep")
        }
        answer => redis_reply(command, answer),
    }
}

/// Whether `SET … IFEQ` would write.
pub fn is_as_likely(command: &Command, held: Option<(&[u8], Millis)>) -> bool {
    let likely = command
        .write()
        .and_then(|write| write.likely_replaces.as_ref());
    likely
        .zip(held)
        .is_some_and(|(likely, held)| **likely == held.0)
}

/// A server's keys, each with its value and when it expires.
#[derive(Clone, Default)]
pub struct Keys(pub BTreeMap<Vec<u8>, (Arc<Vec<u8>>, Millis)>);

impl Keys {
    /// The reply to a command on a key, and whether it wrote.
    pub fn execute(&mut self, now: Millis, command: &RedisCommand) -> (RedisValue, bool) {
        let key = key_of(command).expect("a command on a key");
        let held = self.0.get(key).filter(|(_, expires_at)| *expires_at > now);
        let held = held.map(|(value, expires_at)| (value.as_slice(), expires_at - now));
        let value = || {
            held.map_or(RedisValue::Nil, |(value, _)| {
                RedisValue::Bytes(value.into())
            })
        };
        let (reply, value, life) = match command {
            RedisCommand::Record(_, command, script) => {
                let mut written = None;
                let execute = || match command.decide(held) {
                    Decision::Answer(answer) => answer,
                    Decision::Write(write) => {
                        written = Some(write);
                        Answer::Written
                    }
                };
                let reply = record_reply(command, *script, is_as_likely(command, held), execute);
                match written {
                    Some(write) => (reply, Arc::clone(&write.value), write.expires_in),
                    None => return (reply, false),
                }
            }
            RedisCommand::Replace(_, new, life) => (value(), Arc::new(new.clone()), *life),
            RedisCommand::TimeLeft(_) => {
                return (
                    RedisValue::Integer(held.map_or(-2, |(_, left)| left as i64)),
                    false,
                );
            }
            _ => return (value(), false),
        };
        self.0.insert(key.into(), (value, now + life));
        (reply, true)
    }

    /// Makes it look as if the store had been in use for a minute, so that no pause is left.
    pub fn age_eras(&mut self) {
        let eras = self.0.iter_mut().filter(|(key, _)| key.ends_with(b":era"));
        eras.for_each(|(_, (_, expires_at))| *expires_at -= 60_000);
    }
}

pub fn key_of(command: &RedisCommand) -> Option<&[u8]> {
    use RedisCommand::{Get, Record, Replace, TimeLeft};
    match command {
        Record(key, ..) | Get(key) | TimeLeft(key) | Replace(key, ..) => Some(key),
        _ => None,
    }
}

/// Whether a key is a record's, and not one of those that workers keep on each shard.
pub fn is_record(key: &[u8]) -> bool {
    !key.contains(&b'{')
}

/// The reply to `INFO` or `HELLO` of a server that never evicts. `history` is its replication id.
pub fn describe(
    command: &RedisCommand,
    is_primary: bool,
    history: usize,
    replicas: usize,
    has_ifeq: bool,
) -> RedisValue {
    let role = if is_primary { "master" } else { "slave" };
    let text = |text: &str| RedisValue::Bytes(text.into());
    match command {
        RedisCommand::Hello => RedisValue::List(vec![text("role"), text(role)]),
        RedisCommand::Info("replication") => {
            let replicas = "slave0:state=online\n".repeat(replicas);
            text(&format!("role:{role}\n{replicas}master_replid:{history}"))
        }
        RedisCommand::Info("server") => {
            let version = if has_ifeq { "8.4" } else { "7.0" };
            text(&format!("run_id:{history}\nredis_version:{version}"))
        }
        RedisCommand::Info("memory") => text("maxmemory_policy:noeviction"),
        RedisCommand::Info(_) => text(""),
        other => panic!("a lone server with no replicas got {other:?}"),
    }
}
