//! Store commands as Redis commands, and Redis replies as answers.

use super::resp::Reply;
use super::{Answer, Command, NEVER, StoreError};

const SCRIPT: &str = include_str!("swap.lua");
const SCRIPT_SHA1: &str = "d8cdf546e1d6d041554a9d8ea30ab5aea453f163";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    ByHash,
    /// After NOSCRIPT. Unlike `SCRIPT LOAD`, this needs no further right and no further command.
    InFull,
}

impl Script {
    /// The first two arguments of a script's call.
    fn call(self) -> [&'static [u8]; 2] {
        match self {
            Self::ByHash => [b"EVALSHA", SCRIPT_SHA1.as_bytes()],
            Self::InFull => [b"EVAL", SCRIPT.as_bytes()],
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    NoScript,
    /// With a cause that is safe to log.
    Error(StoreError, String),
}

/// Hands the Redis command's arguments to `send`.
pub fn with_arguments<T>(
    command: &Command,
    key: &[u8],
    script: Script,
    send: impl FnOnce(&[&[u8]]) -> T,
) -> T {
    with_script_arguments(command, |arguments| match (command, arguments) {
        // No script on the path of a fresh claim or a replay.
        (Command::Create(_), [value, expiry]) => {
            send(&[b"SET", key, value, b"NX", b"GET", b"PX", expiry])
        }
        _ => send(&[&script.call()[..], &[b"1", key], arguments].concat()),
    })
}

/// Hands `swap.lua`'s ARGV to `send`.
fn with_script_arguments<T>(command: &Command, send: impl FnOnce(&[&[u8]]) -> T) -> T {
    let Some(write) = command.write() else {
        return send(&[]);
    };
    let (mut digits, mut more_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
    let expiry = digits.format(write.expires_in).as_bytes();
    match command {
        Command::Swap(_, Some(prior)) => {
            let most = more_digits.format(prior.max_expires_in).as_bytes();
            send(&[&write.value, expiry, &prior.stamp, most])
        }
        _ => send(&[&write.value, expiry]),
    }
}

pub fn interpret(command: &Command, reply: Reply) -> Result<Answer, Failure> {
    let answer = match (command, reply) {
        (_, Reply::Error(message)) => return interpret_error(&String::from_utf8_lossy(message)),
        (Command::Create(_), Reply::Nil) => Some(Answer::Written),
        (Command::Create(_), Reply::Bulk(value)) => Some(Answer::Found {
            value: value.to_vec(),
            expires_in: None,
        }),
        (Command::Read, Reply::Bulk(b"A")) => Some(Answer::Absent),
        (Command::Swap(..), Reply::Bulk(b"W")) => Some(Answer::Written),
        (Command::Swap(..), Reply::Bulk(b"R")) => Some(Answer::Refused),
        (_, Reply::Bulk([b'F', rest @ ..])) => found(rest),
        _ => None,
    };
    answer.ok_or_else(|| Failure::Error(StoreError::MaybeApplied, "an unexpected reply".into()))
}

fn found(reply: &[u8]) -> Option<Answer> {
    let mut parts = reply.splitn(2, |byte| *byte == b' ');
    let expires_in = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
    Some(Answer::Found {
        value: parts.next()?.to_vec(),
        expires_in: Some(expires_in),
    })
}

fn interpret_error(message: &str) -> Result<Answer, Failure> {
    let code = message.split(' ').next().unwrap_or_default();
    if code == "NOSCRIPT" {
        return Err(Failure::NoScript);
    }
    // Something that is not ours holds the key: an unreadable record, not an absent one.
    if code == "WRONGTYPE" {
        return Ok(Answer::Found {
            value: Vec::new(),
            expires_in: Some(NEVER),
        });
    }
    // Redis starts a refusal with a code in capitals. Any other error comes from a proxy before it.
    let refused = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_uppercase());
    let error = if refused {
        StoreError::NotApplied
    } else {
        StoreError::MaybeApplied
    };
    Err(Failure::Error(error, describe_error(message.as_bytes())))
}

/// For the log. Some errors go on to quote the arguments, and so a record or a password.
pub fn describe_error(message: &[u8]) -> String {
    let message = String::from_utf8_lossy(message);
    let cause = message.split("with args").next().unwrap_or_default();
    format!("the error \"{:.200}\"", cause.escape_debug().to_string())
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
