//! The parts of a pretend host that both simulations and the core's stories need.

use idempotency_core::store::memory::SharedData;
use idempotency_core::store::redis::RedisValue;
use idempotency_core::store::{Answer, Command, StoreError};

/// Shared data for a worker whose store is Redis.
pub struct NoSharedData;

impl SharedData for NoSharedData {
    type Version = ();

    fn get(&self, _: &str) -> Result<(Vec<u8>, ()), StoreError> {
        unreachable!("only the memory store reads shared data")
    }

    fn set(&self, _: &str, _: &[u8], (): ()) -> Result<bool, StoreError> {
        unreachable!("only the memory store writes shared data")
    }
}

/// What Redis replies when a command has this answer. `tests/stores` checks the real replies.
pub fn redis_reply(command: &Command, answer: Answer) -> RedisValue {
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
        Answer::Full => return RedisValue::Error("OOM command not allowed".into()),
    })
}
