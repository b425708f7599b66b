//! The parts of a pretend host that both simulations and the core's stories need.

#[path = "../stores/no_shared_data.rs"]
mod no_shared_data;

use idempotency_core::store::redis::RedisValue;
use idempotency_core::store::{Answer, Command};

pub use no_shared_data::NoSharedData;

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
