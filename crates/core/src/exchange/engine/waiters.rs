//! Of the requests for one record, only the leader asks the store or the service. This gives its
//! answer to those that wait behind it.

use super::Engine;
use crate::exchange::capacity::ReplayBody;
use crate::exchange::operation::OpenedResult;
use crate::exchange::protocol::{Input, Phase};
use crate::model::{Millis, Reply, StreamId};
use crate::store::{Answer, NEVER, StoreResult};

impl Engine {
    /// `None` is a timeout.
    pub(super) fn on_claim_result(
        &mut self,
        now: Millis,
        leader: StreamId,
        result: Option<StoreResult>,
    ) {
        let Some(exchange) = self.exchanges.get(&leader) else {
            return;
        };
        let Phase::Claiming(claim) = &exchange.phase else {
            return;
        };
        let Some(awaited) = claim.awaited else { return };
        let (caller, scheduler) = (exchange.request.caller, &mut self.scheduler);
        if let Some(Ok(Answer::Found { value, .. })) = &result {
            scheduler.shared.budget.note_fetched(caller, value.len());
        }
        let result = awaited.open(&scheduler.shared, now, result);
        let failed = matches!(
            result,
            OpenedResult::Failed(_) | OpenedResult::WorkerTooBusy
        );
        // An answer may be out of date for a request that came after it was asked for. A failure
        // holds for all.
        let came_before = if failed {
            u64::MAX
        } else {
            awaited.ticket.serial
        };
        let waiters = scheduler.key_queues.waiters(&claim.id, came_before);
        // If the leader's write was applied, the waiters are shown the record that it wrote.
        let written = (matches!(result, OpenedResult::Written) && !waiters.is_empty())
            .then(|| OpenedResult::Record(claim.written().clone(), Some(NEVER)));
        // A replay that has to queue needs memory for its body.
        if let OpenedResult::Record(record, _) = &result
            && let Some(response) = &record.response
            && (!waiters.is_empty() || !scheduler.replay_queue.can_skip(ReplayBody::of(response)))
        {
            self.memory_for_response(now, caller, response.body.len());
        }
        self.step_with_spare(now, leader, Input::OwnResult(&result));
        // The leader is trying again, so the waiters need not fail yet.
        if failed && matches!(self.phase(leader), Some(Phase::Claiming(_))) {
            return;
        }
        let result = written.as_ref().unwrap_or(&result);
        for waiter in waiters {
            self.step(now, waiter, Input::LeadersResult(result));
        }
    }

    pub(super) fn on_lookup_reply(&mut self, now: Millis, leader: StreamId, reply: Reply) {
        let granted = self.memory_for_reply(now, leader, &reply);
        self.step_with(now, leader, Input::LookupReply(reply), granted);
        if let Some(Phase::Claiming(claim)) = self.phase(leader)
            && let Some(lookup) = claim.past_lookup
        {
            for waiter in self.scheduler.key_queues.waiters(&claim.id, u64::MAX) {
                self.step(now, waiter, Input::LeadersLookup(lookup));
            }
        }
    }
}
