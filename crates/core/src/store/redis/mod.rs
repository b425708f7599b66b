//! The Redis store. It finds each key's primary, gathers operations into batches, follows
//! redirects, and has replicas confirm writes. A host only carries each [`StoreCall`] to the server
//! that it names.
//!
//! An operation waits in `unrouted` until `discovery` knows its primary, then in that primary's
//! `lane`, and leaves in a `batch`. `replies` decides what follows.

mod batch;
mod call;
mod discovery;
mod lane;
mod layout;
mod node;
mod queue;
mod replies;
mod script;

use std::collections::{BTreeMap, VecDeque};

pub use call::{
    Destination, Fault, RedisCommand, RedisValue, StoreCall, StoreReply, describe_error,
};
pub use layout::{Layout, SLOTS};
pub use node::{CONFIGURED_NODE, Node};
pub use script::{Failure, Script, interpret};

use super::{Operation, Output, Store, StoreError};
use crate::config::{Config, RedisSettings, Topology};
use crate::model::{Callout, Millis};
use batch::{Batch, Pending, Quorum};
use discovery::{Discovery, Source};
use lane::Lane;

/// What a [`RedisStore`] needs to know of the settings.
pub struct RedisOptions {
    pub namespace: String,
    /// With neither this nor `sentinel`, a redirect shows that the server is one of a cluster.
    pub topology: Option<Topology>,
    /// The name under which Sentinels monitor the primary.
    pub sentinel: Option<String>,
    pub replicas: u8,
    pub timeout: Millis,
    pub largest_response: usize,
    /// For the log: the Envoy cluster that calls go through. Empty if there is none.
    pub envoy_cluster: String,
}

impl RedisOptions {
    pub fn of(config: &Config, redis: &RedisSettings) -> Self {
        let sentinel = redis.sentinel.as_ref();
        Self {
            namespace: config.namespace.clone(),
            topology: redis.topology,
            sentinel: sentinel.map(|sentinel| sentinel.primary.0.clone()),
            replicas: redis.replicas(),
            timeout: config.store_timeout,
            largest_response: config.largest_response(),
            envoy_cluster: redis.cluster().into(),
        }
    }
}

pub struct RedisStore {
    options: RedisOptions,
    discovery: Discovery,
    /// Like every queue here, bounded by the deadlines of its operations.
    unrouted: VecDeque<Pending>,
    /// Operations that met the wrong server, each with the time when it is routed again.
    resting: VecDeque<(Millis, Pending)>,
    lanes: BTreeMap<Node, Lane>,
    /// By serial number.
    sent: BTreeMap<u64, SentCall>,
    last_serial: u64,
    outputs: VecDeque<Output>,
}

struct SentCall {
    node: Node,
    commands: usize,
    /// `None` if the call asks where the primaries are.
    batch: Option<Batch>,
    sent_at: Millis,
    deadline: Millis,
}

impl RedisStore {
    pub fn new(options: RedisOptions) -> Self {
        let source = match (&options.sentinel, options.topology) {
            (Some(primary), _) => Source::Sentinel(primary.as_str().into()),
            (None, Some(Topology::Cluster)) => Source::Cluster,
            (None, Some(_)) => Source::Settings,
            (None, None) => Source::SettingsUntilRedirected,
        };
        Self {
            discovery: Discovery::new(source, options.timeout),
            options,
            unrouted: VecDeque::new(),
            resting: VecDeque::new(),
            lanes: BTreeMap::new(),
            sent: BTreeMap::new(),
            last_serial: 0,
            outputs: VecDeque::new(),
        }
    }

    fn has_unrouted(&self) -> bool {
        !self.unrouted.is_empty() || !self.resting.is_empty()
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
                    self.outputs.push_back(pending.fail(StoreError::NotApplied));
                }
            }
        }
    }

    fn lane(&mut self, node: Node) -> &mut Lane {
        let options = &self.options;
        let new = || Lane::new(options.largest_response, options.timeout);
        self.lanes.entry(node).or_insert_with(new)
    }

    fn drop_overdue(&mut self, now: Millis) {
        let is_overdue = |pending: &mut Pending| pending.operation.deadline <= now;
        while let Some(pending) = self.unrouted.pop_front_if(is_overdue) {
            self.outputs.push_back(pending.fail(StoreError::NotApplied));
        }
        while let Some((_, pending)) = self.resting.pop_front_if(|(_, next)| is_overdue(next)) {
            self.outputs.push_back(pending.fail(StoreError::NotApplied));
        }
        for lane in self.lanes.values_mut() {
            while let Some(pending) = lane.queue.pop_overdue(now) {
                self.outputs.push_back(pending.fail(StoreError::NotApplied));
            }
        }
    }

    fn next_query(&mut self, now: Millis, serial: u64) -> Option<StoreCall> {
        if !self.has_unrouted() {
            return None;
        }
        let is_failing = |node: &Node| self.lanes.get(node).is_some_and(|lane| lane.failing);
        self.discovery.next_query(now, serial, is_failing)
    }

    fn next_batch(
        &mut self,
        now: Millis,
        serial: u64,
        requests: usize,
    ) -> Option<(StoreCall, Batch)> {
        self.route(now);
        self.drop_overdue(now);
        let (options, share) = (&self.options, requests / self.lanes.len().max(1));
        let quorum = (options.replicas > 0).then_some(Quorum {
            replicas: options.replicas,
            // Never 0, which would make WAIT block for ever.
            patience: options.timeout.div_ceil(2),
        });
        self.lanes.iter_mut().find_map(|(node, lane)| {
            let batch = lane.next_batch(now, serial, share, quorum)?;
            let call = StoreCall {
                to: Destination {
                    node: node.clone(),
                    generation: lane.reconnected_at.unwrap_or_default(),
                },
                commands: batch.commands(&options.namespace),
                // A busy worker gives its operations longer.
                timeout: batch.deadline().saturating_sub(now).max(options.timeout),
            };
            Some((call, batch))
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
        self.unrouted.push_back(operation.into());
    }

    fn next_output(&mut self, _: Millis) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn next_call(&mut self, now: Millis, requests: usize) -> Option<(u64, StoreCall)> {
        let serial = self.last_serial + 1;
        let (call, batch) = match self.next_query(now, serial) {
            Some(query) => (query, None),
            None => {
                let (call, batch) = self.next_batch(now, serial, requests)?;
                (call, Some(batch))
            }
        };
        let sent = SentCall {
            node: call.to.node.clone(),
            commands: call.commands.len(),
            batch,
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
        let values = reply.into_values(call.commands);
        let cause = match call.batch {
            None => self.learn_layout(serial, &call.node, values),
            Some(batch) => {
                let latency = Output::Latency(now.saturating_sub(call.sent_at));
                self.outputs.extend(was_sent.then_some(latency));
                self.lane(call.node.clone()).on_call_ended(serial);
                self.end_batch(now, &call.node, batch, values)
            }
        };
        if let Some(cause) = refused_login.or(cause) {
            self.log_failure(&call.node, &cause);
        }
    }

    fn on_tick(&mut self, now: Millis) {
        self.drop_overdue(now);
        while let Some((&serial, _)) = self.sent.iter().find(|(_, call)| call.deadline <= now) {
            self.on_reply(now, serial, StoreReply::reset_or_timeout());
        }
    }

    fn is_idle(&self) -> bool {
        let has_queued = self.lanes.values().any(|lane| !lane.queue.is_empty());
        self.outputs.is_empty() && self.sent.is_empty() && !self.has_unrouted() && !has_queued
    }
}
