//! The store's three commands as Redis commands, and Redis's replies as their answers. A create is
//! a plain `SET`; the others run `swap.lua`, which a run's last write can often avoid.

use super::RedisValue;
use super::call::{Fault, describe_error};
use crate::store::{Answer, Command, NEVER};

const SCRIPT: &str = include_str!("swap.lua");
const SCRIPT_SHA1: &str = "5cda382f7bc5817d8a4524e85dd4f8d27dc081b7";

/// How a command names `swap.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    ByHash,
    /// After NOSCRIPT. Unlike `SCRIPT LOAD`, this needs no further right and no further command.
    InFull,
    /// `SET … IFEQ` in its place, for a write that knows what it likely replaces. Lua would copy and
    /// hash the whole record. If the key holds anything else, nothing happens.
    Avoided,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was done, and the command must be sent this way.
    Needs(Script),
    Fault(Fault),
}

/// Hands the Redis command's name and arguments to `send`.
pub fn with_words<T>(
    command: &Command,
    key: &[u8],
    script: Script,
    send: impl FnOnce(&[&[u8]]) -> T,
) -> T {
    let is_avoided = script == Script::Avoided;
    let [eval, script]: [&[u8]; 2] = match script {
        Script::ByHash | Script::Avoided => [b"EVALSHA", SCRIPT_SHA1.as_bytes()],
        Script::InFull => [b"EVAL", SCRIPT.as_bytes()],
    };
    let Some(write) = command.write() else {
        return send(&[eval, script, b"1", key]);
    };
    let (mut digits, mut more_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
    let (value, expiry) = (&write.value[..], digits.format(write.expires_in).as_bytes());
    match command {
        _ if is_avoided && let Some(running) = &write.likely_replaces => {
            send(&[b"SET", key, value, b"IFEQ", running, b"PX", expiry])
        }
        Command::Swap(_, Some(prior)) => {
            let most = more_digits.format(prior.max_expires_in).as_bytes();
            send(&[eval, script, b"1", key, value, expiry, &prior.stamp, most])
        }
        Command::Swap(_, None) => send(&[eval, script, b"1", key, value, expiry]),
        _ => send(&[b"SET", key, value, b"NX", b"GET", b"PX", expiry]),
    }
}

/// What Redis's reply to `command` means.
pub fn interpret(command: &Command, script: Script, reply: RedisValue) -> Result<Answer, Failure> {
    let is_avoided = script == Script::Avoided;
    // A proxy may not know `IFEQ`, although its server does.
    let is_unknown = reply
        .as_error()
        .is_some_and(|error| error.starts_with("ERR "));
    if is_avoided && (reply == RedisValue::Nil || is_unknown) {
        return Err(Failure::Needs(Script::ByHash));
    }
    let answer = match (command, reply) {
        (Command::Swap(..), RedisValue::Status) if is_avoided => Some(Answer::Written),
        (_, RedisValue::Error(message)) => return interpret_error(&message),
        (Command::Create(_), RedisValue::Nil) => Some(Answer::Written),
        (Command::Create(_), RedisValue::Bytes(value)) => Some(Answer::Found {
            value,
            expires_in: None,
        }),
        (_, RedisValue::Bytes(reply)) => match (command, &reply[..]) {
            (Command::Read, b"A") => Some(Answer::Absent),
            (Command::Swap(..), b"W") => Some(Answer::Written),
            (Command::Swap(..), b"R") => Some(Answer::Refused),
            _ => found(reply),
        },
        _ => None,
    };
    answer.ok_or_else(|| Failure::Fault(Fault::in_doubt("an unexpected reply")))
}

/// Reads a reply that is `F`, the milliseconds that the key has left, a space and the record.
fn found(mut reply: Vec<u8>) -> Option<Answer> {
    let space = memchr::memchr(b' ', &reply)?;
    let digits = reply.get(..space)?.strip_prefix(b"F")?;
    let expires_in = Some(str::from_utf8(digits).ok()?.parse().ok()?);
    reply.drain(..=space);
    Some(Answer::Found {
        value: reply,
        expires_in,
    })
}

fn interpret_error(message: &str) -> Result<Answer, Failure> {
    let code = message.split(' ').next().unwrap_or_default();
    // Redis starts a refusal with a code in capitals. Any other error is from a managed Redis's
    // proxy, and the command may have been applied.
    let is_refusal = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_uppercase());
    match code {
        "NOSCRIPT" => Err(Failure::Needs(Script::InFull)),
        // Something that is not ours holds the key: an unreadable record, not an absent one.
        // Kvrocks puts other words before the code.
        _ if message.contains("WRONGTYPE Operation") => Ok(Answer::Found {
            value: Vec::new(),
            expires_in: Some(NEVER),
        }),
        _ if is_refusal => Err(Failure::Fault(Fault::not_applied(describe_error(message)))),
        _ => Err(Failure::Fault(Fault::in_doubt(describe_error(message)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_the_scripts() {
        assert_eq!(
            sha1_smol::Sha1::from(SCRIPT).digest().to_string(),
            SCRIPT_SHA1
        );
    }
}
