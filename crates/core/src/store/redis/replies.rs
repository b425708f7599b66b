//! What follows from a call's reply: results, redirects, repeats and a new layout.
//!
//! Each function here returns the cause of a failure, for the log.

use super::batch::{Batch, Next, Pending, Proof};
use super::{Fault, Node, RedisStore, RedisValue};
use crate::model::Millis;
use crate::store::{Output, StoreError};

/// The most that one operation is sent, redirects and repeats included.
const MAX_TRIES: u8 = 6;
/// How long an operation that met the wrong server waits for news of the right one.
const REST: Millis = 100;

impl RedisStore {
    /// Takes the answer to a query, and routes the waiting operations again if a primary has moved.
    pub(super) fn learn_layout(
        &mut self,
        serial: u64,
        from: &Node,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Option<String> {
        let has_changed = match self.discovery.on_answer(serial, from, values) {
            Ok(has_changed) => has_changed,
            Err(Fault(_, cause)) => return Some(cause),
        };
        if has_changed {
            for lane in self.lanes.values_mut() {
                self.unrouted.extend(lane.queue.take(usize::MAX));
            }
        }
        let is_called = |node: &Node| self.sent.values().any(|call| call.node == *node);
        self.lanes.retain(|node, lane| {
            !lane.queue.is_empty() || is_called(node) || self.discovery.layout.has_primary(node)
        });
        None
    }

    pub(super) fn end_batch(
        &mut self,
        now: Millis,
        from: &Node,
        batch: Batch,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Option<String> {
        let (proof, steps) = match values {
            Ok(values) => batch.read(from, values),
            Err(fault) => {
                let next = |pending| match fault.0 {
                    StoreError::NotApplied => (pending, Next::Reroute(fault.clone())),
                    StoreError::MaybeApplied => (pending, Next::Fail(fault.clone())),
                };
                let steps = batch.operations.into_iter().map(next).collect();
                (Proof::Unneeded, steps)
            }
        };
        let mut cause = None;
        for (pending, next) in steps {
            cause = self.advance(now, from, pending, next).or(cause);
        }
        let lane = self.lane(from.clone());
        lane.failing = cause.is_some();
        match proof {
            Proof::Lacking(_) => lane.unconfirmed = true,
            Proof::Everything => lane.unconfirmed = false,
            Proof::OwnWrites | Proof::Unneeded => {}
        }
        // Late failures from a former primary say nothing against the layout.
        if cause.is_some() && self.discovery.layout.has_primary(from) {
            self.discovery.doubt();
        }
        cause
    }

    fn advance(
        &mut self,
        now: Millis,
        from: &Node,
        mut pending: Pending,
        next: Next,
    ) -> Option<String> {
        pending.tries += 1;
        let may_follow = matches!(next, Next::Follow(_)) && self.discovery.accept_redirect();
        let Fault(error, cause) = match next {
            Next::Report(answer) => {
                self.outputs
                    .push_back(Output::Result(pending.operation.ticket, Ok(answer)));
                return None;
            }
            Next::Fail(fault) => fault,
            Next::Follow(_) if !may_follow => Fault::not_applied(
                r#"a redirect; this is a Redis Cluster, so set topology to "cluster""#,
            ),
            Next::Repeat | Next::Follow(_) if pending.tries >= MAX_TRIES => {
                Fault::not_applied("too many redirects or repeats")
            }
            Next::Repeat => {
                self.lane(from.clone()).queue.push(pending);
                return None;
            }
            Next::Follow(redirect) => {
                if !redirect.asking {
                    self.discovery.doubt();
                }
                pending.asking = redirect.asking;
                self.lane(redirect.to).queue.push(pending);
                return None;
            }
            Next::Reroute(fault) => {
                self.lane(from.clone()).reconnect(now);
                // Near its deadline it fails now, as not applied. A timeout would leave that in
                // doubt.
                let rest = REST.min(self.options.timeout / 10);
                let has_time = now + 2 * rest < pending.operation.deadline;
                if has_time && !std::mem::replace(&mut pending.rested, true) {
                    self.resting.push_back((now + rest, pending));
                    return Some(fault.1);
                }
                fault
            }
        };
        self.outputs.push_back(pending.fail(error));
        Some(cause)
    }
}
