//! Redis's side of RESP: reads the commands that a worker wrote, and writes their replies.

use std::sync::Arc;

use idempotency_core::model::RecordId;
use idempotency_core::store::{Answer, Command, Prior, Write};

#[derive(Clone)]
pub struct WireCommand {
    pub record: RecordId,
    pub command: Command,
    pub script: Script,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Script {
    None,
    ByHash,
    InFull,
}

/// `count` is how many replies the bridge was told to expect.
pub fn read_batch(mut body: &[u8], count: u64) -> Vec<WireCommand> {
    let commands = (0..count).map(|_| read_command(&mut body)).collect();
    assert!(body.is_empty(), "the bridge was told too few commands");
    commands
}

fn read_command(body: &mut &[u8]) -> WireCommand {
    let (key, command, script) = match read_arguments(body)[..] {
        [b"SET", key, value, b"NX", b"GET", b"PX", life] => {
            (key, Command::Create(write(value, life)), Script::None)
        }
        [b"EVALSHA", _, b"1", key, ref rest @ ..] => (key, scripted(rest), Script::ByHash),
        [b"EVAL", _, b"1", key, ref rest @ ..] => (key, scripted(rest), Script::InFull),
        _ => panic!("Redis got a command that it does not know"),
    };
    WireCommand {
        record: parse(key.strip_prefix(b"idempotency:").unwrap()),
        command,
        script,
    }
}

fn read_arguments<'a>(body: &mut &'a [u8]) -> Vec<&'a [u8]> {
    let count = read_length(body, b'*');
    let argument = |_| {
        let length = read_length(body, b'$');
        let line = body.split_off(..length + 2).unwrap();
        line.strip_suffix(b"\r\n").unwrap()
    };
    (0..count).map(argument).collect()
}

fn read_length(body: &mut &[u8], kind: u8) -> usize {
    let end = body.iter().position(|byte| *byte == b'\n').unwrap();
    let line = body.split_off(..=end).unwrap();
    assert_eq!((line[0], line[end - 1]), (kind, b'\r'));
    parse(&line[1..end - 1])
}

/// The ARGV of `swap.lua`.
fn scripted(arguments: &[&[u8]]) -> Command {
    match arguments {
        [] => Command::Read,
        [value, life] => Command::Swap(write(value, life), None),
        [value, life, stamp, most] => {
            let prior = Prior {
                stamp: stamp.to_vec(),
                max_expires_in: parse(most),
            };
            Command::Swap(write(value, life), Some(prior))
        }
        _ => panic!("the script got {} arguments", arguments.len()),
    }
}

fn write(value: &[u8], life: &[u8]) -> Write {
    let expires_in = parse(life);
    assert!(expires_in > 0, "Redis refuses an expiry of zero");
    Write {
        value: Arc::new(value.into()),
        expires_in,
    }
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> T {
    str::from_utf8(text).unwrap().parse().ok().unwrap()
}

pub fn write_answer(out: &mut Vec<u8>, command: &Command, answer: &Answer) {
    match (command, answer) {
        (Command::Create(_), Answer::Written) => out.extend(b"$-1\r\n"),
        (Command::Create(_), Answer::Found { value, .. }) => write_bulk(out, value),
        (_, Answer::Written) => write_bulk(out, b"W"),
        (_, Answer::Absent) => write_bulk(out, b"A"),
        (_, Answer::Refused) => write_bulk(out, b"R"),
        (_, Answer::Found { value, expires_in }) => {
            let head = format!("F{} ", expires_in.unwrap());
            write_bulk(out, &[head.as_bytes(), value].concat())
        }
        (_, Answer::Full) => write_error(out, "OOM command not allowed"),
    }
}

fn write_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend(format!("${}\r\n", bytes.len()).as_bytes());
    out.extend(bytes);
    out.extend(b"\r\n");
}

pub fn write_error(out: &mut Vec<u8>, message: &str) {
    out.extend(format!("-{message}\r\n").as_bytes());
}
