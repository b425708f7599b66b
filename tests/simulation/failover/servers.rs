//! Primaries and replicas that take the filter's commands, with the traps of the real `WAIT`.

use std::collections::{BTreeMap, BTreeSet};

use idempotency_core::model::Millis;
use idempotency_core::store::redis::RedisCommand;
use idempotency_core::store::redis::RedisValue::{self, Bytes, Error, Integer, List};
use idempotency_core::store::{Answer, Command, Decision};

use super::fakes::redis_reply;

#[derive(Clone, Default)]
struct Data {
    /// Each value, and when it expires.
    records: BTreeMap<Vec<u8>, (Vec<u8>, Millis)>,
    writes: BTreeSet<u64>,
}

#[derive(Default)]
pub struct Server {
    data: Data,
    pub follows: Option<usize>,
    /// It has copied the primary that it follows, at least once.
    pub has_synced: bool,
    pub down: bool,
    /// How many elections there had been when it last won one.
    pub epoch: usize,
    /// It hears nothing from its primary, which still counts it as connected.
    pub cut_off: bool,
}

/// Server `i` has the port `i + 1`, and is in shard `i % shards`.
pub struct Servers {
    pub all: Vec<Server>,
    pub shards: usize,
    last_write: u64,
}

/// A `WAIT` that ends a batch.
#[derive(Clone, Copy)]
pub struct Wait {
    pub replicas: usize,
    pub until: Millis,
    /// The last write of its own connection, which is all that it waits for.
    write: Option<u64>,
}

fn address(server: usize) -> RedisValue {
    List(vec![Bytes("r".into()), Integer(server as i64 + 1)])
}

impl Servers {
    pub fn new(shards: usize, replicas: usize) -> Self {
        let server = |index| Server {
            follows: (index >= shards).then_some(index % shards),
            has_synced: true,
            ..Server::default()
        };
        let all = (0..shards * (1 + replicas)).map(server).collect();
        Self {
            all,
            shards,
            last_write: 0,
        }
    }

    pub fn replicate(&mut self, replica: usize) {
        let Server {
            follows,
            down,
            cut_off,
            ..
        } = self.all[replica];
        let is_serving =
            |primary: &usize| !self.all[*primary].down && self.all[*primary].follows.is_none();
        if let Some(primary) = follows.filter(is_serving).filter(|_| !down && !cut_off) {
            if self.all[replica].data.writes != self.all[primary].data.writes {
                self.all[replica].data = self.all[primary].data.clone();
            }
            self.all[replica].has_synced = true;
        }
    }

    pub fn confirmations(&self, primary: usize, wait: Wait) -> usize {
        let is_connected = |replica: &&Server| {
            replica.follows == Some(primary) && replica.has_synced && !replica.down
        };
        let holds = |replica: &&Server| {
            wait.write
                .is_none_or(|write| replica.data.writes.contains(&write))
        };
        self.all.iter().filter(is_connected).filter(holds).count()
    }

    /// Runs a batch as a new connection would. `primaries` is what the server says if it is asked.
    pub fn run(
        &mut self,
        now: Millis,
        at: usize,
        commands: &[RedisCommand],
        primaries: &[usize],
    ) -> (Vec<RedisValue>, Option<Wait>) {
        let (mut replies, mut write) = (Vec::new(), None);
        for command in commands {
            let before = self.last_write;
            replies.push(match command {
                RedisCommand::SentinelState(_) => {
                    let epoch = self.all[primaries[0]].epoch as i64;
                    List(vec![Bytes("config-epoch".into()), Integer(epoch)])
                }
                RedisCommand::SentinelAddress(_) => address(primaries[0]),
                RedisCommand::ClusterSlots => self.slots(primaries),
                RedisCommand::Wait { .. } if self.all[at].follows.is_some() => {
                    Error("ERR a replica".into())
                }
                &RedisCommand::Wait { replicas, patience } => {
                    let wait = Wait {
                        replicas: replicas.into(),
                        until: now + patience,
                        write,
                    };
                    return (replies, Some(wait));
                }
                RedisCommand::Record(key, command, _) => self.on_key(now, at, key, Some(command)),
                RedisCommand::Barrier(key) => self.on_key(now, at, key, None),
                RedisCommand::Asking => panic!("no slot moves here"),
            });
            if self.last_write > before {
                write = Some(self.last_write);
            }
        }
        (replies, None)
    }

    fn slots(&self, primaries: &[usize]) -> RedisValue {
        let size = 16_384 / self.shards as i64;
        let ranges = (0..).zip(primaries).map(|(shard, &primary)| {
            let (first, last) = (shard * size, (shard + 1) * size - 1);
            List(vec![Integer(first), Integer(last), address(primary)])
        });
        List(ranges.collect())
    }

    /// With no command, it is the barrier: a write that changes nothing.
    fn on_key(
        &mut self,
        now: Millis,
        at: usize,
        key: &[u8],
        command: Option<&Command>,
    ) -> RedisValue {
        let server = &mut self.all[at];
        match (server.follows, command) {
            (Some(primary), _) if self.shards > 1 => {
                return Error(format!("MOVED 0 r:{}", primary + 1));
            }
            (None, _) | (_, Some(Command::Read)) => {}
            (Some(_), _) => return Error("READONLY a replica".into()),
        }
        let held = server.data.records.get(key);
        let held = held.filter(|(_, expires_at)| *expires_at > now);
        let held = held.map(|(value, expires_at)| (&value[..], expires_at - now));
        let reply = match command.map(|command| (command, command.decide(held))) {
            None => Integer(1),
            Some((command, Decision::Answer(answer))) => return redis_reply(command, answer),
            Some((command, Decision::Write(write))) => {
                let record = (write.value.to_vec(), now + write.expires_in);
                server.data.records.insert(key.into(), record);
                redis_reply(command, Answer::Written)
            }
        };
        self.last_write += 1;
        server.data.writes.insert(self.last_write);
        reply
    }
}
