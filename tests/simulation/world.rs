//! The virtual clock, and the order in which things happen.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use fastrand::Rng;
use idempotency_core::CallTicket;
use idempotency_core::model::{Millis, RecordId, Reply};
use idempotency_core::store::redis::StoreReply;

use crate::clients::{Client, Stream};
use crate::coverage::Coverage;
use crate::history::History;
use crate::mishaps::Mishap;
use crate::network::{Packet, StoreFault};
use crate::proxy::Proxy;
use crate::scenario::{CALM_FROM, MAX_DELAY, Scenario};
use crate::server::Server;
use crate::service::Lookup;
use crate::store::Store;

/// Every seed is quiet long before this, unless something never ends.
const GIVE_UP_AT: Millis = 60_000;

pub enum Step {
    Send(Client),
    RequestChunk {
        request: usize,
        last: bool,
    },
    Leave(usize),
    Upstream(usize),
    ReachStore(Box<Packet>),
    ReachService(Box<Lookup>),
    Reply(usize, CallTicket, Box<Reply>),
    StoreReply(usize, u64, StoreReply),
    Wake(usize),
    /// With its number, since a quicker tick replaces a slow one.
    Tick(usize, u32),
    Mishap(Mishap),
    Crash(usize),
}

pub struct World {
    pub rng: Rng,
    pub now: Millis,
    pub scenario: Scenario,
    pub history: History,
    pub proxies: Vec<Proxy>,
    /// The workers that take new requests.
    pub serving: Vec<usize>,
    pub streams: Vec<Stream>,
    pub store: Store,
    pub server: Server,
    /// Until this time, every store call meets this fault.
    pub outage: Option<(Millis, StoreFault)>,
    /// Whether Redis has `swap.lua` in its cache.
    pub script_is_cached: bool,
    /// To tell whose write a background call is.
    pub token_owners: BTreeMap<[u8; 16], usize>,
    /// Each operation's record, from the access log.
    pub record_ids: BTreeMap<usize, RecordId>,
    /// By request, the record of its latest store call.
    pub last_asked_about: BTreeMap<usize, RecordId>,
    /// Which request the service got each run id with, and the ids that it has fenced.
    pub runs: BTreeMap<Vec<u8>, usize>,
    pub fenced: BTreeSet<Vec<u8>>,
    pub coverage: Coverage,
    pub trace: Option<String>,
    agenda: BTreeMap<(Millis, u32), Step>,
    scheduled: u32,
}

/// Adds a line to the trace. The arguments cost nothing unless one is being kept.
macro_rules! trace {
    ($world:expr, $($line:tt)+) => {
        if $world.trace.is_some() {
            let line = format!($($line)+);
            $world.add_to_trace(&line);
        }
    };
}
pub(crate) use trace;

impl World {
    pub fn new(seed: u64, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::draw(&mut rng);
        Self {
            rng,
            now: 0,
            scenario,
            history: History {
                scenario,
                operations: Vec::new(),
                workers: Vec::new(),
                requests: Vec::new(),
                writes: Vec::new(),
                reservations: Vec::new(),
                interventions: Vec::new(),
                lookups: Vec::new(),
                quiet_at: None,
                ended_at: 0,
                last_expiry: 0,
                illegal_transitions: 0,
                was_rolled_back: false,
            },
            proxies: Vec::new(),
            serving: Vec::new(),
            streams: Vec::new(),
            store: Store::default(),
            server: Server::new(seed % 2 == 1),
            outage: None,
            script_is_cached: false,
            token_owners: BTreeMap::new(),
            record_ids: BTreeMap::new(),
            last_asked_about: BTreeMap::new(),
            runs: BTreeMap::new(),
            fenced: BTreeSet::new(),
            coverage: Coverage::default(),
            trace: traced.then(|| format!("{scenario:?}\n")),
            agenda: BTreeMap::new(),
            scheduled: 0,
        }
    }

    /// Clients and faults until all is quiet, then one probe for each key.
    pub fn run(&mut self) {
        for _ in 0..self.rng.usize(1..=3) {
            let worker = self.start_any_worker();
            self.serving.push(worker);
        }
        self.plan_clients();
        self.plan_mishaps();
        if self.run_until_quiet() {
            self.history.quiet_at = Some(self.now);
            trace!(self, "all is quiet");
            // A claim that was delayed also expires that much later.
            self.now = self.now.max(CALM_FROM) + MAX_DELAY;
            self.outage = None;
            self.serving = vec![self.start_worker(self.scenario.plain_settings(), 100)];
            self.plan_probes();
            self.run_until_quiet();
        }
        (0..self.proxies.len()).for_each(|worker| self.shut_down(worker));
        self.history.ended_at = self.now;
        let expiries = self.store.entries.values().map(|entry| entry.1);
        self.history.last_expiry = expiries.max().unwrap_or_default();
    }

    pub fn after(&mut self, delay: Millis, step: Step) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), step);
    }

    pub fn add_to_trace(&mut self, line: &str) {
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{:>6} ms  {line}", self.now).unwrap();
        }
    }

    fn run_until_quiet(&mut self) -> bool {
        while let Some(((at, _), step)) = self.agenda.pop_first() {
            self.now = at;
            if at > GIVE_UP_AT {
                return false;
            }
            let worker = self.worker_of(&step);
            match worker.map(|worker| &self.proxies[worker]) {
                Some(worker) if worker.filter.is_none() => {}
                Some(worker) if worker.thaws_at > at => self.after(worker.thaws_at - at, step),
                _ => {
                    self.take(step);
                    worker
                        .into_iter()
                        .for_each(|worker| self.after_callback(worker));
                }
            }
        }
        true
    }

    /// The worker that must be alive and awake for a step.
    fn worker_of(&self, step: &Step) -> Option<usize> {
        match *step {
            Step::RequestChunk { request, .. } | Step::Leave(request) | Step::Upstream(request) => {
                Some(self.history.requests[request].worker)
            }
            Step::Reply(worker, ..)
            | Step::StoreReply(worker, ..)
            | Step::Wake(worker)
            | Step::Tick(worker, _) => Some(worker),
            Step::Crash(_) => None,
            Step::Send(_) | Step::ReachStore(_) | Step::ReachService(_) | Step::Mishap(_) => None,
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Send(client) => self.send_request(client),
            Step::RequestChunk { request, last } => self.send_chunk(request, last),
            Step::Leave(request) => self.leave(request),
            Step::Upstream(request) => self.continue_response(request),
            Step::ReachStore(packet) => self.reach_store(*packet),
            Step::Reply(worker, ticket, reply) => self.hear_reply(worker, ticket, *reply),
            Step::StoreReply(worker, serial, reply) => self.hear_store_reply(worker, serial, reply),
            Step::ReachService(lookup) => self.answer_lookup(*lookup),
            Step::Wake(worker) => self.pump(worker),
            Step::Tick(worker, number) => self.tick(worker, number),
            Step::Mishap(mishap) => self.suffer(mishap),
            Step::Crash(worker) => self.crash(worker),
        }
    }
}
