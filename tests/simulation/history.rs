//! What clients, the upstream and the store saw. The checkers read this and nothing else.
//! Times are true times, and numbers are indexes into [`History`]'s lists.

use idempotency_core::Load;
use idempotency_core::model::{Millis, Response, State, TICK};

use crate::scenario::{FORWARD_TIMEOUT, Scenario, Settings, TICK_JITTER, Writes};
use crate::service::LOOKED_UP_HEADER;

/// A worker remembers a slow turn of its loop for at most this long.
const BUSY_MEMORY: Millis = 2300;
/// The longest that one lost poll delays the next.
const FAULT_REACH: Millis = 750;
/// How late a worker may be, and still restore its keys within the pause.
const RESTORE_SLACK: Millis = 900;

pub struct History {
    pub scenario: Scenario,
    pub operations: Vec<Operation>,
    pub workers: Vec<WorkerLog>,
    pub requests: Vec<RequestLog>,
    /// Those of requests to their own records, in the order that the store applied them.
    pub writes: Vec<AppliedWrite>,
    /// Each write of a reservation: its request, and its time.
    pub reservations: Vec<(usize, Millis)>,
    pub interventions: Vec<Intervention>,
    pub lookups: Vec<LookupLog>,
    /// When nothing was left to happen. `None` if that time never came.
    pub quiet_at: Option<Millis>,
    pub ended_at: Millis,
    /// The latest expiry in the store at the end.
    pub last_expiry: Millis,
    /// How many the workers have counted.
    pub illegal_transitions: usize,
    /// The store has gone back to an earlier state, perhaps with a claim that was since withdrawn.
    pub was_rolled_back: bool,
}

/// One key from one caller, with one record.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub caller: u8,
    pub key: u8,
    /// A random key with another token is the same work under another record: a rival.
    pub token: u8,
    pub hop: Hop,
    /// Routed to another service than the one that takes lookups.
    pub is_foreign: bool,
    pub has_body: bool,
    /// On a route in `observe` mode.
    pub observed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hop {
    Only,
    /// The service redirects it to the next operation in the list.
    First,
    Second,
}

pub struct WorkerLog {
    pub settings: Settings,
    /// Its clock's speed, in percent.
    pub clock_rate: u64,
    pub freezes: Vec<(Millis, Millis)>,
    /// When each was sent, and whether it was answered with the marks.
    pub origin_checks: Vec<(Millis, bool)>,
    pub crashed_at: Option<Millis>,
    /// When each of its calls to the store met a fault.
    pub store_faults: Vec<Millis>,
    /// Those of them that were polls.
    pub poll_faults: Vec<Millis>,
    pub most_bytes_held: usize,
    /// Taken when it was shut down.
    pub leftovers: Option<Leftovers>,
}

#[derive(Debug)]
pub struct Leftovers {
    pub gauges: Load,
    /// Heap blocks that it had, beyond those it started with.
    pub heap_blocks: isize,
}

#[derive(Default)]
pub struct RequestLog {
    pub operation: usize,
    pub worker: usize,
    /// Requests with different payloads are different requests under one key.
    pub payload: u8,
    /// Sent to a healthy proxy after all faults.
    pub is_probe: bool,
    pub arrived_at: Millis,
    pub body_ended_at: Option<Millis>,
    /// When it had its turn to claim.
    pub admitted_at: Option<Millis>,
    /// The redirect that it follows was in the store when it arrived.
    pub follows_stored_redirect: bool,
    /// Each time that the filter let it go on.
    pub sent: Vec<Sent>,
    /// The upstream ran the operation.
    pub ran: bool,
    /// The service refused it, because a lookup had fenced its id before it arrived.
    pub was_fenced: bool,
    /// When its work takes effect, if it ever does.
    pub commits_at: Option<Millis>,
    pub upstream_response: Option<Response>,
    /// What the service keeps with its work, even if Envoy answers in its place.
    pub service_response: Response,
    /// What the proxy learned about the run.
    pub news: Option<(Millis, News)>,
    pub answer: Option<Response>,
    pub answers: u8,
    /// When the client was answered, left, or lost its proxy.
    pub closed_at: Option<Millis>,
    /// The first one noted for the access log.
    pub outcome: Option<&'static str>,
    pub was_held: bool,
    pub calls: Vec<CallLog>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: Millis,
    /// `Idempotency-Attempt`, or 1 without it.
    pub attempt: u64,
    /// No connection was made, and the route would have tried another.
    pub may_be_resent: bool,
    /// How many writes the store had applied by then.
    pub after_writes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum News {
    Answered {
        status: u16,
        size: usize,
    },
    NothingSent,
    /// A timeout, a reset, half a response, or an inline client that left.
    NoAnswer,
}

#[derive(Clone, Copy, Debug)]
pub struct CallLog {
    pub issued_at: Millis,
    pub answered_at: Option<Millis>,
    pub kind: CallKind,
    pub faulted: bool,
    /// The store had no room for it.
    pub found_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    /// Any that decides whether the request may run.
    Claim,
    /// Of its lease or its reservation, once it has been sent.
    Renewal,
    /// A write of a random key's reservation, which may go beside a claim.
    Reservation,
    LastWrite,
    /// Nothing waits for it.
    Background,
    /// To the service, not the store.
    Lookup,
}

impl CallLog {
    pub fn new(issued_at: Millis, kind: CallKind) -> Self {
        Self {
            issued_at,
            answered_at: None,
            kind,
            faulted: false,
            found_full: false,
        }
    }
}

/// What the service said of a run, whether or not anybody heard.
pub struct LookupLog {
    /// `None` if the run had not reached it.
    pub source: Option<usize>,
    pub asker: usize,
    pub faulted: bool,
    pub at: Millis,
    pub completed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct AppliedWrite {
    pub request: usize,
    pub issued_at: Millis,
    pub at: Millis,
    pub state: State,
    /// It took the key, as opposed to renewing or ending the request's own record.
    pub takes_key: bool,
    /// It replaced a running record whose lease was alive.
    pub met_live_lease: bool,
    /// The record that would have refused it vanished while it was on its way.
    pub outlived_record: bool,
}

#[derive(Clone, Debug)]
pub struct Intervention {
    pub operation: usize,
    pub at: Millis,
    pub after_writes: usize,
    pub kind: Meddling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Meddling {
    Released,
    Resolved(Response),
    /// The store lost an acknowledged write.
    Evicted,
    /// It lost many at once, which the proxies notice.
    Forgotten,
}

/// What the default settings make of a status.
pub fn status_is_unknown(status: u16) -> bool {
    matches!(status, 502 | 504 | 600)
}

pub fn status_is_stored(status: u16) -> bool {
    status < 500 && !matches!(status, 401 | 404 | 409 | 429)
}

impl News {
    pub fn frees_key(self) -> bool {
        match self {
            Self::Answered { status, .. } => {
                !status_is_stored(status) && !status_is_unknown(status)
            }
            Self::NothingSent => true,
            Self::NoAnswer => false,
        }
    }

    pub fn leaves_doubt(self) -> bool {
        match self {
            Self::Answered { status, .. } => status_is_unknown(status),
            Self::NothingSent => false,
            Self::NoAnswer => true,
        }
    }
}

impl RequestLog {
    /// What a lookup gives once it has committed.
    pub fn committed_response(&self) -> Response {
        let mut response = self.service_response.clone();
        response.headers.push(LOOKED_UP_HEADER, "1");
        response
    }
}

impl WorkerLog {
    /// How long its clock takes to advance by `span`.
    pub fn true_span(&self, span: Millis) -> Millis {
        (span * 100).div_ceil(self.clock_rate)
    }

    /// The longest that it may wait for a call made in this period: more, if it was lately busy.
    pub fn patience(&self, from: Millis, to: Millis) -> Millis {
        let was_busy = self.time_frozen(from.saturating_sub(BUSY_MEMORY), to + 1) > 0;
        self.true_span(self.settings.store_timeout * if was_busy { 10 } else { 1 })
    }

    /// Whether it could not write its keys back in the pause that followed a loss.
    pub fn missed_restore(&self, lost_at: Millis, until: Millis) -> bool {
        let faults = self
            .store_faults
            .iter()
            .filter(|at| (lost_at.saturating_sub(FAULT_REACH)..until).contains(at));
        let delay = faults.count() as Millis * FAULT_REACH + self.time_frozen(lost_at, until);
        self.crashed_at.is_some_and(|at| at <= until) || delay > RESTORE_SLACK
    }

    pub fn time_frozen(&self, from: Millis, to: Millis) -> Millis {
        let overlap =
            |freeze: &(Millis, Millis)| freeze.1.min(to).saturating_sub(freeze.0.max(from));
        self.freezes.iter().map(overlap).sum()
    }
}

impl History {
    pub fn requests_for(&self, operation: usize) -> impl Iterator<Item = (usize, &RequestLog)> {
        let requests = self.requests.iter().enumerate();
        requests.filter(move |(_, request)| request.operation == operation)
    }

    /// Those that can wait for the same record: its own, and those of the other side of a redirect.
    pub fn requests_beside(&self, operation: usize) -> impl Iterator<Item = (usize, &RequestLog)> {
        let other = match self.operations[operation].hop {
            Hop::Only => operation,
            Hop::First => operation + 1,
            Hop::Second => operation - 1,
        };
        let requests = self.requests.iter().enumerate();
        requests.filter(move |(_, request)| [operation, other].contains(&request.operation))
    }

    pub fn rivals_of(&self, operation: usize) -> impl Iterator<Item = usize> {
        let own = self.operations[operation];
        (0..self.operations.len()).filter(move |other| {
            let other = self.operations[*other];
            (other.caller, other.key) == (own.caller, own.key) && other.token != own.token
        })
    }

    pub fn has_lookup(&self, request: &RequestLog) -> bool {
        self.workers[request.worker].settings.writes == Writes::Lookups
    }

    /// Whether the service that takes lookups got this request, and was keeping run ids.
    pub fn service_knows(&self, request: &RequestLog) -> bool {
        self.has_lookup(request) && !self.operations[request.operation].is_foreign
    }

    pub fn interventions_on(&self, operation: usize) -> impl Iterator<Item = &Intervention> {
        let all = self.interventions.iter();
        all.filter(move |request| request.operation == operation)
    }

    /// Whether the service had said this of a request's run by then.
    pub fn service_said(&self, request: usize, completed: bool, by: Millis) -> bool {
        let mut lookups = self.lookups.iter();
        lookups.any(|lookup| {
            lookup.source == Some(request) && lookup.completed == completed && lookup.at <= by
        })
    }

    /// The place in `writes` of the claim that a request was sent on.
    pub fn claim_of(&self, request: usize) -> Option<usize> {
        let before_sending = &self.writes[..self.requests[request].sent.first()?.after_writes];
        before_sending.iter().rposition(|write| {
            write.request == request && write.takes_key && write.state == State::Running
        })
    }

    /// From when a detached request had had no news within its timeout, if that happened.
    pub fn overdue_at(&self, request: &RequestLog) -> Option<Millis> {
        let due = request.sent.last()?.at + FORWARD_TIMEOUT;
        let detached = !self.workers[request.worker].settings.inline;
        (detached && request.news.is_none_or(|(at, _)| at > due)).then_some(due)
    }

    /// Whether it got a 5xx to be stored, which its proxy could not tell from one of Envoy's own.
    pub fn got_doubtful_5xx(&self, request: &RequestLog) -> bool {
        let response = request.upstream_response.as_ref();
        response.is_some_and(|response| response.status >= 500) && self.was_unverified(request)
    }

    /// Whether its proxy could not learn that the answer it got was to be believed.
    pub fn was_unverified(&self, request: &RequestLog) -> bool {
        let worker = &self.workers[request.worker];
        let Some((at, _)) = request.news.filter(|_| !worker.settings.inline) else {
            return false;
        };
        // It takes an unmarked 503 for the service's, which a lookup has to settle.
        if !worker.settings.origin_marks
            && self.has_lookup(request)
            && request.upstream_response.is_none()
        {
            return true;
        }
        let span = worker.patience(at, at) + TICK + TICK_JITTER;
        worker.origin_checks.iter().any(|&(sent_at, is_marked)| {
            let frozen = worker.time_frozen(sent_at.min(at), sent_at.max(at) + span);
            sent_at.abs_diff(at) <= span + frozen && (!is_marked || frozen > 0)
        })
    }

    /// Whether its proxy or one of its store calls met a fault before `until`.
    pub fn was_disturbed(&self, request: &RequestLog, until: Millis) -> bool {
        let worker = &self.workers[request.worker];
        let waited_for_poll = |call: &CallLog| {
            let is_stuck = |at: &Millis| (*at..at + FAULT_REACH).contains(&call.issued_at);
            worker.poll_faults.iter().any(is_stuck)
        };
        worker.crashed_at.is_some_and(|at| at <= until)
            || worker.time_frozen(request.arrived_at, until) > 0
            || (request.calls.iter())
                .any(|call| (call.faulted || waited_for_poll(call)) && call.issued_at <= until)
    }

    /// Whether the store failed this request, or another on its proxy that it may have waited with.
    pub fn store_failed(&self, request: &RequestLog, until: Millis) -> bool {
        let worker = &self.workers[request.worker];
        let from = request.arrived_at;
        let span = worker.patience(from, until);
        let failed_meanwhile = |call: &CallLog| {
            // A call made just before a freeze leaves just after it, with its time used up.
            let frozen = worker.time_frozen(call.issued_at.saturating_sub(1).min(from), until);
            (call.faulted || frozen > 0)
                && call.issued_at <= until
                && call.issued_at + span + frozen + TICK + TICK_JITTER + 2 >= from
        };
        let shares_calls = |other: &RequestLog| other.worker == request.worker;
        self.requests_beside(request.operation)
            .any(|(_, other)| shares_calls(other) && other.calls.iter().any(failed_meanwhile))
    }
}

/// The `code` of one of the filter's own answers.
pub fn problem_code(response: &Response) -> Option<&str> {
    let is_problem = response.headers.get("content-type")? == b"application/problem+json";
    let document = response.headers.get("grpc-message");
    let body = str::from_utf8(document.or(is_problem.then_some(&response.body))?).ok()?;
    body.split_once(r#""code":""#)?.1.split('"').next()
}
