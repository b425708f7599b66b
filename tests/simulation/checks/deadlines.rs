//! Every request gets one answer, and no step on the way takes longer than its setting allows.

use idempotency_core::model::{Callout, Millis, TICK};

use crate::coverage::Coverage;
use crate::history::{CallKind, CallLog, History, Hop, RequestLog, WorkerLog};
use crate::scenario::{
    BODY_TIMEOUT, FORWARD_TIMEOUT, LOOKUP_TIMEOUT, MAX_WAIT, ROOMY_BUDGET, TICK_JITTER, Writes,
};

/// A late timer, and rounding between clocks.
const SLACK: Millis = TICK + TICK_JITTER + 3;
/// A contested claim may take this many store calls after any wait.
const MAX_CLAIM_CALLS: usize = 8;
/// A busy worker repeats a call this often.
const MAX_REPEATS: usize = 2;
/// A lookup, and the write of its answer.
const LOOKUP_CALLS: usize = 2;
/// A contested reservation may take this many reads and markers. Its own writes come on top.
const MAX_RESERVING_CALLS: usize = 8;
/// The longest pause before a resend.
const RESEND_PAUSE: Millis = 60;
const MAX_QUEUE_WAIT: Millis = 5000;

pub fn check(history: &History, coverage: &mut Coverage) -> Result<(), String> {
    for (request, log) in history.requests.iter().enumerate() {
        if log.admitted_at > log.body_ended_at {
            coverage.reach("client", "waits to be admitted");
        }
        check_request(history, log)
            .map_err(|objection| format!("request {request} {objection}"))?;
    }
    Ok(())
}

fn check_request(history: &History, request: &RequestLog) -> Result<(), String> {
    if request.answers > 1 {
        return Err("was answered more than once".into());
    }
    let closed_at = request.closed_at.ok_or("was never answered")?;
    if history.operations[request.operation].observed {
        return match request.was_held {
            true => Err("was held in observe mode".into()),
            false => Ok(()),
        };
    }
    let worker = &history.workers[request.worker];
    let mut timeline = Timeline {
        worker,
        due: request.arrived_at + worker.true_span(BODY_TIMEOUT),
    };
    timeline.expect(
        request.body_ended_at.unwrap_or(closed_at),
        "the end of its body_timeout",
    )?;
    let Some(body_ended_at) = request.body_ended_at else {
        return Ok(());
    };

    let sent_at = request.sent.first().map(|sent| sent.at);
    let decided_at = sent_at.unwrap_or(closed_at).min(closed_at);
    let admitted_at = request.admitted_at.unwrap_or(closed_at);
    let may_queue = history.scenario.crowded || worker.settings.budget < ROOMY_BUDGET;
    timeline.due = body_ended_at + worker.true_span(if may_queue { MAX_QUEUE_WAIT } else { 0 });
    timeline.expect(admitted_at, "its turn to claim")?;

    let awaited = request
        .calls
        .iter()
        .filter(|call| !matches!(call.kind, CallKind::Background | CallKind::Renewal))
        .filter(|call| call.issued_at <= closed_at);
    let is_last_write = |call: &&CallLog| call.kind == CallKind::LastWrite;
    let wait = if worker.settings.waits {
        worker.true_span(MAX_WAIT)
    } else if has_company(history, request, admitted_at) {
        let patience = worker.patience(admitted_at, admitted_at);
        match worker.settings.writes {
            Writes::Lookups => 4 * patience + worker.true_span(LOOKUP_TIMEOUT + Callout::GRACE),
            _ => 3 * patience,
        }
    } else {
        0
    };
    timeline.due = admitted_at + wait;
    let claim_calls = awaited
        .clone()
        .filter(|call| !is_last_write(call) && call.issued_at <= decided_at);
    let records = 1 + usize::from(history.operations[request.operation].hop == Hop::Second);
    let reserving = usize::from(history.scenario.random_keys) * MAX_RESERVING_CALLS;
    let most = records * MAX_CLAIM_CALLS + MAX_REPEATS + LOOKUP_CALLS + reserving;
    timeline.follow(claim_calls, most)?;
    if sent_at.is_none() && reserving > 0 {
        // It gives its record back before it is refused.
        timeline.follow(awaited.clone().filter(is_last_write), 1)?;
    }
    timeline.expect(decided_at, "the outcome of its claim")?;
    let Some(last_sent) = request.sent.last() else {
        return Ok(());
    };
    let sent_at = last_sent.at;

    let backstop = sent_at + worker.true_span(FORWARD_TIMEOUT + Callout::GRACE);
    let news_at = request.news.map_or(closed_at, |news| news.0);
    timeline.due = if worker.settings.inline {
        news_at
    } else {
        news_at.min(backstop)
    };
    if last_sent.may_be_resent {
        timeline.due += worker.true_span(RESEND_PAUSE);
    }
    let mut checks = worker.origin_checks.iter();
    if checks.any(|check| check.0 <= closed_at) {
        timeline.due += worker.patience(sent_at, closed_at) + SLACK;
    }
    // A second write follows if the store had no room for the first.
    timeline.follow(awaited.filter(is_last_write), 2)?;
    timeline.expect(closed_at, "its response")
}

/// Whether another request for its key was on its worker, and may have been calling for both.
fn has_company(history: &History, request: &RequestLog, at: Millis) -> bool {
    history
        .requests_beside(request.operation)
        .any(|(_, other)| {
            !std::ptr::eq(other, request)
                && other.worker == request.worker
                && other.arrived_at <= at
        })
}

struct Timeline<'a> {
    worker: &'a WorkerLog,
    /// When the request's next step must come, time spent frozen aside.
    due: Millis,
}

impl Timeline<'_> {
    fn expect(&self, at: Millis, what: &str) -> Result<(), String> {
        let late = at.saturating_sub(self.due) - self.worker.time_frozen(self.due, at);
        match late > SLACK {
            true => Err(format!("waited {late} ms too long for {what}")),
            false => Ok(()),
        }
    }

    /// Each call buys time until its reply or `store_timeout`. One that hangs must be the last,
    /// unless the worker was too busy to hear it.
    fn follow<'c>(
        &mut self,
        calls: impl Iterator<Item = &'c CallLog>,
        most: usize,
    ) -> Result<(), String> {
        let (start, mut extra_calls, mut hung) = (self.due, 0, false);
        for call in calls {
            self.expect(call.issued_at, "a store call to be made")?;
            // A claim need not wait for the reservation that goes beside it.
            let is_beside = call.kind == CallKind::Reservation;
            extra_calls += usize::from(call.issued_at > start && !is_beside);
            if hung || extra_calls > most {
                return Err("kept calling the store past its deadline".into());
            }
            let timeout = call.issued_at
                + match call.kind {
                    CallKind::Lookup => self.worker.true_span(LOOKUP_TIMEOUT + Callout::GRACE),
                    _ => self.worker.patience(call.issued_at, call.issued_at),
                };
            self.due = self
                .due
                .max(call.answered_at.map_or(timeout, |at| at.min(timeout)));
            let answered_at = call.answered_at.unwrap_or(Millis::MAX);
            hung = call.faulted
                && !is_beside
                && answered_at > timeout + SLACK
                && // A call that was made just before a freeze leaves just after it.
                (self.worker).time_frozen(call.issued_at.saturating_sub(1), answered_at) == 0;
        }
        Ok(())
    }
}
