//! Primaries and replicas that speak the filter's part of RESP, with the traps of the real `WAIT`.

use std::collections::{BTreeMap, BTreeSet};

use idempotency_core::model::Millis;
use idempotency_core::store::direct::BARRIER;
use idempotency_core::store::resp::{Reply, read_reply, write_command};
use idempotency_core::store::{Answer, Command, Decision};

use super::wire;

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

fn number(digits: &[u8]) -> u64 {
    str::from_utf8(digits).unwrap().parse().unwrap()
}

fn address(server: usize) -> String {
    format!("*2\r\n$1\r\nr\r\n:{}\r\n", server + 1)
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
        let is_serving = |it: &usize| !self.all[*it].down && self.all[*it].follows.is_none();
        if let Some(primary) = follows.filter(is_serving).filter(|_| !down && !cut_off) {
            if self.all[replica].data.writes != self.all[primary].data.writes {
                self.all[replica].data = self.all[primary].data.clone();
            }
            self.all[replica].has_synced = true;
        }
    }

    pub fn confirmations(&self, primary: usize, wait: Wait) -> usize {
        let is_connected = |it: &&Server| it.follows == Some(primary) && it.has_synced && !it.down;
        let holds = |it: &&Server| {
            wait.write
                .is_none_or(|write| it.data.writes.contains(&write))
        };
        self.all.iter().filter(is_connected).filter(holds).count()
    }

    /// Runs a batch as a new connection would. `primaries` is what the server says if it is asked.
    pub fn run(
        &mut self,
        now: Millis,
        at: usize,
        mut body: &[u8],
        primaries: &[usize],
    ) -> (Vec<u8>, Option<Wait>) {
        let (mut replies, mut write, mut wait) = (Vec::new(), None, None);
        while let Ok(Reply::Array(words)) = read_reply(&mut body) {
            let text = |word| {
                if let Reply::Bulk(text) = word {
                    text
                } else {
                    panic!()
                }
            };
            let words: Vec<_> = words.iter().map(text).collect();
            let before = self.last_write;
            replies.extend(match words[..] {
                [b"SENTINEL", b"MASTER", _] => {
                    let epoch = self.all[primaries[0]].epoch;
                    format!("*2\r\n$12\r\nconfig-epoch\r\n:{epoch}\r\n").into()
                }
                [b"SENTINEL", ..] => address(primaries[0]).into(),
                [b"CLUSTER", b"SLOTS"] => self.slots(primaries).into(),
                [b"WAIT", ..] if self.all[at].follows.is_some() => b"-ERR a replica\r\n".into(),
                [b"WAIT", count, patience] => {
                    let (replicas, until) = (number(count) as usize, now + number(patience));
                    wait = Some(Wait {
                        replicas,
                        until,
                        write,
                    });
                    Vec::new()
                }
                [b"SET", key, ..] | [_, _, b"1", key, ..] => self.on_key(now, at, key, &words),
                _ => panic!("an unknown command"),
            });
            write = (self.last_write > before)
                .then_some(self.last_write)
                .or(write);
        }
        (replies, wait)
    }

    fn slots(&self, primaries: &[usize]) -> String {
        let (size, mut reply) = (16_384 / self.shards, format!("*{}\r\n", self.shards));
        for (shard, &primary) in primaries.iter().enumerate() {
            let (first, last) = (shard * size, (shard + 1) * size - 1);
            reply += &format!("*3\r\n:{first}\r\n:{last}\r\n{}", address(primary));
        }
        reply
    }

    fn on_key(&mut self, now: Millis, at: usize, key: &[u8], words: &[&[u8]]) -> Vec<u8> {
        let command = (words[1] != BARRIER.as_bytes()).then(|| {
            let mut alone = Vec::new();
            write_command(&mut alone, words);
            wire::read_batch(&alone, 1).remove(0).command
        });
        let server = &mut self.all[at];
        match (server.follows, &command) {
            (Some(primary), _) if self.shards > 1 => {
                return format!("-MOVED 0 r:{}\r\n", primary + 1).into();
            }
            (None, _) | (_, Some(Command::Read)) => {}
            (Some(_), _) => return b"-READONLY a replica\r\n".into(),
        }
        let held = server.data.records.get(key).filter(|it| it.1 > now);
        let held = held.map(|(value, expires_at)| (&value[..], expires_at - now));
        let mut reply = Vec::new();
        match command.as_ref().map(|it| (it, it.decide(held))) {
            None => reply.extend(b":1\r\n"),
            Some((command, Decision::Answer(answer))) => {
                wire::write_answer(&mut reply, command, &answer);
                return reply;
            }
            Some((command, Decision::Write(write))) => {
                let record = (write.value.to_vec(), now + write.expires_in);
                server.data.records.insert(key.into(), record);
                wire::write_answer(&mut reply, command, &Answer::Written);
            }
        }
        self.last_write += 1;
        server.data.writes.insert(self.last_write);
        reply
    }
}
