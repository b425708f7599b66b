//! A live proxy strands no key: a claim that nothing was sent on is taken back, however busy the
//! proxy was and whatever became of the claim's reply.

use idempotency_core::model::State;

use crate::coverage::Coverage;
use crate::history::History;

pub fn check(history: &History, coverage: &mut Coverage) -> Result<(), String> {
    for (request, log) in history.requests.iter().enumerate() {
        let worker = &history.workers[log.worker];
        let last = history.writes.iter().rfind(|write| {
            write.request == request
                && !matches!(write.state, State::Completed | State::NotKept if write.takes_key)
        });
        let Some(last) = last.filter(|_| log.sent.is_empty() && worker.crashed_at.is_none()) else {
            continue;
        };
        if last.state != State::Running {
            let was_busy = worker.time_frozen(log.arrived_at, last.at) > 0;
            let by = if was_busy { "a busy" } else { "an idle" };
            coverage.reach("claim taken back by this proxy", by);
            continue;
        }
        // Somebody else changed the record first, or the claim came after its own withdrawal.
        let was_replaced = history
            .interventions_on(log.operation)
            .any(|action| action.at >= last.at)
            || history.writes.iter().any(|write| {
                write.at >= last.at
                    && write.request != request
                    && history.requests[write.request].operation == log.operation
            });
        let expired_at = last.at + worker.settings.lease + history.scenario.ttl;
        let gave_up = log.calls.iter().any(|call| call.faulted)
            || worker.time_frozen(log.arrived_at, expired_at) > 0;
        let has_expired = gave_up && expired_at <= history.ended_at;
        let came_late = history.writes.iter().any(|write| {
            write.outlived_record
                && (log.arrived_at..=last.at).contains(&write.at)
                && history.requests[write.request].operation == log.operation
        });
        if !was_replaced && !has_expired && !came_late {
            return Err(format!(
                "request {request} was never sent, yet its live proxy left the claim standing"
            ));
        }
    }
    Ok(())
}
