//! Drives the core's worker from the filter's root context. The root owns every callout and timer,
//! because a stream's own would end with its client.
//!
//! A stream's callback only reports to the worker, and **wakes** the root by a message on its shared
//! queue. The root then **pumps**: it carries out the worker's commands.

mod perform;

use std::sync::Arc;
use std::time::SystemTime;

use idempotency_core::config::{Config, ConfigError, StoreSettings};
use idempotency_core::model::{Headers, Millis, Reply, Response, StreamId, TICK};
use idempotency_core::{CallTicket, Command, Purpose, Setup, Worker};
use rustc_hash::FxHashMap;

use super::abi::{self, Action, StreamType};
use super::handover::BodyMessage;
use super::metrics::Metrics;
use super::shared_data::EnvoySharedData;
use crate::wire::store_calls::{ReplyReader, StoreCallouts};

/// Envoy runs a callback's replies and resumes nested, each inside the one before. Too many at once
/// would overflow the VM's stack, and a few are written out while still in the processor's cache.
const MAX_STREAM_ACTIONS: usize = 8;
/// No memory budget counts a response on its way out, so large ones must not pile up in the VM. Each
/// this many bytes of one count as an action, and a callout that brings one is pumped at once.
const LARGE_BODY: usize = 256 << 10;

pub struct Driver {
    pub worker: Worker,
    /// The response that is to replace each stream's placeholder, and whether it keeps the headers
    /// that Envoy adds to its own replies.
    pub replies: FxHashMap<StreamId, (Response, bool)>,
    key_headers: Option<Vec<String>>,
    /// Brings wake-ups, and bodies from a reader.
    pub queue: u32,
    root: u32,
    /// The context that host calls apply to.
    effective: u32,
    clock: Millis,
    metrics: Metrics,
    /// The callouts that are out, by Envoy's token.
    calls: FxHashMap<u32, CalloutOwner>,
    /// `None` with the memory store, which makes no calls.
    store: Option<StoreCallouts>,
    /// What [`Self::pass_by_resuming`] has paused.
    to_resume: Vec<(StreamId, StreamType)>,
    woken: bool,
    tick_period: Option<Millis>,
    /// A reload has replaced this root, which stays until its records are settled and its journal is empty.
    retiring: bool,
}

/// Who is waiting for a callout's reply.
enum CalloutOwner {
    Exchange(CallTicket),
    /// With the call's serial number.
    Store(u64, ReplyReader),
}

impl Driver {
    pub fn new(root: u32, config: Config) -> Result<Self, ConfigError> {
        let (mut seed, mut name) = ([0; 32], [0; 16]);
        let lacks = |what: String| ConfigError::new("", format!("the host gives no {what}"));
        let filled = getrandom::fill(&mut seed).and_then(|()| getrandom::fill(&mut name));
        filled.map_err(|error| lacks(format!("random bytes: {error}")))?;
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let config = Arc::new(config);
        let environment = &|name: &str| std::env::var(name).ok();
        let store = match &config.store {
            StoreSettings::Redis(redis) => Some(StoreCallouts::new(redis, environment)?),
            StoreSettings::Memory(_) => None,
        };
        let worker = Worker::new(Setup {
            config: Arc::clone(&config),
            environment,
            shared_data: EnvoySharedData,
            seed,
            unix_offset: (unix_time.as_millis() as Millis).wrapping_sub(abi::now()),
        })?;
        // A queue wakes only the last root to register its name, so each root has a random one.
        let queue = abi::register_queue(&format!("idempotency {}", hex::encode(name)))
            .ok_or_else(|| lacks("queue".into()))?;

        let mut driver = Self {
            worker,
            replies: FxHashMap::default(),
            key_headers: config.key_headers(),
            queue,
            root,
            effective: root,
            clock: 0,
            metrics: Metrics::new(&config),
            calls: FxHashMap::default(),
            store,
            to_resume: Vec::new(),
            woken: false,
            tick_period: None,
            retiring: false,
        };
        driver.pass_on_reports();
        Ok(driver)
    }

    /// False only if the request is surely none of our business.
    pub fn may_be_keyed(&self, headers: &Headers) -> bool {
        let is_present = |name: &String| headers.get(name).is_some();
        (self.key_headers.as_ref()).is_none_or(|names| names.iter().any(is_present))
    }

    /// The time, for a stream's callback. While a wake-up is pending, Envoy's loop has not turned
    /// since the clock was read, which saves a call to the host.
    pub fn now(&mut self) -> Millis {
        if !self.woken {
            self.clock = abi::now();
        }
        self.clock
    }

    /// The time, for a callback that starts no deadline.
    pub fn last_known_time(&self) -> Millis {
        self.clock
    }

    /// Ends a stream's callback. The root carries out the commands when Envoy's loop has turned, so
    /// that this turn's store commands can share a callout.
    pub fn leave_stream(&mut self, context: u32) {
        self.effective = context;
        if self.pass_on_reports() || !self.worker.is_idle() {
            self.act_as(context);
            self.wake();
        }
    }

    /// Lets a piece of an upgraded stream through, by pausing it until the next wake-up. Once one
    /// piece has been paused, Envoy before 1.39 moves later ones into its buffer, and only a resume
    /// gets them out.
    pub fn pass_by_resuming(&mut self, stream: StreamId, side: StreamType) -> Action {
        if !self.to_resume.contains(&(stream, side)) {
            self.to_resume.push((stream, side));
        }
        if !self.woken {
            self.wake_again();
        }
        Action::Pause
    }

    /// Starts a callback of the root, and returns the time.
    fn enter_root(&mut self) -> Millis {
        (self.effective, self.clock) = (self.root, abi::now());
        self.clock
    }

    fn wake(&mut self) {
        if !self.woken && self.worker.has_work() {
            self.wake_again();
        }
        self.set_tick_period(Some(TICK));
    }

    fn wake_again(&mut self) {
        self.woken = abi::enqueue(self.queue, b"");
    }

    pub fn on_wake(&mut self) {
        let now = self.enter_root();
        self.woken = false;
        while let Some(bytes) = abi::dequeue(self.queue) {
            if let Ok(BodyMessage { stream, chunk, end }) = postcard::from_bytes(&bytes) {
                (self.worker).on_request_body(now, stream.into(), chunk.to_vec(), end);
            }
        }
        let batch = self.to_resume.len().min(MAX_STREAM_ACTIONS);
        for (stream, side) in self.to_resume.drain(..batch).collect::<Vec<_>>() {
            if self.act_for(stream) {
                abi::resume(side);
            }
        }
        if !self.to_resume.is_empty() {
            self.wake_again();
        }
        self.pump(now);
    }

    /// True once it has retired, and has told Envoy to delete its root.
    pub fn on_tick(&mut self) -> bool {
        let now = self.enter_root();
        self.worker.on_tick(now);
        self.pump(now);
        let period = self.worker.tick_period();
        self.set_tick_period(period);
        let is_done = period.is_none() && self.retiring && self.act_as(self.root);
        if is_done {
            abi::done();
        }
        is_done
    }

    pub fn on_reply(&mut self, token: u32, reply: Reply) {
        let now = self.enter_root();
        let ticket = match self.calls.remove(&token) {
            Some(CalloutOwner::Exchange(ticket)) => ticket,
            Some(CalloutOwner::Store(serial, reader)) => {
                self.worker.on_store_reply(now, serial, reader.read(reply));
                return self.pump(now);
            }
            None => return,
        };
        let is_large =
            matches!(&reply, Reply::Answered(response) if response.body.len() >= LARGE_BODY);
        self.worker.on_reply(now, ticket, reply);
        match ticket.purpose {
            // Other responses of this turn can share the store call.
            Purpose::Forward(_) if !is_large && self.worker.has_work() => self.wake(),
            _ => self.pump(now),
        }
    }

    /// True if the root can be deleted now. Otherwise a later tick says when.
    pub fn retire(&mut self) -> bool {
        let period = self.worker.tick_period();
        self.retiring = period.is_some();
        self.set_tick_period(period);
        self.flush_metrics();
        !self.retiring
    }

    pub fn retire_at_next_tick(&mut self) {
        self.retiring = true;
        self.set_tick_period(Some(TICK));
    }

    fn set_tick_period(&mut self, period: Option<Millis>) {
        if std::mem::replace(&mut self.tick_period, period) != period {
            abi::set_tick_period(period);
        }
    }

    fn pump(&mut self, now: Millis) {
        let mut actions = 0;
        while actions < MAX_STREAM_ACTIONS
            && let Some(command) = self.worker.next_command(now)
        {
            actions += match &command {
                Command::Call(..) | Command::CallStore(..) => 0,
                Command::Reply(_, response) => 1 + response.body.len() / LARGE_BODY,
                _ => 1,
            };
            self.pass_on_reports();
            self.perform(now, command);
        }
        if actions >= MAX_STREAM_ACTIONS {
            while let Some(call) = self.worker.next_store_call(now) {
                self.perform(now, call);
            }
            self.wake_again();
        }
        self.pass_on_reports();
        self.flush_metrics();
    }

    /// A retired root reports no load. Envoy may destroy it without a word, and its share of the
    /// gauges would stay for ever.
    fn flush_metrics(&mut self) {
        let load = (!self.retiring).then(|| self.worker.load());
        self.metrics.flush(load.unwrap_or_default());
    }
}
