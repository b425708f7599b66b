//! The Redis store. The filter chooses each server, and the bridge or the native host connects to
//! it. A batch has a connection to itself, on which `WAIT` can confirm it.

mod batch;
mod finder;
mod lane;
mod outbound;
mod replies;
mod slots;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

pub use batch::BARRIER;
pub use outbound::{COMMANDS_HEADER, Destination, NODE_HEADER, UNREACHED_STATUS, password};
pub use slots::SEED;

use super::queue::{self, Limits};
use super::{Operation, Output, Store, StoreError};
use crate::config::{Config, ConfigError, Environment, RedisSettings, Topology};
use crate::model::{Callout, Millis, Reply};
use batch::{Batch, Pending, Quorum};
use finder::{Finder, Question, Source};
use lane::Lane;
use outbound::{Envelope, Login, Outbound};
use slots::Node;

const MAX_COMMANDS: usize = 128;

pub struct Direct {
    /// Empty on the native module.
    cluster: Arc<str>,
    /// The settings do not say, so a redirect will.
    may_be_cluster: bool,
    namespace: String,
    timeout: Millis,
    limits: Limits,
    login: Login,
    quorum: Option<Quorum>,
    finder: Finder,
    /// Like every queue here, bounded by the deadlines of its operations.
    unrouted: VecDeque<Pending>,
    /// Each until it is routed again.
    resting: VecDeque<(Millis, Pending)>,
    lanes: BTreeMap<Node, Lane>,
    calls: BTreeMap<u64, Call>,
    last_serial: u64,
    outputs: VecDeque<Output>,
}

struct Call {
    envelope: Envelope,
    purpose: Purpose,
    sent_at: Millis,
    deadline: Millis,
}

enum Purpose {
    Find(Question),
    /// With its number in the lane's pacing.
    Run(Batch, u64),
}

impl Direct {
    pub fn new(
        config: &Config,
        redis: &RedisSettings,
        environment: Environment,
    ) -> Result<Self, ConfigError> {
        // The native host logs in by itself, once for each connection.
        let login_of = |username, variable, path| match redis.url {
            Some(_) => Ok(Login::default()),
            None => Login::new(username, variable, path, environment),
        };
        let path = "store.redis.password_env";
        let login = login_of(&redis.username, &redis.password_env, path)?;
        let source = match (&redis.sentinel, redis.topology) {
            (Some(it), _) => {
                let path = "store.redis.sentinel.password_env";
                Some(Source::Sentinel {
                    primary: it.primary.0.clone(),
                    login: login_of(&it.username, &it.password_env, path)?,
                })
            }
            (None, Some(Topology::Cluster)) => Some(Source::Cluster {
                login: login.clone(),
            }),
            (None, _) => None,
        };
        let quorum = Quorum {
            replicas: redis.replicas(),
            // Never 0, with which WAIT has no end.
            patience: config.store_timeout.div_ceil(2),
        };
        Ok(Self {
            cluster: redis.cluster().into(),
            may_be_cluster: redis.topology.is_none() && redis.sentinel.is_none(),
            namespace: config.namespace.clone(),
            timeout: config.store_timeout,
            limits: Limits::new(config, MAX_COMMANDS),
            login,
            quorum: (quorum.replicas > 0).then_some(quorum),
            finder: Finder::new(source, config.store_timeout),
            unrouted: VecDeque::new(),
            resting: VecDeque::new(),
            lanes: BTreeMap::new(),
            calls: BTreeMap::new(),
            last_serial: 0,
            outputs: VecDeque::new(),
        })
    }

    fn has_unrouted(&self) -> bool {
        !self.unrouted.is_empty() || !self.resting.is_empty()
    }

    fn route(&mut self, now: Millis) {
        while let Some((_, pending)) = self.resting.pop_front_if(|it| it.0 <= now) {
            self.unrouted.push_back(pending);
        }
        while !self.finder.holds(now)
            && let Some(mut pending) = self.unrouted.pop_front()
        {
            pending.asking = false;
            match self
                .finder
                .layout
                .primary_of(&self.namespace, pending.operation.record)
            {
                Some(node) => self.lane(node.clone()).queue.push(pending),
                None => {
                    self.finder.doubt();
                    self.outputs.push_back(pending.fail(StoreError::NotApplied));
                }
            }
        }
    }

    fn lane(&mut self, node: Node) -> &mut Lane {
        let lane = self.lanes.entry(node);
        lane.or_insert_with(|| Lane::new(self.limits, self.timeout))
    }

    fn drop_overdue(&mut self, now: Millis) {
        let is_overdue = |it: &mut Pending| it.operation.deadline <= now;
        while let Some(pending) = self.unrouted.pop_front_if(is_overdue) {
            self.outputs.push_back(pending.fail(StoreError::NotApplied));
        }
        for lane in self.lanes.values_mut() {
            while let Some(pending) = lane.queue.pop_overdue(now) {
                self.outputs.push_back(pending.fail(StoreError::NotApplied));
            }
        }
    }

    fn next_question(&mut self, now: Millis) -> Option<(Outbound, Purpose, Millis)> {
        if !self.has_unrouted() {
            return None;
        }
        let is_failing = |node: &Node| self.lanes.get(node).is_some_and(|it| it.failing);
        let (outbound, question) = self.finder.ask(now, is_failing)?;
        Some((outbound, Purpose::Find(question), self.timeout))
    }

    fn next_batch(&mut self, now: Millis, requests: usize) -> Option<(Outbound, Purpose, Millis)> {
        self.route(now);
        self.drop_overdue(now);
        let share = requests / self.lanes.len().max(1);
        self.lanes.iter_mut().find_map(|(node, lane)| {
            let (batch, bytes, number) = lane.next_batch(now, share, self.quorum)?;
            let generation = lane.reconnected_at.unwrap_or_default();
            let mut outbound = Outbound::new(node.clone(), generation, &self.login);
            outbound.reserve(bytes);
            batch.write(&self.namespace, &mut outbound);
            let timeout = queue::timeout(&batch.operations, now, self.timeout);
            Some((outbound, Purpose::Run(batch, number), timeout))
        })
    }
}

impl Store for Direct {
    fn submit(&mut self, operation: Operation) {
        self.unrouted.push_back(operation.into());
    }

    fn next_output(&mut self, _: Millis) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn next_call(&mut self, now: Millis, requests: usize) -> Option<(u64, Callout)> {
        let question = self.next_question(now);
        let (outbound, purpose, timeout) = question.or_else(|| self.next_batch(now, requests))?;
        let (request, envelope) = outbound.finish();
        let call = Call {
            envelope,
            purpose,
            sent_at: now,
            deadline: now + timeout + Callout::GRACE,
        };
        self.last_serial += 1;
        self.calls.insert(self.last_serial, call);
        let cluster = Arc::clone(&self.cluster);
        Some((
            self.last_serial,
            Callout {
                cluster,
                request,
                timeout,
            },
        ))
    }

    fn on_reply(&mut self, now: Millis, serial: u64, reply: Reply) {
        let Some(Call {
            envelope,
            purpose,
            sent_at,
            ..
        }) = self.calls.remove(&serial)
        else {
            return;
        };
        let (replies, refused_login) = match envelope.open(&reply) {
            Ok((replies, refused_login)) => (Ok(replies), refused_login),
            Err(fault) => (Err(fault), None),
        };
        let node = &envelope.node;
        let cause = match purpose {
            Purpose::Find(question) => self.learn(question, replies),
            Purpose::Run(batch, number) => {
                if !matches!(reply, Reply::NotSent(_)) {
                    self.outputs
                        .push_back(Output::Latency(now.saturating_sub(sent_at)));
                }
                self.lane(node.clone()).pacing.on_ended(number);
                self.settle(now, node, batch, replies)
            }
        };
        if let Some(cause) = refused_login.or(cause) {
            let line = match &*self.cluster {
                "" => format!("a store call to {node} failed with {cause}"),
                name => format!("a store call to cluster {name:?} for {node} failed with {cause}"),
            };
            self.outputs.push_back(Output::Failure(line));
        }
    }

    fn on_tick(&mut self, now: Millis) {
        self.drop_overdue(now);
        while let Some((&serial, _)) = self.calls.iter().find(|call| call.1.deadline <= now) {
            self.on_reply(now, serial, Reply::Broken);
        }
    }

    fn is_idle(&self) -> bool {
        let has_queued = self.lanes.values().any(|lane| !lane.queue.is_empty());
        self.outputs.is_empty() && self.calls.is_empty() && !self.has_unrouted() && !has_queued
    }
}
