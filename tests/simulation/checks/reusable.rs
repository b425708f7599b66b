//! Once faults stop, a key whose request was never sent is usable again, unless its proxy died
//! holding the claim, the claim outlived its release marker, or a rerun took it over. The same
//! goes for a key whose run ended in a status that is not stored. A random key is usable with a new
//! token too, unless a rival has both reserved it and kept its own record.

use idempotency_core::model::{Millis, State};

use super::replays::finds_its_redirect;
use crate::coverage::Coverage;
use crate::history::{AppliedWrite, History, Hop, Meddling, RequestLog};

const MARKER_LIFE: Millis = 60_000;

pub fn check(history: &History, coverage: &mut Coverage) -> Result<(), String> {
    let probes = history
        .requests
        .iter()
        .enumerate()
        .filter(|(_, log)| log.is_probe);
    for (request, probe) in probes {
        let operation = probe.operation;
        let follows = history.operations[operation].hop == Hop::Second;
        if history.operations[operation].observed
            || probe.outcome == Some("request-expired")
            || (follows && !finds_its_redirect(history, probe))
            || is_in_use(history, operation, request, Millis::MAX)
        {
            continue;
        }
        let is_earlier = |write: &&AppliedWrite| {
            write.request != request && history.requests[write.request].operation == operation
        };
        let mut writes = history.writes.iter().filter(is_earlier);
        if probe.ran {
            if writes.any(|write| write.state == State::Running) {
                coverage.reach("probe", "runs after a claim was undone");
            }
            note_rivals(history, operation, coverage);
            continue;
        }
        // It shared a callout with a write that was too large for the store.
        if probe.calls.iter().any(|call| call.faulted) && probe.outcome == Some("store-unavailable")
        {
            continue;
        }
        let exception = writes.find_map(|write| exception(history, write));
        let exception = exception.or_else(|| held_by_rival(history, request));
        let exception = exception.ok_or_else(|| {
            format!("nothing holds the key of request {request}, yet it did not run")
        })?;
        coverage.reach("probe", exception);
    }
    Ok(())
}

/// Whether its record is rightly kept, for any request but this probe that had arrived `by` then.
fn is_in_use(history: &History, operation: usize, probe: usize, by: Millis) -> bool {
    let mut others = history
        .requests_for(operation)
        .filter(|(other, log)| *other != probe && log.arrived_at <= by);
    (history.interventions_on(operation)).any(|change| matches!(change.kind, Meddling::Resolved(_)))
        // A lookup can find the result of a run that failed open, while its claim stands.
        || others.any(|(index, log)| {
            may_keep_key(history, log) || history.service_said(index, true, Millis::MAX)
        })
}

fn held_by_rival(history: &History, probe: usize) -> Option<&'static str> {
    let log = &history.requests[probe];
    // A rival that takes the key only after this probe was refused is no excuse.
    let refused_at = log.closed_at?;
    let holds = |rival| {
        let is_rivals = |request: usize| history.requests[request].operation == rival;
        let mut claims = history
            .writes
            .iter()
            .filter(|write| is_rivals(write.request));
        // Of probes that race, the one that runs may take the reservation a moment later.
        let is_winning =
            |claim: &AppliedWrite| claim.at <= refused_at && history.requests[claim.request].ran;
        // Its claim still stood, though its own call had failed; or a rerun had taken that claim over.
        let is_unwithdrawn = |claim: &AppliedWrite| {
            let owner = &history.requests[claim.request];
            (owner.is_probe && owner.calls.iter().any(|call| call.faulted))
                || was_rerun(history, claim)
        };
        let mut reservations = history.reservations.iter();
        (reservations.any(|&(request, at)| is_rivals(request) && at <= refused_at)
            || claims.clone().any(is_winning))
            && (is_in_use(history, rival, probe, refused_at)
                || claims.any(|claim| is_unwithdrawn(claim) || exception(history, claim).is_some()))
    };
    // Its own record can be a late claim that the rival's marker had kept from being withdrawn.
    let is_refused = matches!(log.outcome, Some("caller-mismatch" | "outcome-unknown"));
    (is_refused && history.rivals_of(log.operation).any(holds)).then_some("a rival holds the key")
}

/// Counts what a probe that ran had to get past.
fn note_rivals(history: &History, operation: usize, coverage: &mut Coverage) {
    let rivals = history
        .rivals_of(operation)
        .flat_map(|rival| history.requests_for(rival));
    for (request, log) in rivals {
        let claimed = history.writes.iter().any(|write| write.request == request);
        let reserved = history.reservations.iter().any(|write| write.0 == request);
        let crashed = history.workers[log.worker].crashed_at == log.closed_at;
        let kind = match (claimed, reserved) {
            (true, false) if crashed => "a crash that left only the record",
            (false, true) if crashed => "a crash that left only the reservation",
            _ if log
                .answer
                .as_ref()
                .is_some_and(|answer| answer.status == 401) =>
            {
                "a 401"
            }
            _ => continue,
        };
        coverage.reach("a new token runs after", kind);
    }
}

/// Whether it was sent, and its proxy did not learn in time that the key is free again.
fn may_keep_key(history: &History, request: &RequestLog) -> bool {
    let freed = request.news.is_some_and(|news| news.1.frees_key());
    !request.sent.is_empty()
        && request.outcome != Some("failed-open")
        && (!freed || history.overdue_at(request).is_some() || history.was_unverified(request))
}

/// Whether a rerun found this last write of a claim lapsed, and put it back as unknown.
fn was_rerun(history: &History, claim: &AppliedWrite) -> bool {
    let request = &history.requests[claim.request];
    let lapses_at = claim.at + history.workers[request.worker].settings.lease;
    let puts_back = |write: &AppliedWrite| {
        write.at >= lapses_at
            && write.state == State::Unknown
            && history.requests[write.request].operation == request.operation
    };
    history.scenario.rerun_unknown
        && claim.state == State::Running
        && history.writes.iter().any(puts_back)
}

/// Why a claim may stand although nothing was sent on it.
fn exception(history: &History, claim: &AppliedWrite) -> Option<&'static str> {
    let last = history
        .writes
        .iter()
        .rfind(|write| write.request == claim.request)?;
    if claim.state != State::Running || last.state != State::Running {
        return None;
    }
    let worker = &history.workers[history.requests[claim.request].worker];
    if worker.crashed_at.is_some() {
        return Some("proxy died holding the claim");
    }
    // The key then belongs to that payload, for which it is usable.
    let request = &history.requests[claim.request];
    if request.payload != 0 && was_rerun(history, last) {
        return Some("a rerun took over before the release arrived");
    }
    // No store can refuse a call that arrives after the marker has had its full life.
    let operation = request.operation;
    let earlier = history
        .writes
        .iter()
        .take_while(|write| !std::ptr::eq(*write, claim));
    let life = history.scenario.ttl.min(MARKER_LIFE);
    // A swap can then find again the marker that it read, if that one's late repeat has put it back.
    let mut own = earlier
        .clone()
        .filter(|write| write.request == claim.request);
    let withdraws_it =
        |write: &AppliedWrite| write.state == State::Released && claim.issued_at <= write.issued_at;
    let outlived_own_marker =
        own.clone().any(withdraws_it) && own.all(|write| write.at + life <= claim.at);
    let previous = earlier
        .filter(|write| history.requests[write.request].operation == operation)
        .last()?;
    let marker_is_due = previous.state == State::Released
        && claim.at < previous.at + life
        && history
            .interventions_on(operation)
            .all(|action| action.at < previous.at);
    (outlived_own_marker || (claim.outlived_record && !marker_is_due))
        .then_some("a late claim outlived its marker")
}
