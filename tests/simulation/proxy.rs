//! Drives the production `Worker` as a host does.

use std::sync::{Arc, Mutex};

use idempotency_core::model::{Millis, Reply, TICK};
use idempotency_core::store::redis::StoreReply;
use idempotency_core::{CallTicket, Command, Counter, Purpose, Report, Setup, Worker};

use crate::calls::OpenCall;
use crate::dialect::EPOCH;
use crate::fakes::NoSharedData;
use crate::heap;
use crate::history::{Hop, Leftovers, WorkerLog};
use crate::scenario::{Settings, TICK_JITTER, pick, secret};
use crate::spy::{Notes, Spy};
use crate::world::{Step, World, trace};

pub struct Proxy {
    /// `None` after a crash or a shutdown.
    pub filter: Option<Worker>,
    pub notes: Arc<Mutex<Notes>>,
    pub open_calls: Vec<OpenCall>,
    pub thaws_at: Millis,
    /// Until this time, each turn of its loop takes this long.
    pub saturation: (Millis, Millis),
    /// Replaced by a reload. It goes once it needs no more ticks.
    pub retiring: bool,
    pub open_streams: usize,
    clock_offset: Millis,
    tick_period: Option<Millis>,
    ticks_planned: u32,
    woken: bool,
    blocks_at_start: isize,
}

impl World {
    pub fn start_any_worker(&mut self) -> usize {
        let settings = self.scenario.draw_settings(&mut self.rng);
        let clock_rate = match self.scenario.first_sent {
            true => 100,
            false => pick(&mut self.rng, &[90, 100, 100, 110]),
        };
        if clock_rate != 100 {
            self.coverage.reach("proxy", "skewed clock");
        }
        self.start_worker(settings, clock_rate)
    }

    pub fn start_worker(&mut self, settings: Settings, clock_rate: u64) -> usize {
        let seed = std::array::from_fn(|_| self.rng.u8(..));
        let clock_offset = self.rng.u64(..1 << 40);
        let unix_offset = match self.scenario.first_sent {
            true => EPOCH.wrapping_sub(clock_offset),
            false => self.rng.u64(..1 << 42),
        };
        let notes = Arc::default();
        let (filter, blocks_at_start) = heap::growth(|| {
            let setup = Setup {
                config: Arc::new(self.scenario.config(&settings)),
                environment: &secret,
                shared_data: NoSharedData,
                seed,
                unix_offset,
            };
            let notes = Arc::clone(&notes);
            (Worker::new(setup).unwrap()).map_store(|store| Box::new(Spy { store, notes }))
        });
        self.proxies.push(Proxy {
            filter: Some(filter),
            notes,
            open_calls: Vec::new(),
            thaws_at: 0,
            saturation: (0, 0),
            retiring: false,
            open_streams: 0,
            clock_offset,
            tick_period: None,
            ticks_planned: 0,
            woken: false,
            blocks_at_start,
        });
        self.history.workers.push(WorkerLog {
            settings,
            clock_rate,
            freezes: Vec::new(),
            origin_checks: Vec::new(),
            crashed_at: None,
            store_faults: Vec::new(),
            poll_faults: Vec::new(),
            most_bytes_held: 0,
            leftovers: None,
        });
        let worker = self.proxies.len() - 1;
        trace!(
            self,
            "proxy {worker} starts, its clock at {clock_rate}% speed: {settings:?}"
        );
        worker
    }

    pub fn shut_down(&mut self, worker: usize) {
        if let Some(filter) = self.proxies[worker].filter.take() {
            let gauges = filter.load();
            let ((), growth) = heap::growth(|| drop(filter));
            let heap_blocks = -growth - self.proxies[worker].blocks_at_start;
            self.history.workers[worker].leftovers = Some(Leftovers {
                gauges,
                heap_blocks,
            });
            trace!(self, "proxy {worker} shuts down");
        }
    }

    /// Calls a worker, with the time by its own clock, and passes on its reports.
    pub fn drive<T>(&mut self, worker: usize, call: impl FnOnce(&mut Worker, Millis) -> T) -> T {
        let elapsed = self.now * self.history.workers[worker].clock_rate / 100;
        let proxy = &mut self.proxies[worker];
        let filter = proxy.filter.as_mut().unwrap();
        let result = call(filter, proxy.clock_offset + elapsed);
        let log = &mut self.history.workers[worker];
        log.most_bytes_held = log.most_bytes_held.max(filter.load().bytes_held);
        let reports: Vec<_> = std::iter::from_fn(|| filter.next_report()).collect();
        reports
            .into_iter()
            .for_each(|report| self.take_report(report));
        self.read_spy(worker);
        result
    }

    /// The same, for one stream. A request's number is its stream's id.
    pub fn drive_stream<T>(
        &mut self,
        request: usize,
        call: impl FnOnce(&mut Worker, Millis, u64) -> T,
    ) -> T {
        let worker = self.history.requests[request].worker;
        self.drive(worker, |filter, now| call(filter, now, request as u64))
    }

    pub fn tick(&mut self, worker: usize, number: u32) {
        if number != self.proxies[worker].ticks_planned {
            return;
        }
        self.drive(worker, Worker::on_tick);
        self.pump(worker);
        let (until, turn) = self.proxies[worker].saturation;
        let period = self.drive(worker, |filter, _| filter.tick_period());
        self.plan_tick(worker, period);
        if period == Some(TICK) && self.now < until {
            self.freeze(worker, self.now + turn);
        }
    }

    fn plan_tick(&mut self, worker: usize, period: Option<Millis>) {
        let proxy = &mut self.proxies[worker];
        (proxy.tick_period, proxy.ticks_planned) = (period, proxy.ticks_planned + 1);
        let tick = Step::Tick(worker, proxy.ticks_planned);
        if let Some(period) = period {
            let delay = period + self.rng.u64(..=TICK_JITTER);
            self.after(delay, tick);
        }
    }

    pub fn reply_after(&mut self, delay: Millis, worker: usize, ticket: CallTicket, reply: Reply) {
        self.after(delay, Step::Reply(worker, ticket, Box::new(reply)));
    }

    pub fn hear_reply(&mut self, worker: usize, ticket: CallTicket, reply: Reply) {
        self.drive(worker, |filter, now| filter.on_reply(now, ticket, reply));
        self.pump(worker);
    }

    pub fn hear_store_reply(&mut self, worker: usize, serial: u64, reply: StoreReply) {
        self.drive(worker, |filter, now| {
            filter.on_store_reply(now, serial, reply)
        });
        self.pump(worker);
    }

    /// A stream's commands wait for the event loop to turn, so other events can come first.
    pub fn after_callback(&mut self, worker: usize) {
        let proxy = &mut self.proxies[worker];
        let filter = proxy.filter.as_mut().unwrap();
        let (has_work, period) = (filter.has_work(), filter.tick_period());
        if period.is_none() && proxy.retiring && proxy.open_streams == 0 {
            return self.shut_down(worker);
        }
        if has_work && !std::mem::replace(&mut proxy.woken, true) {
            self.after(0, Step::Wake(worker));
        }
        let planned = self.proxies[worker].tick_period;
        if period.is_some_and(|period| planned.is_none_or(|planned| period < planned)) {
            self.plan_tick(worker, period);
        }
    }

    pub fn pump(&mut self, worker: usize) {
        self.proxies[worker].woken = false;
        while let Some(command) = self.drive(worker, Worker::next_command) {
            self.perform(worker, command);
        }
    }

    fn perform(&mut self, worker: usize, command: Command) {
        match command {
            Command::Call(ticket, callout) => match ticket.purpose {
                Purpose::Forward(stream) => {
                    self.send_upstream(stream as usize, &callout.request.headers, Some(ticket))
                }
                Purpose::Lookup(stream) => self.send_lookup(stream as usize, ticket, callout),
                Purpose::OriginCheck => self.check_origin(worker, ticket),
            },
            Command::CallStore(serial, call) => self.call_store(worker, serial, call),
            Command::Resume(stream, edits) => {
                self.send_upstream(stream as usize, &edits.add.into_iter().collect(), None)
            }
            Command::Reply(stream, response) | Command::LocalReply(stream, response) => {
                self.answer(stream as usize, response)
            }
            Command::Relay(stream, piece) => self.relay(stream as usize, piece),
            Command::SendContinue(_) => panic!("no request has Expect"),
            Command::ResumeResponse(stream) => self.release_response(stream as usize),
        }
    }

    fn take_report(&mut self, report: Report) {
        match report {
            Report::Record(stream, id) => {
                let log = &mut self.history.requests[stream as usize];
                // A request that follows a redirect is first given the redirect's record.
                let is_first = log.admitted_at.is_none();
                log.admitted_at.get_or_insert(self.now);
                if is_first != (self.history.operations[log.operation].hop == Hop::Second) {
                    self.record_ids.insert(log.operation, id);
                }
            }
            Report::Outcome {
                stream, outcome, ..
            } => {
                let log = &mut self.history.requests[stream as usize];
                log.outcome.get_or_insert(outcome.name());
            }
            Report::Count { counter, tally } => {
                let group = if tally.observed {
                    "observed"
                } else {
                    "counter"
                };
                self.coverage.reach(group, counter.name());
                self.history.illegal_transitions +=
                    usize::from(counter == Counter::IllegalTransition);
            }
            Report::Warning(line) => trace!(self, "log: {line}"),
            Report::StoreLatency(_) | Report::MemoryStoreUsedPercent(_) => {}
        }
    }
}
