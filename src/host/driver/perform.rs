//! Carries out the worker's commands, and passes on its reports.

use idempotency_core::model::{Callout, Millis, Reply, Response, StreamId};
use idempotency_core::store::redis::{StoreCall, StoreReply};
use idempotency_core::{Command, HeaderEdits, Report};

use super::{CalloutOwner, Driver};
use crate::host::abi::{self, LogLevel, MapType, StreamType, record_metric};

impl Driver {
    pub(super) fn perform(&mut self, now: Millis, command: Command) {
        match command {
            Command::Call(ticket, callout) => match abi::call(&callout) {
                Ok(token) => drop(self.calls.insert(token, CalloutOwner::Exchange(ticket))),
                Err(cause) => self.worker.on_reply(now, ticket, Reply::NotSent(cause)),
            },
            Command::CallStore(serial, call) => {
                if let Err(cause) = self.call_store(serial, &call) {
                    if self.retiring && cause == Callout::NO_CLUSTER {
                        self.worker.clear_journal();
                    }
                    (self.worker).on_store_reply(now, serial, StoreReply::NotSent(cause.into()));
                }
            }
            Command::Reply(stream, response) => self.reply(stream, response, false),
            Command::LocalReply(stream, response) => self.reply(stream, response, true),
            // No Wasm filter can send an interim response.
            Command::SendContinue(stream) => self.worker.on_cannot_continue(now, stream),
            Command::Resume(stream, edits) if self.act_for(stream) => resume(&edits),
            Command::ResumeResponse(stream) if self.act_for(stream) => {
                abi::resume(StreamType::HttpResponse)
            }
            // Envoy has dropped the stream, and is about to say so.
            _ => {}
        }
    }

    fn call_store(&mut self, serial: u64, call: &StoreCall) -> Result<(), &'static str> {
        let store = self.store.as_ref().ok_or("no Redis in the settings")?;
        let (callout, reader) = store.encode(call)?;
        let token = abi::call(&callout)?;
        self.calls
            .insert(token, CalloutOwner::Store(serial, reader));
        Ok(())
    }

    fn reply(&mut self, stream: StreamId, response: Response, is_local: bool) {
        if self.act_for(stream) {
            // Envoy would add to the real response, or rewrite it. So it gets a placeholder, which
            // the filter replaces as it passes back through the response callbacks.
            let placeholder = if response.body.is_empty() { "" } else { "-" };
            abi::reply_locally(response.status, placeholder.as_bytes());
            self.replies.insert(stream, (response, is_local));
        }
    }

    /// False if there were none.
    pub(super) fn pass_on_reports(&mut self) -> bool {
        let mut any = false;
        while let Some(report) = self.worker.next_report() {
            any = true;
            match report {
                Report::Record(stream, id) => self.note(stream, "idempotency.record", &id.hex()),
                Report::Outcome {
                    stream,
                    outcome,
                    observed,
                } => {
                    let outcome = outcome.as_outcome(observed);
                    self.note(stream, "idempotency.outcome", outcome.as_bytes());
                }
                Report::Count { counter, tally } => self.metrics.count(counter, tally),
                Report::StoreLatency(span) => record_metric(self.metrics.ids.store_latency, span),
                Report::MemoryStoreUsedPercent(used) => {
                    record_metric(self.metrics.ids.memory_store, used)
                }
                Report::Warning(line) => abi::log(LogLevel::Warn, &line),
            }
        }
        any
    }

    /// Sets filter state for the stream's access log.
    fn note(&mut self, stream: StreamId, name: &str, value: &[u8]) {
        if self.act_for(stream) {
            abi::set_filter_state(name, value);
        }
    }

    pub(super) fn act_for(&mut self, stream: StreamId) -> bool {
        stream.try_into().is_ok_and(|context| self.act_as(context))
    }

    /// Makes host calls apply to this context. False if it is gone. Envoy forgets the choice
    /// when the callback ends.
    pub(super) fn act_as(&mut self, context: u32) -> bool {
        if self.effective != context && abi::set_effective_context(context) {
            self.effective = context;
        }
        self.effective == context
    }
}

fn resume(HeaderEdits { remove, add }: &HeaderEdits) {
    let map = MapType::HttpRequestHeaders;
    let edited = remove.iter().all(|name| abi::remove_header(map, name))
        && (add.iter()).all(|(name, value)| abi::add_header(map, name, value));
    // With its retry headers still on, the request could run more than once.
    if edited {
        abi::resume(StreamType::HttpRequest)
    } else {
        abi::close(StreamType::HttpRequest)
    }
}
