//! What a driver does to the open streams: it carries out the worker's commands on them, and passes
//! on its reports about them.

use idempotency_core::model::{Callout, StreamId};
use idempotency_core::{CallTicket, Command, HeaderEdits, Purpose, Report, Warning};

use super::{Filter, KeyedRequest, find};
use crate::abi::{Alarm, HeaderMap, MetricId, catch_panic};
use crate::driver::{NO_OPEN_STREAM, Streams};
use crate::guard::GuardPin;

const UNGUARDED: &str = "a keyed request came on a connection with no guard, so if its client \
    hangs up its outcome is unknown. Put this module's network filter before the connection \
    manager, as envoy/native.yaml does; for HTTP/3, which can have none, set \"guard\": false";

pub struct OpenStreams;

impl Streams for OpenStreams {
    fn alarm(&self, id: StreamId) -> Option<Alarm> {
        find(id)?.stream.alarm()
    }

    fn perform(&self, command: Command) {
        let (Command::Reply(id, _)
        | Command::LocalReply(id, _)
        | Command::Abort(id, _)
        | Command::Resume(id, _)
        | Command::ResumeResponse(id)) = command
        else {
            return;
        };
        with_stream(id, |filter, keyed| {
            let done = catch_panic(|| match &command {
                Command::LocalReply(_, reply) if keyed.route_headers => {
                    filter.stream.reply_locally(reply)
                }
                Command::Reply(_, response) | Command::LocalReply(_, response) => {
                    filter.stream.reply(response)
                }
                Command::Abort(_, error) => {
                    keyed.holds_response.set(false);
                    resume_response(filter, keyed);
                    filter.stream.reply_locally(error)
                }
                Command::Resume(_, edits) => resume(filter, keyed, edits),
                _ => resume_response(filter, keyed),
            });
            if done.is_none() {
                filter.fail_closed();
            }
        });
    }

    fn look_up(
        &self,
        other: Option<StreamId>,
        ticket: CallTicket,
        callout: Callout,
    ) -> Result<(), &'static str> {
        let own = match ticket.purpose {
            Purpose::Lookup(id) => find(id),
            _ => None,
        };
        let filter = own.or_else(|| find(other?)).ok_or(NO_OPEN_STREAM)?;
        let keyed = filter.keyed().ok_or(NO_OPEN_STREAM)?;
        let id = filter.stream.call_out(&callout)?;
        keyed.lookups.borrow_mut().insert(id, (ticket, callout));
        Ok(())
    }

    fn note(&self, report: Report) {
        match report {
            Report::Record(id, record) => {
                with_stream(id, |_, keyed| keyed.record.set(Some(record)))
            }
            Report::Outcome {
                stream,
                outcome,
                observed,
            } => with_stream(stream, |filter, keyed| {
                (filter.stream).tag_span("idempotency.outcome", &outcome.as_outcome(observed));
                keyed.outcome.set(Some((outcome, observed)))
            }),
            _ => {}
        }
    }

    fn record(&self, id: StreamId, histogram: MetricId, value: u64) {
        with_stream(id, |filter, _| filter.stream.record(histogram, value));
    }
}

fn with_stream(id: StreamId, work: impl FnOnce(&Filter, &KeyedRequest)) {
    if let Some(filter) = find(id)
        && let Some(keyed) = filter.keyed()
    {
        work(&filter, keyed);
    }
}

fn resume(filter: &Filter, keyed: &KeyedRequest, HeaderEdits { remove, add }: &HeaderEdits) {
    let stream = &filter.stream;
    filter.panic_if_asked("resume");
    let edited = filter.remove_request_headers(remove)
        && (add.iter())
            .all(|(name, value)| stream.set_header(HeaderMap::Request, name, Some(value)));
    // With its retry headers still on, the request could run more than once.
    if !edited {
        filter.fail_closed();
        return;
    }
    if keyed.driver.report(|worker, _| worker.is_guarded(keyed.id)) {
        match GuardPin::new(stream, filter.position.as_ref()) {
            None => {
                (keyed.driver).report(|worker, now| worker.warn(now, Warning::Unguarded, UNGUARDED))
            }
            pin => keyed.pin.set(pin),
        }
    }
    keyed.paused_request.set(0);
    stream.resume_request();
}

fn resume_response(filter: &Filter, keyed: &KeyedRequest) {
    // If the client has left, this ends the stream, and nothing is written.
    if let Some(pin) = keyed.pin.take() {
        pin.release();
    }
    if keyed.holds_response.replace(false) {
        keyed.paused_response.set(0);
        filter.stream.resume_response();
    }
}
