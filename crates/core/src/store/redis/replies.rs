//! What follows from a batch's reply: results, redirects and repeats.
//!
//! Each function here returns the cause of a failure, for the log.

use super::batch::{Batch, Next, Outcome, Proof};
use super::pending::Pending;
use super::shards::NOT_A_CLUSTER;
use super::{Fault, Node, RedisStore, RedisValue};
use crate::model::Millis;
use crate::store::StoreError;

/// The most that one operation is sent, redirects and repeats included.
const MAX_TRIES: u8 = 10;
/// How long an operation that met the wrong server waits for news of the right one.
const REST: Millis = 100;

impl RedisStore {
    pub(super) fn end_batch(
        &mut self,
        now: Millis,
        from: &Node,
        batch: Batch,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Option<String> {
        let (quorum, mut watch) = (batch.quorum, self.lane(from.clone()).watch.as_deref_mut());
        let Outcome {
            proof,
            steps,
            redirect,
        } = match values {
            Ok(values) => batch.read(now, from, watch.as_deref_mut(), values),
            Err(fault) => {
                let next = |pending| match fault.0 {
                    StoreError::NotApplied => (pending, Next::Reroute(fault.clone())),
                    StoreError::MaybeApplied => (pending, Next::Fail(fault.clone())),
                };
                let steps = batch.operations.into_iter().map(next).collect();
                Outcome {
                    proof: Proof::Unneeded,
                    steps,
                    redirect: None,
                }
            }
        };
        if let (Some(watch), Some(quorum), Proof::Everything | Proof::OwnWrites) =
            (watch, quorum, &proof)
        {
            watch.replicas.on_confirmed(now, quorum.replicas);
        }
        let mut cause = None;
        for (pending, next) in steps {
            cause = self.advance(now, from, pending, next).or(cause);
        }
        let may_have_moved = self.options.is_behind_one_address() && self.options.addresses <= 1;
        let lane = self.lane(from.clone());
        lane.failing = cause.is_some();
        match proof {
            Proof::Lacking(_) => {
                lane.unconfirmed = true;
                // A replica may be silent because it is the primary now.
                if may_have_moved {
                    lane.reconnect(now);
                }
            }
            Proof::Everything => lane.unconfirmed = false,
            Proof::OwnWrites | Proof::Unneeded => {}
        }
        if let Some(redirect) = redirect {
            self.on_own_keys_moved(now, from, &redirect);
        }
        // Late failures from a former primary say nothing against the layout.
        if cause.is_some() && self.discovery.layout.shard(from).is_some() {
            self.discovery.doubt();
        }
        cause
    }

    pub(super) fn advance(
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
                self.finish(now, pending, Ok(answer));
                return None;
            }
            Next::Fail(fault) => fault,
            Next::Follow(_) if !may_follow => Fault::not_applied(NOT_A_CLUSTER),
            Next::Repeat | Next::Follow(_) | Next::Hold if pending.tries >= MAX_TRIES => {
                Fault::not_applied("too many redirects or repeats")
            }
            Next::Repeat => {
                self.lane(from.clone()).queue.push(pending);
                return None;
            }
            Next::Hold => {
                self.hold(now, from, pending);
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
                let lane = self.lane(from.clone());
                lane.reconnect(now);
                lane.watch.iter_mut().for_each(|watch| watch.doubt());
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
        self.finish(now, pending, Err(error));
        Some(cause)
    }
}
