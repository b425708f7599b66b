//! Drives the core's worker for one of Envoy's threads.
//!
//! Replies and ticks come from the background thread, and wait in the mailbox. To **pump** is to
//! give the worker that mail and carry out its commands. Envoy runs module code only for a live
//! stream, so the newest open one lends its **alarm**, which wakes the driver on Envoy's thread.
//! With no stream open only store calls are left, and whichever thread brings mail pumps.
//!
//! The state is locked before the mailbox, and never across a call that can run Envoy's hooks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use idempotency_core::model::{Callout, Millis, Reply, Responder, StreamId, TICK};
use idempotency_core::store::redis::{StoreCall, StoreReply};
use idempotency_core::{CallTicket, Command, Load, Report, Worker};
use idempotency_io::Pool;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::abi::{Alarm, LogLevel, MetricId, catch_panic, log};
use crate::metrics::Metrics;
use crate::{lock, now};

/// A pump stops after this many commands for streams, so that Envoy can poll its sockets. Each such
/// stop costs two wake-ups between threads: at 12, fresh keys were about a tenth slower.
const STREAM_ACTIONS: usize = 64;
/// If other traffic has kept a pump waiting, it goes on for that time divided by this. Otherwise
/// such traffic could starve keyed requests.
const WAIT_DIVISOR: Millis = 3;

pub const NO_OPEN_STREAM: &str = "every request that wanted it has left";

/// What a driver needs of the streams that are open on its thread. One that has closed is ignored.
pub trait Streams: Sync {
    fn alarm(&self, id: StreamId) -> Option<Alarm>;

    fn perform(&self, command: Command);

    fn on_tick(&self);

    /// A callout needs an open stream: the one that wants it, or else `other`.
    fn look_up(
        &self,
        other: Option<StreamId>,
        ticket: CallTicket,
        callout: Callout,
    ) -> Result<(), &'static str>;

    /// Keeps a record's id or an outcome for its stream's access log.
    fn note(&self, report: Report);

    /// Envoy takes a histogram's values only through a stream.
    fn record(&self, id: StreamId, histogram: MetricId, value: u64);
}

pub struct Driver {
    streams: &'static dyn Streams,
    state: Mutex<DriverState>,
    mailbox: Mutex<Mailbox>,
    /// `None` with the memory store.
    redis: Option<Pool>,
    metrics: Arc<Metrics>,
    runtime: Handle,
}

struct DriverState {
    worker: Worker,
    open_streams: BTreeSet<StreamId>,
    /// The stream whose alarm the mailbox has.
    lender: Option<StreamId>,
    /// Lookups whose stream has closed. Others may be waiting for the answer.
    stranded: Vec<(CallTicket, Callout)>,
    /// The task that ticks, and its period. It holds this driver for as long as the worker needs
    /// ticks, after a reload too.
    ticker: Option<(AbortHandle, Millis)>,
    /// The load that the gauges last showed.
    load: Load,
    /// When the last pump stopped, if it left commands undone.
    cut_short_at: Option<Millis>,
}

#[derive(Default)]
struct Mailbox {
    replies: Vec<Mail>,
    tick: bool,
    alarm: Option<Alarm>,
    pump: PumpState,
}

enum Mail {
    Lookup(CallTicket, Reply),
    Store(u64, StoreReply),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PumpState {
    #[default]
    Stopped,
    /// The alarm has been rung.
    Due,
    Running,
    /// The last pump left work undone, and has rung the alarm so that Envoy gets a turn first.
    Yielding,
}

impl Mailbox {
    /// Asks for a pump on Envoy's thread, unless one is coming. False if no stream is open.
    fn ring(&mut self) -> bool {
        if let (Some(alarm), PumpState::Stopped) = (&self.alarm, self.pump) {
            alarm.ring();
            self.pump = PumpState::Due;
        }
        self.alarm.is_some()
    }
}

impl Driver {
    pub fn new(
        worker: Worker,
        streams: &'static dyn Streams,
        redis: Option<Pool>,
        metrics: Arc<Metrics>,
        runtime: Handle,
    ) -> Arc<Self> {
        let state = DriverState {
            worker,
            open_streams: BTreeSet::new(),
            lender: None,
            stranded: Vec::new(),
            ticker: None,
            load: Load::default(),
            cut_short_at: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            mailbox: Mutex::default(),
            streams,
            redis,
            metrics,
            runtime,
        })
    }

    /// Call this before the worker hears of the stream.
    pub fn open(&self, stream: StreamId) {
        let mut state = lock(&self.state);
        state.open_streams.insert(stream);
        if state.lender.is_none() {
            self.borrow_alarm(&mut state);
        }
    }

    /// Tells the worker something about an open stream. The commands wait until Envoy's loop has
    /// turned, so that this turn's store commands can share a call.
    pub fn report<T>(self: &Arc<Self>, report: impl FnOnce(&mut Worker, Millis) -> T) -> T {
        let mut state = lock(&self.state);
        let answer = report(&mut state.worker, now());
        self.pass_on_reports(&mut state);
        if state.worker.has_work() {
            lock(&self.mailbox).ring();
        }
        self.keep_ticking(&mut state);
        answer
    }

    /// `lookups` are the callouts that end unanswered with the stream. Another stream repeats them.
    /// `judge` is as for [`Worker::before_close`].
    pub fn close(
        self: &Arc<Self>,
        stream: StreamId,
        lookups: impl Iterator<Item = (CallTicket, Callout)>,
        judge: impl FnOnce() -> Responder,
    ) {
        let mut state = lock(&self.state);
        state.open_streams.remove(&stream);
        state.stranded.extend(lookups);
        if state.lender == Some(stream) {
            self.borrow_alarm(&mut state);
        }
        let now = now();
        state.worker.before_close(now, stream, judge);
        state.worker.on_close(now, stream);
        self.pass_on_reports(&mut state);
        if state.lender.is_none() {
            self.pump_alone(&mut state);
        } else if state.worker.has_work() || !state.stranded.is_empty() {
            lock(&self.mailbox).ring();
        }
    }

    pub fn deliver(self: &Arc<Self>, ticket: CallTicket, reply: Reply) {
        self.post(|mailbox| mailbox.replies.push(Mail::Lookup(ticket, reply)));
    }

    /// Puts something in the mailbox, and sees that it is read. Any thread may call this.
    fn post(self: &Arc<Self>, put: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = lock(&self.mailbox);
        put(&mut mailbox);
        if mailbox.ring() {
            return;
        }
        drop(mailbox);
        let mut state = lock(&self.state);
        if !lock(&self.mailbox).ring() {
            self.pump_alone(&mut state);
        }
    }

    fn borrow_alarm(&self, state: &mut DriverState) {
        state.lender = state.open_streams.last().copied();
        let mut mailbox = lock(&self.mailbox);
        mailbox.alarm = state.lender.and_then(|id| self.streams.alarm(id));
        // The old alarm was rung, but its stream has closed, so it will never go off.
        if matches!(mailbox.pump, PumpState::Due | PumpState::Yielding) {
            mailbox.pump = PumpState::Stopped;
            mailbox.ring();
        }
    }

    /// The alarm has gone off. This runs on Envoy's thread, and inside no other hook.
    pub fn pump(self: &Arc<Self>) {
        if std::mem::replace(&mut lock(&self.mailbox).pump, PumpState::Running)
            == PumpState::Yielding
        {
            lock(&self.mailbox).pump = PumpState::Stopped;
            // Rung from this thread, the alarm would come before Envoy polls its sockets.
            let driver = Arc::clone(self);
            (self.runtime).spawn(async move { catch_panic(|| driver.post(|_| {})) });
            return;
        }
        let is_done = catch_panic(|| self.carry_out_commands()).unwrap_or(true);
        let mut mailbox = lock(&self.mailbox);
        mailbox.pump = PumpState::Stopped;
        if (!is_done || mailbox.tick || !mailbox.replies.is_empty()) && mailbox.ring() {
            mailbox.pump = PumpState::Yielding;
        }
    }

    /// False if some must wait for the next pump.
    fn carry_out_commands(self: &Arc<Self>) -> bool {
        let (started, mut state) = (now(), lock(&self.state));
        let waited = started - state.cut_short_at.take().unwrap_or(started);
        let has_ticked = self.read_mail(&mut state);
        drop(state);
        if has_ticked {
            self.streams.on_tick();
        }
        let (mut actions, mut goes_on) = (0, true);
        while let Some((command, lender)) = self.next_command(goes_on) {
            match command {
                Command::CallStore(serial, call) => self.call_store(serial, call),
                Command::Call(ticket, callout) => {
                    if let Err(cause) = self.streams.look_up(lender, ticket, callout) {
                        self.deliver(ticket, Reply::NotSent(cause));
                    }
                }
                command => {
                    self.streams.perform(command);
                    actions += 1;
                    goes_on &= actions < STREAM_ACTIONS || now() < started + waited / WAIT_DIVISOR;
                }
            }
        }
        lock(&self.state).cut_short_at = (!goes_on).then(now);
        goes_on
    }

    fn next_command(self: &Arc<Self>, for_streams: bool) -> Option<(Command, Option<StreamId>)> {
        let mut state = lock(&self.state);
        let stranded = state.stranded.pop();
        let stranded = stranded.map(|(ticket, callout)| Command::Call(ticket, callout));
        let command = stranded.or_else(|| match for_streams {
            true => state.worker.next_command(now()),
            false => state.worker.next_store_call(now()),
        });
        self.pass_on_reports(&mut state);
        if command.is_none() {
            self.end_pump(&mut state);
        }
        Some((command?, state.lender))
    }

    /// Pumps on the calling thread. No stream is open, and none can open while the state is locked.
    fn pump_alone(self: &Arc<Self>, state: &mut DriverState) {
        const UNASKED: Reply = Reply::NotSent(NO_OPEN_STREAM);
        self.read_mail(state);
        for (ticket, _) in std::mem::take(&mut state.stranded) {
            state.worker.on_reply(now(), ticket, UNASKED);
        }
        while let Some(command) = state.worker.next_command(now()) {
            match command {
                Command::CallStore(serial, call) => self.call_store(serial, call),
                Command::Call(ticket, _) => state.worker.on_reply(now(), ticket, UNASKED),
                // The worker gives no command for a stream that has closed.
                _ => {}
            }
        }
        self.pass_on_reports(state);
        self.end_pump(state);
    }

    /// Returns whether there was a tick.
    fn read_mail(self: &Arc<Self>, state: &mut DriverState) -> bool {
        let mut mailbox = lock(&self.mailbox);
        let (replies, tick) = (
            std::mem::take(&mut mailbox.replies),
            std::mem::take(&mut mailbox.tick),
        );
        drop(mailbox);
        let now = now();
        for mail in replies {
            match mail {
                Mail::Lookup(ticket, reply) => state.worker.on_reply(now, ticket, reply),
                Mail::Store(serial, reply) => state.worker.on_store_reply(now, serial, reply),
            }
        }
        if tick {
            state.worker.on_tick(now);
            self.set_ticker(state);
        }
        tick
    }

    fn end_pump(self: &Arc<Self>, state: &mut DriverState) {
        let load = state.worker.load();
        self.metrics
            .follow(std::mem::replace(&mut state.load, load), load);
        self.keep_ticking(state);
    }

    /// Only a tick slows the ticker down, or each request would replace it twice.
    fn keep_ticking(self: &Arc<Self>, state: &mut DriverState) {
        if !matches!(state.ticker, Some((_, TICK))) {
            self.set_ticker(state);
        }
    }

    fn set_ticker(self: &Arc<Self>, state: &mut DriverState) {
        let wanted = state.worker.tick_period();
        if let Some((task, _)) = state.ticker.take_if(|(_, period)| Some(*period) != wanted) {
            task.abort();
        }
        let Some(period) = wanted.filter(|_| state.ticker.is_none()) else {
            return;
        };
        let driver = Arc::clone(self);
        let task = self.runtime.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(period)).await;
                catch_panic(|| driver.post(|mailbox| mailbox.tick = true));
            }
        });
        state.ticker = Some((task.abort_handle(), period));
    }

    fn call_store(self: &Arc<Self>, serial: u64, call: StoreCall) {
        let driver = Arc::clone(self);
        self.runtime.spawn(async move {
            if let Some(redis) = &driver.redis {
                let reply = redis.call(call).await;
                driver.post(|mailbox| mailbox.replies.push(Mail::Store(serial, reply)));
            }
        });
    }

    fn pass_on_reports(&self, state: &mut DriverState) {
        while let Some(report) = state.worker.next_report() {
            match report {
                Report::Record(..) | Report::Outcome { .. } => self.streams.note(report),
                Report::Count { counter, tally } => self.metrics.count(counter, tally),
                Report::StoreLatency(span) => {
                    let histogram = self.metrics.ids.store_latency;
                    if let Some((lender, histogram)) = state.lender.zip(histogram) {
                        self.streams.record(lender, histogram, span);
                    }
                }
                Report::MemoryStoreUsedPercent(used) => self.metrics.set_memory_store(used),
                Report::Warning(line) => log(LogLevel::Warn, &line),
            }
        }
    }
}
