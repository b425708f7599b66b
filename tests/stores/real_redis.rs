use std::io::{Read, Write as _};
use std::net::TcpStream;
use std::sync::Arc;

use envoy_idempotency::wire::resp::{Reader, write_command};
use fastrand::Rng;
use idempotency_core::model::{Format, Millis, RecordId, STAMP_LEN, State};
use idempotency_core::store::redis::{Failure, RedisCommand, RedisValue, Script, interpret};
use idempotency_core::store::{Answer, Command, NEVER, Write};

use crate::commands::{
    ANY_FORMAT, Endings, HOUR, assert_owner_is_known_in_any_format, random_command,
};
use crate::simulated::Store;
use crate::support::{PATIENCE, Redis};

const STEPS: usize = 10_000;
const RELEASED_SCRIPT: &[u8] = include_bytes!("../golden/swap.lua");

/// Speaks through the module's own codec.
pub struct Connection(TcpStream);

impl Connection {
    pub fn open(server: &Redis) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", server.ports()[0])).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    fn ask(&mut self, words: &[&[u8]]) -> RedisValue {
        let mut bytes = Vec::new();
        write_command(&mut bytes, words);
        self.0.write_all(&bytes).unwrap();
        bytes.clear();
        loop {
            let mut chunk = [0; 1024];
            let size = self.0.read(&mut chunk).unwrap();
            assert_ne!(size, 0, "Redis closed the connection");
            bytes.extend_from_slice(&chunk[..size]);
            if let Ok(reply) = Reader::new(&bytes).read() {
                return reply;
            }
        }
    }

    fn run(&mut self, words: &[&[u8]]) {
        assert_eq!(self.ask(words).as_error(), None);
    }

    fn execute(&mut self, key: &[u8], command: &Command, script: Script) -> Answer {
        let sent = RedisCommand::Record(key.into(), command.clone(), script);
        match interpret(command, script, sent.with_words(|words| self.ask(words))) {
            Err(Failure::Needs(other)) if other != script => self.execute(key, command, other),
            result => result.unwrap(),
        }
    }

    /// With today's arguments, and today's reading of the reply.
    fn execute_by_released_script(&mut self, key: &[u8], command: &Command) -> Answer {
        RedisCommand::Record(key.into(), command.clone(), Script::InFull).with_words(|words| {
            let mut words = words.to_vec();
            if words[0] == b"EVAL" {
                words[1] = RELEASED_SCRIPT;
            }
            interpret(command, Script::InFull, self.ask(&words)).unwrap()
        })
    }

    /// The key's value and the time it has left, read without the script.
    fn get(&mut self, key: &[u8]) -> Option<(Vec<u8>, Millis)> {
        let RedisValue::Bytes(value) = self.ask(&[b"GET", key]) else {
            return None;
        };
        let left = match self.ask(&[b"PTTL", key]) {
            RedisValue::Integer(-1) => NEVER,
            left => left.as_number().unwrap(),
        };
        Some((value, left))
    }
}

fn rounded(left: Millis) -> Millis {
    if left > NEVER / 2 {
        NEVER
    } else {
        left.next_multiple_of(HOUR)
    }
}

pub fn with_rounded_expiry(mut answer: Answer) -> Answer {
    if let Answer::Found { expires_in, .. } = &mut answer {
        *expires_in = expires_in.map(rounded);
    }
    answer
}

#[support::tag(each_store, kvrocks)]
#[tokio::test]
async fn the_simulated_store_answers_and_changes_as_redis_does() {
    compare_with_the_simulated_store(ANY_FORMAT, |redis, key, command| {
        redis.execute(key, command, Script::ByHash)
    })
    .await;
}

/// A server without `IFEQ` must refuse it, and not write whatever the key holds.
#[support::tag(each_store, kvrocks)]
#[tokio::test]
async fn a_swap_that_tries_to_avoid_the_script_has_the_same_effect() {
    compare_with_the_simulated_store(ANY_FORMAT, |redis, key, command| {
        let Command::Swap(write, prior) = command else {
            return redis.execute(key, command, Script::ByHash);
        };
        let own_stamp = [&[State::Running as u8], &write.value[2..STAMP_LEN]].concat();
        let held = redis.get(key).map(|(value, _)| value);
        let own = held.filter(|held| held.get(1..STAMP_LEN) == Some(&own_stamp));
        let write = Write {
            likely_replaces: Some(own.unwrap_or([&[1], &own_stamp[..]].concat()).into()),
            ..write.clone()
        };
        redis.execute(key, &Command::Swap(write, prior.clone()), Script::Avoided)
    })
    .await;
}

#[support::tag(each_store, kvrocks)]
#[tokio::test]
async fn redis_lets_a_claim_be_completed_in_another_format() {
    let server = Redis::single().start().await;
    let mut redis = Connection::open(&server);
    assert_owner_is_known_in_any_format(|it| redis.execute(b"key", it, Script::ByHash));
}

#[support::tag(each_store)]
#[tokio::test]
async fn the_released_script_takes_todays_records_as_todays_script_does() {
    for format in [Format::One, Format::Two] {
        let released = Connection::execute_by_released_script;
        compare_with_the_simulated_store(&[format as u8], released).await;
    }
}

async fn compare_with_the_simulated_store(
    versions: &[u8],
    execute: fn(&mut Connection, &[u8], &Command) -> Answer,
) {
    let server = Redis::single().start().await;
    let mut redis = Connection::open(&server);
    let (mut rng, mut store, mut now) = (Rng::with_seed(1), Store::default(), 0);
    let ids = [0, 1, 2].map(|byte| RecordId([byte; 32]));
    let mut endings = Endings::default();

    for step in 0..STEPS {
        let id = rng.choice(ids).unwrap();
        let key = id.store_key("test");
        match rng.u8(..100) {
            0..10 => {
                now += HOUR;
                for key in ids.map(|id| id.store_key("test")) {
                    if let Some((_, left @ ..NEVER)) = redis.get(&key) {
                        match rounded(left) - HOUR {
                            // Kvrocks would keep it to the end of this millisecond.
                            0 => redis.run(&[b"DEL", &key]),
                            left => redis.run(&[b"PEXPIRE", &key, left.to_string().as_bytes()]),
                        }
                    }
                }
            }
            10 => redis.run(&[b"SCRIPT", b"FLUSH"]),
            // Someone else's value, perhaps shorter than a stamp, with no expiry.
            11 => {
                let value = vec![b'R'; rng.choice([0, 1, 17, 18, 40]).unwrap()];
                redis.run(&[b"SET", &key, &value]);
                store.entries.insert(id, (Arc::new(value), now + NEVER));
            }
            _ => {
                let held = store.get(now, &id).map(|it| it.0);
                let (command, was_held) =
                    (random_command(&mut rng, versions, held), held.is_some());
                let (expected, wrote) = store.execute(now, id, &command);
                endings.note(&command, was_held, &expected, wrote);
                assert_eq!(
                    with_rounded_expiry(execute(&mut redis, &key, &command)),
                    with_rounded_expiry(expected),
                    "step {step}: {command:?}"
                );
            }
        }
        assert_eq!(
            redis.get(&key).map(|(value, left)| (value, rounded(left))),
            store
                .get(now, &id)
                .map(|(value, left)| (value.to_vec(), rounded(left))),
            "after step {step}"
        );
    }
    endings.assert_complete();
}
