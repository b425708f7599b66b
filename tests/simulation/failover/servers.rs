//! Primaries and replicas that take the filter's commands, with the traps of the real `WAIT`.

use std::ops::Range;

use idempotency_core::model::Millis;
use idempotency_core::store::Command;
use idempotency_core::store::redis::RedisValue::{self, Bytes, Error, Integer, List};
use idempotency_core::store::redis::{RedisCommand, SLOTS, slot_of};

use super::fakes::{Keys, describe, is_record, key_of};

pub const SENTINELS: u64 = 3;

#[derive(Clone, Default)]
pub struct Data {
    pub keys: Keys,
    /// Their numbers, in order.
    writes: Vec<u64>,
}

#[derive(Default)]
pub struct Server {
    pub data: Data,
    pub follows: Option<usize>,
    /// It has copied the primary that it follows, at least once.
    pub has_synced: bool,
    pub down: bool,
    /// Changes when it is elected or restarted.
    pub history: usize,
    /// How many elections there had been when it last won one.
    pub epoch: usize,
    /// It hears nothing from its primary, which still counts it as connected.
    pub cut_off: bool,
}

/// Server `i` has the port `i + 1`, and is in shard `i % shards`.
pub struct Servers {
    pub all: Vec<Server>,
    pub shards: usize,
    /// The first slot of the second shard.
    pub boundary: u16,
    /// Slots of the first shard that are on their way to the second.
    pub moving: Range<u16>,
    /// Until then each shard looks as if it had long been in use.
    pub has_been_struck: bool,
    last_write: u64,
}

/// A `WAIT` that ends a call.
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

fn fields<const N: usize>(fields: [(&str, RedisValue); N]) -> RedisValue {
    List(
        fields
            .into_iter()
            .flat_map(|(name, value)| [Bytes(name.into()), value])
            .collect(),
    )
}

fn slot(key: &[u8]) -> u16 {
    slot_of(key.split(|byte| b"{}".contains(byte)).nth(1).unwrap_or(key))
}

impl Servers {
    pub fn new(shards: usize, replicas: usize) -> Self {
        let server = |index| Server {
            follows: (index >= shards).then_some(index % shards),
            has_synced: true,
            history: index,
            ..Server::default()
        };
        Self {
            all: (0..shards * (1 + replicas)).map(server).collect(),
            shards,
            boundary: SLOTS / shards as u16,
            moving: 0..0,
            has_been_struck: false,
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
            if self.all[replica].data.writes.last() != self.all[primary].data.writes.last() {
                self.all[replica].data = self.all[primary].data.clone();
            }
            self.all[replica].has_synced = true;
        }
    }

    fn connected_to(&self, primary: usize) -> impl Iterator<Item = &Server> {
        let is_connected = move |replica: &&Server| {
            replica.follows == Some(primary) && replica.has_synced && !replica.down
        };
        self.all.iter().filter(is_connected)
    }

    pub fn confirmations(&self, primary: usize, wait: Wait) -> usize {
        let holds = |replica: &&Server| {
            wait.write
                .is_none_or(|write| replica.data.writes.binary_search(&write).is_ok())
        };
        self.connected_to(primary).filter(holds).count()
    }

    /// A change that replicas will copy.
    pub fn change(&mut self, server: usize) -> &mut Keys {
        self.last_write += 1;
        let data = &mut self.all[server].data;
        data.writes.push(self.last_write);
        &mut data.keys
    }

    /// Moves the keys that are left in the moving slots, and then the slots.
    pub fn finish_moving(&mut self, from: usize, to: usize) {
        let moving = std::mem::take(&mut self.moving);
        let moved: Vec<_> = self
            .change(from)
            .0
            .extract_if(.., |key, _| moving.contains(&slot(key)))
            .collect();
        self.change(to).0.extend(moved);
        self.boundary = moving.start;
    }

    /// What a Sentinel says, if it takes this server for the primary.
    pub fn as_sentinel(&self, id: u64, primary: usize, command: &RedisCommand) -> RedisValue {
        match command {
            RedisCommand::SentinelState(_) => fields([
                ("config-epoch", Integer(self.all[primary].epoch as i64)),
                ("num-slaves", Integer(self.all.len() as i64 - 1)),
                ("num-other-sentinels", Integer(SENTINELS as i64 - 1)),
            ]),
            RedisCommand::SentinelAddress(_) => address(primary),
            RedisCommand::SentinelReplicas(_) => {
                let others = self
                    .all
                    .iter()
                    .enumerate()
                    .filter(|(server, _)| *server != primary);
                let flags = |replica: &Server| {
                    if replica.down {
                        "s_down,slave"
                    } else {
                        "slave"
                    }
                };
                List(
                    others
                        .map(|(_, replica)| fields([("flags", Bytes(flags(replica).into()))]))
                        .collect(),
                )
            }
            RedisCommand::SentinelPeers(_) => List(Vec::new()),
            RedisCommand::SentinelId => Bytes(id.to_string().into()),
            other => panic!("a Sentinel got {other:?}"),
        }
    }

    /// Runs a call as a new connection would. `primaries` is what the server says if it is asked.
    pub fn run(
        &mut self,
        now: Millis,
        at: usize,
        commands: &[RedisCommand],
        primaries: &[usize],
    ) -> (Vec<RedisValue>, Option<Wait>) {
        let (mut replies, mut write, mut asking) = (Vec::new(), None, false);
        for command in commands {
            let (before, server) = (self.last_write, &self.all[at]);
            replies.push(match command {
                RedisCommand::ClusterSlots => self.slots(primaries),
                RedisCommand::Asking => RedisValue::Status,
                RedisCommand::Wait { .. } if server.follows.is_some() => {
                    Error("ERR a replica".into())
                }
                &RedisCommand::Wait { replicas, patience } => {
                    let (replicas, until) = (replicas.into(), now + patience);
                    return (
                        replies,
                        Some(Wait {
                            replicas,
                            until,
                            write,
                        }),
                    );
                }
                _ => match key_of(command) {
                    Some(key) => (self.redirect(at, key, asking, primaries))
                        .unwrap_or_else(|| self.on_key(now, at, key, command)),
                    None => describe(
                        command,
                        server.follows.is_none(),
                        server.history,
                        self.connected_to(at).count(),
                        // An election or a restart can change the version.
                        server.history.is_multiple_of(2),
                    ),
                },
            });
            asking = matches!(command, RedisCommand::Asking);
            if self.last_write > before {
                write = Some(self.last_write);
            }
        }
        (replies, None)
    }

    fn slots(&self, primaries: &[usize]) -> RedisValue {
        let ranges = [0..self.boundary, self.boundary..SLOTS]
            .into_iter()
            .zip(primaries);
        let range = |(slots, &primary): (Range<u16>, &usize)| {
            let shard = (primary % self.shards..self.all.len()).step_by(self.shards);
            let replicas = shard.filter(|server| *server != primary && !self.all[*server].down);
            let bounds = [slots.start, slots.end - 1].map(|slot| Integer(slot.into()));
            List(
                bounds
                    .into_iter()
                    .chain([primary].into_iter().chain(replicas).map(address))
                    .collect(),
            )
        };
        List(ranges.map(range).collect())
    }

    fn redirect(
        &self,
        at: usize,
        key: &[u8],
        asking: bool,
        primaries: &[usize],
    ) -> Option<RedisValue> {
        let (slot, server) = (slot(key), &self.all[at]);
        let (owner, shard) = (usize::from(slot >= self.boundary), at % self.shards);
        let (code, to) = match server.follows {
            _ if self.shards == 1 => return None,
            Some(primary) if owner == shard => ("MOVED", primary),
            None if self.moving.contains(&slot) && shard == 1 && asking => return None,
            _ if owner != shard => ("MOVED", primaries[owner]),
            _ if self.moving.contains(&slot) && !server.data.keys.0.contains_key(key) => {
                ("ASK", primaries[1])
            }
            _ => return None,
        };
        Some(Error(format!("{code} {slot} r:{}", to + 1)))
    }

    fn on_key(&mut self, now: Millis, at: usize, key: &[u8], command: &RedisCommand) -> RedisValue {
        use RedisCommand::{Get, Record, TimeLeft};
        let only_reads = matches!(command, Get(_) | TimeLeft(_) | Record(_, Command::Read, _));
        if self.all[at].follows.is_some() && !only_reads {
            return Error("READONLY a replica".into());
        }
        let (reply, wrote) = self.all[at].data.keys.execute(now, command);
        if wrote {
            let is_first_era = !is_record(key) && key.ends_with(b":era") && !self.has_been_struck;
            let keys = self.change(at);
            if is_first_era {
                keys.age_eras();
            }
        }
        reply
    }
}
