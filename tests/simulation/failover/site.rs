//! Two workers, their clients and a replicated Redis, while primaries die and are replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use idempotency_core::config::Config;
use idempotency_core::model::{
    Headers, Millis, Properties, Responder, Response, TICK, UnreadableProperty, Value,
};
use idempotency_core::store::redis::{Node, RedisValue, StoreCall, StoreReply};
use idempotency_core::{Command, Flow, Setup, Worker};

use super::fakes::NoSharedData;
use super::servers::{Servers, Wait};

pub const KEYS: usize = 12;
const CALM_FROM: Millis = 2500;
/// By then every fault has ended, and every worker has had time to notice.
pub const SETTLED_AT: Millis = 6000;
const CONNECTION_LIFE: Millis = 2000;

type Step = Box<dyn FnOnce(&mut Site)>;

pub struct Site {
    rng: Rng,
    pub now: Millis,
    agenda: BTreeMap<(Millis, u32), Step>,
    scheduled: u32,
    pub workers: Vec<Worker>,
    servers: Servers,
    /// Each shard's elected primary, and each worker's idea of them.
    primaries: Vec<usize>,
    views: [Vec<usize>; 2],
    /// Where a worker's connections to the configured address lead, by generation, and since when.
    connections: BTreeMap<(usize, u64), (usize, Millis)>,
    pub reruns: bool,
    /// Keys are UUIDs, and each is sent with two tokens.
    pub random_keys: bool,
    /// Each stream's key, and the status that it got.
    pub streams: Vec<(usize, Option<u16>)>,
    /// For each key: the attempt header and the status of every run.
    pub runs: [Vec<(String, u16)>; KEYS],
    /// Each stream's token, and the tokens that each key has run with.
    tokens: Vec<usize>,
    pub ran_with: [BTreeSet<usize>; KEYS],
    pub elections: usize,
}

struct NoProperties;

impl Properties for NoProperties {
    fn get(&self, _: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
        Ok(None)
    }
}

impl Site {
    /// Without `confirmed`, the same site has `replicas: 0`.
    pub fn new(seed: u64, confirmed: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (replicas, reruns, random_keys) = (rng.usize(1..=2), rng.bool(), rng.bool());
        let topologies = [
            (r#""single""#, 1),
            (r#""sentinel", "sentinel": {"primary": "p"}"#, 1),
            (r#""cluster""#, 2),
        ];
        let (topology, shards) = topologies[rng.usize(..3)];
        let settings = format!(
            r#"{{"store": {{"redis": {{"cluster": "c", "replicas": {}, "topology": {topology}}}}},
                "store_timeout": "200ms", "lease": "600ms", "on_unknown_outcome": "{}"}}"#,
            if confirmed { replicas } else { 0 },
            if reruns { "rerun" } else { "refuse" },
        );
        let config = Arc::new(Config::parse(settings.as_bytes()).unwrap());
        let worker = |number| {
            let (config, environment) = (config.clone(), &|_: &str| None);
            let setup = Setup {
                config,
                environment,
                shared_data: NoSharedData,
                seed: [number; 32],
                unix_offset: 0,
            };
            Worker::new(setup).unwrap()
        };
        let primaries = Vec::from_iter(0..shards);
        let mut site = Self {
            rng,
            now: 0,
            agenda: BTreeMap::new(),
            scheduled: 0,
            workers: vec![worker(0), worker(1)],
            servers: Servers::new(shards, replicas),
            views: [primaries.clone(), primaries.clone()],
            primaries,
            connections: BTreeMap::new(),
            reruns,
            random_keys,
            tokens: Vec::new(),
            ran_with: Default::default(),
            streams: Vec::new(),
            runs: Default::default(),
            elections: 0,
        };
        for key in (0..KEYS).flat_map(|key| [key; 4]) {
            let token = usize::from(random_keys && site.rng.bool());
            site.within(CALM_FROM, move |site| site.send(key, token));
        }
        for _ in 0..3 {
            site.within(CALM_FROM - 500, Self::strike);
        }
        site
    }

    fn within(&mut self, most: Millis, step: impl FnOnce(&mut Self) + 'static) {
        let delay = self.rng.u64(..=most);
        self.after(delay, step);
    }

    fn after(&mut self, delay: Millis, step: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.agenda
            .insert((self.now + delay, self.scheduled), Box::new(step));
    }

    pub fn run_until(&mut self, end: Millis) {
        while self.now < end {
            let tick = self.now + TICK;
            while let Some(next) = self
                .agenda
                .first_entry()
                .filter(|entry| entry.key().0 <= tick)
            {
                self.now = next.key().0;
                next.remove()(self);
                self.pump();
            }
            self.now = tick;
            for replica in 0..self.servers.all.len() {
                if self.rng.u8(..4) > 0 {
                    self.servers.replicate(replica);
                }
            }
            self.workers
                .iter_mut()
                .for_each(|worker| worker.on_tick(tick));
            self.pump();
        }
    }

    /// Cuts a replica off, and may then elect any replica, with the old primary dead or writable.
    fn strike(&mut self) {
        let victim = self.rng.usize(..self.servers.all.len());
        self.servers.all[victim].cut_off = self.rng.u8(..4) > 0;
        let (shard, lasts) = (victim % self.servers.shards, self.rng.u64(..500));
        self.after(lasts, move |site| {
            if site.rng.u8(..4) > 0 {
                site.elect(shard);
            }
            site.servers.all[victim].cut_off = false;
        });
    }

    fn elect(&mut self, shard: usize) {
        let (old, all) = (self.primaries[shard], &mut self.servers.all);
        let is_eligible =
            |server: &usize| all[*server].follows == Some(old) && all[*server].has_synced;
        let eligible: Vec<_> = (0..all.len()).filter(is_eligible).collect();
        let Some(new) = self.rng.choice(eligible) else {
            return;
        };
        (all[new].follows, all[old].down) = (None, self.rng.bool());
        (self.primaries[shard], self.elections) = (new, self.elections + 1);
        all[new].epoch = self.elections;
        for worker in 0..2 {
            self.within(400, move |site| {
                site.views[worker][shard] = site.primaries[shard]
            });
        }
        for other in (shard..self.servers.all.len()).step_by(self.servers.shards) {
            self.within(600, move |site| {
                let (primary, server) = (site.primaries[shard], &mut site.servers.all[other]);
                if other != primary && server.follows != Some(primary) {
                    (server.follows, server.has_synced, server.down) =
                        (Some(primary), false, false);
                }
            });
        }
    }

    pub fn send(&mut self, key: usize, token: usize) {
        let stream = self.streams.len();
        let name = match self.random_keys {
            true => format!("00000000-0000-4000-8000-{key:012}"),
            false => key.to_string(),
        };
        self.tokens.push(token);
        self.streams.push((key, None));
        let head = [
            (":method", "POST"),
            (":path", "/"),
            (":authority", "a"),
            ("idempotency-key", &name),
            ("authorization", &token.to_string()),
        ];
        let worker = &mut self.workers[stream % 2];
        worker.on_request(
            self.now,
            stream as u64,
            Headers::from_iter(head),
            false,
            &NoProperties,
        );
    }

    fn pump(&mut self) {
        for worker in 0..2 {
            while let Some(command) = self.workers[worker].next_command(self.now) {
                match command {
                    Command::CallStore(serial, call) => self.call(worker, serial, call),
                    Command::Call(..) => panic!("inline requests with no lookup need no callout"),
                    Command::Resume(stream, edits) => {
                        let attempt = edits
                            .add
                            .into_iter()
                            .find(|(name, _)| *name == "idempotency-attempt");
                        self.serve(stream, attempt.map_or("1".into(), |(_, value)| value));
                    }
                    Command::Reply(stream, response)
                    | Command::LocalReply(stream, response)
                    | Command::Abort(stream, response) => {
                        self.streams[stream as usize].1 = Some(response.status);
                        self.workers[worker].on_close(self.now, stream);
                    }
                    Command::ResumeResponse(stream) => {
                        self.workers[worker].on_close(self.now, stream)
                    }
                }
            }
            while self.workers[worker].next_report().is_some() {}
        }
    }

    /// The service. With a 429 it has done nothing, and with a 504 the outcome is unknown.
    fn serve(&mut self, stream: u64, attempt: String) {
        let statuses: &[u16] = if self.now < CALM_FROM {
            &[201, 201, 429, 504]
        } else {
            &[201]
        };
        let status = statuses[self.rng.usize(..statuses.len())];
        let (key, answer) = &mut self.streams[stream as usize];
        *answer = Some(status);
        self.runs[*key].extend((status != 429).then_some((attempt, status)));
        self.ran_with[*key].extend((status != 429).then_some(self.tokens[stream as usize]));
        self.within(250, move |site| {
            let (worker, head) = (
                &mut site.workers[stream as usize % 2],
                Response {
                    status,
                    ..Response::default()
                },
            );
            let read = || Some((head, Responder::Service));
            if matches!(
                worker.on_response_head(site.now, stream, true, read, |_, _| {}),
                Flow::Pass
            ) {
                worker.on_close(site.now, stream);
            }
        });
    }

    fn call(&mut self, worker: usize, serial: u64, call: StoreCall) {
        let at = match call.to.node {
            Node::Configured => {
                let fresh = (self.views[worker][0], self.now);
                let open = self
                    .connections
                    .entry((worker, call.to.generation))
                    .or_insert(fresh);
                if self.now > open.1 + CONNECTION_LIFE || self.servers.all[open.0].down {
                    *open = fresh;
                }
                open.0
            }
            Node::At(_, port) | Node::ConfiguredHost(port) => usize::from(port) - 1,
        };
        let answer = move |site: &mut Self, reply| {
            site.workers[worker].on_store_reply(site.now, serial, reply)
        };
        self.after(call.timeout, move |site| {
            answer(site, StoreReply::reset_or_timeout())
        });
        let fault = if self.now < CALM_FROM {
            self.rng.u8(..24)
        } else {
            u8::MAX
        };
        let (is_lost, is_unanswered, is_late, is_doubled) =
            (fault == 0, fault == 1, fault == 2, (3..8).contains(&fault));
        self.within(if is_late { 400 } else { 4 }, move |site| {
            if site.servers.all[at].down {
                return answer(site, StoreReply::NotSent("no connection".into()));
            }
            let mut run = || {
                site.servers
                    .run(site.now, at, &call.commands, &site.views[worker])
            };
            let last = (0..usize::from(!is_lost) + usize::from(is_doubled))
                .map(|_| run())
                .fold(None, |_, result| Some(result));
            if let Some((replies, wait)) = last.filter(|_| !is_unanswered) {
                site.finish(at, replies, wait, answer);
            }
        });
    }

    fn finish(
        &mut self,
        at: usize,
        mut replies: Vec<RedisValue>,
        wait: Option<Wait>,
        answer: impl FnOnce(&mut Self, StoreReply) + 'static,
    ) {
        if let Some(wait) = wait {
            let count = self.servers.confirmations(at, wait);
            if self.servers.all[at].down || self.servers.all[at].follows.is_some() {
                return answer(self, StoreReply::reset_or_timeout());
            } else if count < wait.replicas && self.now < wait.until {
                return self.after(TICK / 2, move |site| {
                    site.finish(at, replies, Some(wait), answer)
                });
            }
            replies.push(RedisValue::Integer(count as i64));
        }
        self.within(4, move |site| answer(site, StoreReply::answered(replies)));
    }
}
