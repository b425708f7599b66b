//! The Redis store. It finds each key's primary, gathers operations into batches, follows
//! redirects, has replicas confirm writes, and notices when a primary has lost some. A host only
//! carries each [`StoreCall`] to the server that it names.
//!
//! An operation waits in `unrouted` until `discovery` knows its primary, then in that primary's
//! `lane`, and leaves in a `batch` once the lane's `watch` allows. `replies` decides what follows.
//! `shards` keeps the watches up to date, `majority` gives replicas up, and `recovery` acts on a loss.

mod batch;
mod call;
mod canvass;
mod discovery;
mod info;
mod lane;
mod layout;
mod majority;
mod node;
mod options;
mod pending;
mod queue;
mod recovery;
mod replies;
mod script;
mod shards;
mod slots;
mod watch;

use std::collections::{BTreeMap, VecDeque};

pub use call::{
    Destination, Fault, RedisCommand, RedisValue, StoreCall, StoreReply, describe_error,
};
pub use info::{Info, Memory};
pub use layout::{Layout, Shard};
pub use node::{CONFIGURED_NODE, Node};
pub use options::RedisOptions;
pub use script::{Failure, Script, interpret};
pub use slots::{RecordSlots, SLOTS, SlotSet, slot_of};
pub use watch::{Evictions, ShardKeys};

use super::journal::Journal;
use super::{Operation, Output, Store, StoreError, StoreResult};
use crate::config::Topology;
use crate::model::{Callout, Millis};
use batch::Batch;
use canvass::Canvass;
use discovery::{Discovery, Source};
use lane::Lane;
use pending::Pending;
use watch::Poll;

pub struct RedisStore {
    options: RedisOptions,
    discovery: Discovery,
    canvass: Canvass,
    /// With the name of this worker's heartbeat.
    journal: Option<(Journal, String)>,
    /// Like every queue here, bounded by the deadlines of its operations.
    unrouted: VecDeque<Pending>,
    /// Operations that met the wrong server, each with the time when it is routed again.
    resting: VecDeque<(Millis, Pending)>,
    lanes: BTreeMap<Node, Lane>,
    /// Slots that are moving, and so cannot hold a shard's own keys, with when to try them again.
    moving: VecDeque<(Millis, u16)>,
    /// By serial number.
    sent: BTreeMap<u64, SentCall>,
    last_serial: u64,
    last_restore_serial: u64,
    outputs: VecDeque<Output>,
}

struct SentCall {
    node: Node,
    commands: usize,
    errand: Errand,
    sent_at: Millis,
    deadline: Millis,
}

enum Errand {
    /// It asks where the primaries are.
    Query,
    Canvass,
    Poll(Poll),
    Batch(Batch),
}

impl RedisStore {
    pub fn new(options: RedisOptions) -> Self {
        let source = match (&options.sentinel, options.topology) {
            (Some(primary), _) => Source::Sentinel(primary.as_str().into()),
            (None, Some(Topology::Cluster)) => Source::Cluster,
            (None, Some(_)) => Source::Settings,
            (None, None) => Source::SettingsUntilRedirected,
        };
        let mut store = Self {
            discovery: Discovery::new(source, options.timeout, options.addresses),
            canvass: Canvass::default(),
            journal: None,
            options: RedisOptions {
                has_journal: false,
                ..options
            },
            unrouted: VecDeque::new(),
            resting: VecDeque::new(),
            lanes: BTreeMap::new(),
            moving: VecDeque::new(),
            sent: BTreeMap::new(),
            last_serial: 0,
            last_restore_serial: 0,
            outputs: VecDeque::new(),
        };
        store.assign_watches(0);
        store
    }

    pub(super) fn with_journal(mut self, journal: Option<Journal>) -> Self {
        self.options.has_journal = journal.is_some();
        self.journal = journal.map(|mut journal| {
            let worker = format!("worker:{}", hex::encode(journal.new_token().0));
            (journal, worker)
        });
        self
    }

    fn has_operations(&self) -> bool {
        !self.unrouted.is_empty()
            || !self.resting.is_empty()
            || self.lanes.values().any(Lane::has_work)
    }

    fn route(&mut self, now: Millis) {
        while let Some((_, pending)) = self.resting.pop_front_if(|(until, _)| *until <= now) {
            self.unrouted.push_back(pending);
        }
        while !self.discovery.is_awaited(now)
            && let Some(mut pending) = self.unrouted.pop_front()
        {
            pending.asking = false;
            let layout = &self.discovery.layout;
            match layout.primary_of(&self.options.namespace, pending.operation.record) {
                Some(node) => self.lane(node.clone()).queue.push(pending),
                None => {
                    self.discovery.doubt();
                    self.finish(now, pending, Err(StoreError::NotApplied));
                }
            }
        }
    }

    fn lane(&mut self, node: Node) -> &mut Lane {
        let options = &self.options;
        let new = || Lane::new(options.largest_response, options.timeout);
        self.lanes.entry(node).or_insert_with(new)
    }

    /// Gives an operation its one result.
    fn finish(&mut self, now: Millis, pending: Pending, result: StoreResult) {
        let result = result.map_err(|error| match pending.applied {
            true => StoreError::MaybeApplied,
            false => error,
        });
        let ticket = pending.operation.ticket;
        if pending.is_restore {
            self.on_restore_result(now, ticket.serial, result);
            return;
        }
        if let (Some((journal, _)), Ok(answer)) = (&mut self.journal, &result)
            && journal.note(now, &pending.operation, answer)
        {
            self.outputs
                .push_back(Output::Postponed(ticket, pending.operation.deadline));
        }
        self.outputs.push_back(Output::Result(ticket, result));
    }

    fn drop_overdue(&mut self, now: Millis) {
        let is_overdue = |pending: &mut Pending| pending.operation.deadline <= now;
        while let Some(pending) = (self.unrouted.pop_front_if(is_overdue))
            .or_else(|| Some(self.resting.pop_front_if(|(_, next)| is_overdue(next))?.1))
            .or_else(|| {
                self.lanes
                    .values_mut()
                    .find_map(|lane| lane.queue.pop_overdue(now))
            })
        {
            self.finish(now, pending, Err(StoreError::NotApplied));
        }
    }

    fn next_query(&mut self, now: Millis, serial: u64) -> Option<(StoreCall, Errand)> {
        let is_failing = |node: &Node| self.lanes.get(node).is_some_and(|lane| lane.failing);
        let query = self.discovery.next_query(now, serial, is_failing)?;
        Some((query, Errand::Query))
    }

    fn next_batch(
        &mut self,
        now: Millis,
        serial: u64,
        requests: usize,
    ) -> Option<(StoreCall, Errand)> {
        let (options, share) = (&self.options, requests / self.lanes.len().max(1));
        self.lanes.iter_mut().find_map(|(node, lane)| {
            let operations = lane.next_batch(now, serial, share)?;
            let (batch, commands) = Batch::new(
                now,
                operations,
                lane.watch.as_deref(),
                lane.unconfirmed,
                options,
            );
            let call = StoreCall {
                to: Destination::server(node, lane.reconnected_at.unwrap_or_default()),
                commands,
                // A busy worker gives its operations longer.
                timeout: batch.deadline().saturating_sub(now).max(options.timeout),
            };
            Some((call, Errand::Batch(batch)))
        })
    }

    fn next_errand(
        &mut self,
        now: Millis,
        serial: u64,
        requests: usize,
    ) -> Option<(StoreCall, Errand)> {
        if !self.has_operations() && self.journal_size() == 0 {
            return None;
        }
        self.next_query(now, serial).or_else(|| {
            self.release_held(now);
            self.submit_restores(now);
            self.route(now);
            self.drop_overdue(now);
            (self.next_poll(now).or_else(|| self.next_canvass(now)))
                .or_else(|| self.next_batch(now, serial, requests))
        })
    }

    fn log_failure(&mut self, node: &Node, cause: &str) {
        let line = match &*self.options.envoy_cluster {
            "" => format!("a store call to {node} failed with {cause}"),
            name => format!("a store call to cluster {name:?} for {node} failed with {cause}"),
        };
        self.outputs.push_back(Output::Failure(line));
    }
}

impl Store for RedisStore {
    fn submit(&mut self, operation: Operation) {
        if let Some((journal, _)) = &mut self.journal {
            journal.forget_if_released(&operation.command);
        }
        self.unrouted.push_back(operation.into());
    }

    fn next_output(&mut self, _: Millis) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn next_call(&mut self, now: Millis, requests: usize) -> Option<(u64, StoreCall)> {
        let serial = self.last_serial + 1;
        let (call, errand) = self.next_errand(now, serial, requests)?;
        let sent = SentCall {
            node: call.to.node.clone(),
            commands: call.commands.len(),
            errand,
            sent_at: now,
            deadline: now + call.timeout + Callout::GRACE,
        };
        self.last_serial = serial;
        self.sent.insert(serial, sent);
        Some((serial, call))
    }

    fn on_reply(&mut self, now: Millis, serial: u64, reply: StoreReply) {
        let Some(call) = self.sent.remove(&serial) else {
            return;
        };
        let was_sent = !matches!(reply, StoreReply::NotSent(_));
        let refused_login = reply.refused_login();
        let refused_login =
            refused_login.map(|error| format!("a login and {}", describe_error(error)));
        let (node, values) = (&call.node, reply.into_values(call.commands));
        let cause = match call.errand {
            Errand::Query => self.learn_layout(now, serial, node, values),
            Errand::Canvass => self.end_canvass(now, call.sent_at, node, values),
            Errand::Poll(poll) => self.end_poll(now, node, &poll, call.sent_at, values),
            Errand::Batch(batch) => {
                let latency = Output::Latency(now.saturating_sub(call.sent_at));
                self.outputs.extend(was_sent.then_some(latency));
                self.lane(node.clone()).on_call_ended(serial);
                self.end_batch(now, node, batch, values)
            }
        };
        if let Some(cause) = refused_login.or(cause) {
            self.log_failure(node, &cause);
        }
        self.advance_restores();
    }

    fn on_tick(&mut self, now: Millis) {
        self.drop_overdue(now);
        self.drop_overdue_held(now);
        while let Some((&serial, _)) = self.sent.iter().find(|(_, call)| call.deadline <= now) {
            self.on_reply(now, serial, StoreReply::reset_or_timeout());
        }
        if self
            .moving
            .pop_front_if(|(until, _)| *until <= now)
            .is_some()
        {
            self.assign_watches(now);
        }
        if let Some((journal, _)) = &mut self.journal {
            journal.on_tick(now);
        }
        self.advance_restores();
    }

    fn is_idle(&self) -> bool {
        let is_batch = |call: &SentCall| matches!(call.errand, Errand::Batch(_));
        self.outputs.is_empty()
            && !self.has_operations()
            && !self.sent.values().any(is_batch)
            && !self.is_restoring()
    }

    fn journal_size(&self) -> usize {
        self.journal
            .as_ref()
            .map_or(0, |(journal, _)| journal.size())
    }

    fn clear_journal(&mut self) {
        self.journal
            .iter_mut()
            .for_each(|(journal, _)| journal.clear());
    }
}
