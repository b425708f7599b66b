//! Keeps a watch on each primary that the layout names, and makes its polls.
//!
//! Each function that takes a reply returns the cause of a failure, for the log.

use super::batch::Next;
use super::node::Redirect;
use super::watch::{Gate, Poll, Watch};
use super::{
    Destination, Errand, Fault, Lane, Node, RedisStore, RedisValue, Shard, ShardKeys, SlotSet,
    StoreCall,
};
use crate::model::Millis;
use crate::store::{Output, StoreError};

/// How long a slot that was moving is not chosen for a shard's own keys.
const AVOID_FOR: Millis = 60_000;
pub const NOT_A_CLUSTER: &str =
    r#"a redirect; this is a Redis Cluster, so set topology to "cluster""#;

impl RedisStore {
    /// Takes the answer to a query.
    pub(super) fn learn_layout(
        &mut self,
        now: Millis,
        serial: u64,
        from: &Node,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Option<String> {
        let was_contradicted = self.discovery.is_contradicted();
        match self.discovery.on_answer(serial, from, values) {
            Ok(true) => self.assign_watches(now),
            Ok(false) => {}
            Err(Fault(_, cause)) => return Some(cause),
        }
        // As a failure, this would be lost among those of the Sentinels that do not answer.
        if self.discovery.is_contradicted() && !was_contradicted {
            let line = "a Sentinel knows of fewer failovers than another did; it is believed once a majority of the Sentinels agree with it";
            self.outputs.push_back(Output::Notice(line.into()));
        }
        // These followed a redirect to a node that was not known to be a primary, or met a former one.
        let is_stray = |lane: &Lane| lane.watch.is_none() && lane.has_work();
        while let Some((node, _)) = self.lanes.iter().find(|(_, lane)| is_stray(lane)) {
            self.route_again(now, &node.clone());
        }
        let is_called = |node: &Node| self.sent.values().any(|call| call.node == *node);
        self.lanes
            .retain(|node, lane| lane.watch.is_some() || is_called(node));
        None
    }

    /// A watch follows its keys, and so a shard through a failover. All that waits is routed again.
    #[cold]
    pub(super) fn assign_watches(&mut self, now: Millis) {
        while let Some((node, _)) = self.lanes.iter().find(|(_, lane)| lane.has_work()) {
            self.route_again(now, &node.clone());
        }
        let (mut earlier, mut orphaned) = (Vec::new(), SlotSet::default());
        for (node, lane) in &mut self.lanes {
            let is_gone = lane.failing || self.discovery.layout.shard(node).is_none();
            lane.watch
                .iter()
                .filter(|watch| is_gone || watch.may_lack_keys())
                .for_each(|watch| orphaned.add(&watch.slots));
            earlier.extend(lane.watch.take().map(|watch| (node.clone(), watch)));
        }
        let mut moving = SlotSet::default();
        self.moving
            .iter()
            .for_each(|(_, slot)| moving.insert(*slot..=*slot));
        for Shard { primary, slots, .. } in self.discovery.layout.shards.clone() {
            let Some(keys) =
                ShardKeys::new(&self.options.namespace, &slots.clone().without(&moving))
            else {
                continue;
            };
            let known = earlier
                .iter()
                .position(|(_, watch)| watch.keys.slot == keys.slot);
            let (was_at, mut watch) = match known {
                Some(place) => earlier.swap_remove(place),
                None => (primary.clone(), Box::new(Watch::new(keys))),
            };
            if was_at != primary {
                watch.on_moved();
            }
            // Slots come without their keys from a shard that is dead, or not yet restored.
            let gained = slots.clone().without(&watch.slots);
            if known.is_some() && gained.count() > gained.without(&orphaned).count() {
                watch.end_era();
            }
            watch.set_slots(slots, self.journal.as_mut().map(|(journal, _)| journal));
            let lane = self.lane(primary.clone());
            (lane.watch, lane.unconfirmed) = (Some(watch), lane.unconfirmed && was_at == primary);
        }
    }

    fn route_again(&mut self, now: Millis, node: &Node) {
        for pending in self.take_waiting(now, node) {
            self.unrouted.push_back(pending);
        }
    }

    /// A command on a shard's own keys was redirected. False if the settings say that it cannot be.
    pub(super) fn on_own_keys_moved(
        &mut self,
        now: Millis,
        from: &Node,
        redirect: &Redirect,
    ) -> bool {
        if !self.discovery.accept_redirect() {
            return false;
        }
        self.discovery.doubt();
        if redirect.asking && self.moving.iter().all(|(_, slot)| *slot != redirect.slot) {
            self.moving.push_back((now + AVOID_FOR, redirect.slot));
            self.assign_watches(now);
        } else if let Some(watch) = &mut self.lane(from.clone()).watch {
            watch.doubt();
        }
        true
    }

    pub(super) fn next_poll(&mut self, now: Millis) -> Option<(StoreCall, Errand)> {
        let is_watching = self
            .journal
            .as_ref()
            .is_some_and(|(journal, _)| !journal.is_empty());
        self.lanes.iter_mut().find_map(|(node, lane)| {
            let has_work = lane.has_work();
            let is_due = |watch: &&mut Box<Watch>| {
                (has_work || is_watching) && watch.is_poll_due(now, has_work)
            };
            let watch = lane.watch.as_mut().filter(is_due)?;
            let journal = self
                .journal
                .as_mut()
                .map(|(journal, worker)| (journal, worker.as_str()));
            let (poll, commands) = watch.poll(now, &self.options, journal);
            let call = StoreCall {
                to: Destination::server(node, lane.reconnected_at.unwrap_or_default()),
                commands,
                timeout: self.options.timeout,
            };
            Some((call, Errand::Poll(poll)))
        })
    }

    pub(super) fn end_poll(
        &mut self,
        now: Millis,
        from: &Node,
        poll: &Poll,
        sent_at: Millis,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Option<String> {
        let lane = self.lanes.get_mut(from)?;
        let watch = lane.watch.as_mut()?;
        if !watch.accept(now, poll) {
            return None;
        }
        if let Some(redirect) = values.iter().find_map(|values| poll.redirect(from, values)) {
            let is_followed = self.on_own_keys_moved(now, from, &redirect);
            return (!is_followed).then(|| self.fail_waiting(now, from, NOT_A_CLUSTER));
        }
        // A busy worker reads replies too late. What waits has its own deadline, which allows for that.
        if now >= sent_at + self.options.timeout / 2
            && let Err(Fault(StoreError::MaybeApplied, cause)) = values
        {
            self.doubt_server(now, from);
            return Some(cause);
        }
        let journal = self.journal.as_mut().map(|(journal, _)| journal);
        let polled = values.map_err(|Fault(_, cause)| cause.into());
        let has_lost = match polled
            .and_then(|values| watch.on_poll(now, poll, &values, &self.options, journal))
        {
            Ok(has_lost) => has_lost,
            Err(cause) => return Some(self.fail_waiting(now, from, &cause)),
        };
        watch.has_counted_loss |= has_lost && watch.restore.is_some();
        lane.failing = watch.gate(now) == Gate::Replica;
        lane.unconfirmed &= watch.quorum(&self.options) > 0;
        if lane.failing {
            lane.reconnect(now);
            self.discovery.doubt();
        }
        if has_lost {
            self.report_loss(from);
        }
        self.count_votes(now);
        None
    }

    fn doubt_server(&mut self, now: Millis, node: &Node) {
        let lane = self.lane(node.clone());
        lane.failing = true;
        lane.reconnect(now);
        lane.watch
            .iter_mut()
            .for_each(|watch| watch.on_poll_failed(now));
        self.discovery.doubt();
    }

    /// A poll has failed, so the operations that wait for one are not sent. Returns the cause.
    fn fail_waiting(&mut self, now: Millis, node: &Node, cause: &str) -> String {
        self.doubt_server(now, node);
        for pending in self.take_waiting(now, node) {
            self.advance(now, node, pending, Next::Reroute(Fault::not_applied(cause)));
        }
        cause.into()
    }
}
