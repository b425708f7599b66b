//! Workers, their clients and a replicated Redis, on a virtual clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use idempotency_core::config::Config;
use idempotency_core::model::{
    Headers, Millis, Properties, Responder, Response, TICK, UnreadableProperty, Value,
};
use idempotency_core::{Command, Counter, Flow, Report, Setup, Worker};

use super::fakes::NoSharedData;
use super::plan::Plan;
use super::servers::Servers;

pub const KEYS: usize = 12;
/// How many take requests at one time.
pub const SERVING: usize = 2;

type Step = Box<dyn FnOnce(&mut Site)>;

pub struct Proxy {
    pub worker: Worker,
    pub thaws_at: Millis,
    pub spared_until: Millis,
}

pub struct Stream {
    pub key: usize,
    token: usize,
    proxy: usize,
    pub status: Option<u16>,
}

pub struct Site {
    pub rng: Rng,
    pub now: Millis,
    pub plan: Plan,
    agenda: BTreeMap<(Millis, u32), Step>,
    scheduled: u32,
    config: Arc<Config>,
    /// With those that a reload has replaced.
    pub proxies: Vec<Proxy>,
    pub serving: Vec<usize>,
    pub servers: Servers,
    /// Each shard's elected primary, and what each half of the site takes for them.
    pub primaries: Vec<usize>,
    pub views: [Vec<usize>; SERVING],
    /// Where a worker's connections to the configured address lead, by generation, and since when.
    pub connections: BTreeMap<(usize, u64), (usize, Millis)>,
    pub is_behind_one_address: bool,
    pub reruns: bool,
    /// Keys are UUIDs, and each is sent with two tokens.
    pub random_keys: bool,
    pub streams: Vec<Stream>,
    /// For each key: the attempt header and the status of every run, and the tokens that it had.
    pub runs: [Vec<(String, u16)>; KEYS + 1],
    pub ran_with: [BTreeSet<usize>; KEYS + 1],
    pub elections: usize,
    /// Those that may yet come, or whose servers have yet to follow the winner.
    pub elections_due: usize,
    pub losses: usize,
    /// What the workers have counted.
    pub losses_seen: usize,
    pub records_restored: usize,
}

struct NoProperties;

impl Properties for NoProperties {
    fn get(&self, _: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
        Ok(None)
    }
}

impl Site {
    pub fn new(seed: u64, plan: Plan) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (replicas, reruns, random_keys) = (rng.usize(1..=2), rng.bool(), rng.bool());
        let topologies = [
            (r#""single""#, 1),
            (r#""sentinel", "sentinel": {"primary": "p"}"#, 1),
            (r#""cluster""#, 2),
        ];
        let (topology, shards) = topologies[rng.usize(..3)];
        let settings = format!(
            r#"{{"store": {{"redis": {{"cluster": "c", "topology": {topology}{}}}}},
                "store_timeout": "200ms", "lease": "600ms", "on_unknown_outcome": "{}"}}"#,
            plan.settings(replicas),
            if reruns { "rerun" } else { "refuse" },
        );
        let primaries = Vec::from_iter(0..shards);
        let mut site = Self {
            rng,
            now: 0,
            plan,
            agenda: BTreeMap::new(),
            scheduled: 0,
            config: Arc::new(Config::parse(settings.as_bytes()).unwrap()),
            proxies: Vec::new(),
            serving: Vec::new(),
            servers: Servers::new(shards, replicas),
            views: [primaries.clone(), primaries.clone()],
            primaries,
            connections: BTreeMap::new(),
            is_behind_one_address: topology == topologies[0].0,
            reruns,
            random_keys,
            ran_with: Default::default(),
            streams: Vec::new(),
            runs: Default::default(),
            elections: 0,
            elections_due: 0,
            losses: 0,
            losses_seen: 0,
            records_restored: 0,
        };
        site.serving = (0..SERVING).map(|_| site.start_worker()).collect();
        for key in (0..KEYS).flat_map(|key| [key; 4]) {
            let token = usize::from(random_keys && site.rng.bool());
            site.within(plan.calm_from(), move |site| site.send(key, token));
        }
        for _ in 0..3 {
            let fault = *site.rng.choice(plan.faults()).unwrap();
            site.within(plan.calm_from() - 500, move |site| site.strike(fault));
        }
        site
    }

    pub fn start_worker(&mut self) -> usize {
        let setup = Setup {
            config: Arc::clone(&self.config),
            environment: &|_| None,
            shared_data: NoSharedData,
            seed: [self.proxies.len() as u8; 32],
            unix_offset: 0,
        };
        let worker = Worker::new(setup).unwrap();
        self.proxies.push(Proxy {
            worker,
            thaws_at: 0,
            spared_until: 0,
        });
        self.proxies.len() - 1
    }

    pub fn within(&mut self, most: Millis, step: impl FnOnce(&mut Self) + 'static) {
        let delay = self.rng.u64(..=most);
        self.after(delay, step);
    }

    pub fn after(&mut self, delay: Millis, step: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.agenda
            .insert((self.now + delay, self.scheduled), Box::new(step));
    }

    pub fn run_for(&mut self, span: Millis) {
        for tick in (self.now + TICK..=self.now + span).step_by(TICK as usize) {
            while let Some(next) = self
                .agenda
                .first_entry()
                .filter(|entry| entry.key().0 <= tick)
            {
                self.now = next.key().0;
                next.remove()(self);
            }
            self.now = tick;
            // Once the faults are over, no replica lags for as long as a claim waits for it.
            let must_catch_up = tick > self.plan.calm_from() && (tick / TICK).is_multiple_of(5);
            for replica in 0..self.servers.all.len() {
                if self.rng.u8(..4) > 0 || must_catch_up {
                    self.servers.replicate(replica);
                }
            }
            for index in 0..self.proxies.len() {
                let proxy = &mut self.proxies[index];
                if proxy.thaws_at <= tick
                    && proxy
                        .worker
                        .tick_period()
                        .is_some_and(|period| tick.is_multiple_of(period))
                {
                    self.drive(index, Worker::on_tick);
                }
            }
        }
    }

    /// Gives a worker an input once it is awake, and carries out its commands.
    pub fn drive(&mut self, proxy: usize, input: impl FnOnce(&mut Worker, Millis) + 'static) {
        let frozen_for = self.proxies[proxy].thaws_at.saturating_sub(self.now);
        if frozen_for > 0 {
            return self.after(frozen_for, move |site| site.drive(proxy, input));
        }
        input(&mut self.proxies[proxy].worker, self.now);
        while let Some(command) = self.proxies[proxy].worker.next_command(self.now) {
            self.perform(proxy, command);
        }
        while let Some(report) = self.proxies[proxy].worker.next_report() {
            match report {
                Report::Count {
                    counter: Counter::StoreLost,
                    ..
                } => self.losses_seen += 1,
                Report::Count {
                    counter: Counter::RecordsRestored,
                    ..
                } => self.records_restored += 1,
                _ => {}
            }
        }
    }

    pub fn send(&mut self, key: usize, token: usize) {
        let stream = self.streams.len();
        let name = match self.random_keys {
            true => format!("00000000-0000-4000-8000-{key:012}"),
            false => key.to_string(),
        };
        let proxy = self.serving[stream % SERVING];
        self.streams.push(Stream {
            key,
            token,
            proxy,
            status: None,
        });
        let headers = Headers::from_iter([
            (":method", "POST"),
            (":path", "/"),
            (":authority", "a"),
            ("idempotency-key", &name),
            ("authorization", &token.to_string()),
        ]);
        self.drive(proxy, move |worker, now| {
            _ = worker.on_request(now, stream as u64, headers, false, &NoProperties)
        });
    }

    fn perform(&mut self, proxy: usize, command: Command) {
        match command {
            Command::CallStore(serial, call) => self.call(proxy, serial, call),
            Command::Call(..) => panic!("inline requests with no lookup need no callout"),
            Command::Resume(stream, edits) => {
                let attempt =
                    (edits.add.into_iter()).find(|(name, _)| *name == "idempotency-attempt");
                self.serve(stream, attempt.map_or("1".into(), |(_, value)| value));
            }
            Command::Relay(..) | Command::SendContinue(_) => panic!("no request asks for that"),
            Command::Reply(stream, response) | Command::LocalReply(stream, response) => {
                self.streams[stream as usize].status = Some(response.status);
                self.proxies[proxy].worker.on_close(self.now, stream);
            }
            Command::ResumeResponse(stream) => {
                self.proxies[proxy].worker.on_close(self.now, stream)
            }
        }
    }

    /// The service. With a 429 it has done nothing, and with a 504 the outcome is unknown.
    fn serve(&mut self, id: u64, attempt: String) {
        let statuses: &[u16] = if self.now < self.plan.calm_from() {
            &[201, 201, 429, 504]
        } else {
            &[201]
        };
        let (status, stream) = (
            statuses[self.rng.usize(..statuses.len())],
            &mut self.streams[id as usize],
        );
        stream.status = Some(status);
        self.runs[stream.key].extend((status != 429).then_some((attempt, status)));
        self.ran_with[stream.key].extend((status != 429).then_some(stream.token));
        let proxy = stream.proxy;
        let answer = move |worker: &mut Worker, now| {
            let read = || {
                Some((
                    Response {
                        status,
                        ..Response::default()
                    },
                    Responder::Service,
                ))
            };
            if let Flow::Pass = worker.on_response_head(now, id, true, read, |_, _| {}) {
                worker.on_close(now, id);
            }
        };
        self.within(250, move |site| site.drive(proxy, answer));
    }
}
