//! The filter's side of one HTTP stream: it reports the stream's hooks to the worker, and tells
//! Envoy whether each part may pass. `open_streams` carries out the worker's commands.

mod open_streams;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use idempotency_core::model::{Callout, RecordId, Reply, Response, StreamId};
use idempotency_core::{Admission, CallTicket, Chunk, Counter, Flow, Progress, Warning};
use rustc_hash::FxHashMap;

use crate::abi::{BodySide, EnvoyStream, HeaderMap, HookAction, LogLevel, log};
use crate::driver::Driver;
use crate::guard::{GuardPin, StreamPosition};
use crate::plugin::Plugin;
use crate::properties::{StreamProperties, responder};
use open_streams::OpenStreams;

thread_local! {
    /// The streams that a driver has open.
    static OPEN: RefCell<FxHashMap<StreamId, Rc<Filter>>> = RefCell::default();
    static LAST_ID: Cell<StreamId> = const { Cell::new(0) };
}

fn find(id: StreamId) -> Option<Rc<Filter>> {
    OPEN.with_borrow(|open| open.get(&id).cloned())
}

pub struct Filter {
    pub stream: EnvoyStream,
    position: Option<StreamPosition>,
    keyed: OnceCell<Box<KeyedRequest>>,
}

/// A request that the worker has heard of.
struct KeyedRequest {
    id: StreamId,
    driver: Arc<Driver>,
    is_open: Cell<bool>,
    route_headers: bool,
    /// How much of each body Envoy is keeping, because this filter has paused it.
    paused_request: Cell<usize>,
    paused_response: Cell<usize>,
    holds_response: Cell<bool>,
    pin: Cell<Option<GuardPin>>,
    /// The callouts that this stream is making, by Envoy's id.
    lookups: RefCell<BTreeMap<u64, (CallTicket, Callout)>>,
    /// For the access log. Filter state can be set only once, so they wait here until the end.
    record: Cell<Option<RecordId>>,
    outcome: Cell<Option<(Counter, bool)>>,
}

impl Filter {
    pub fn new(stream: EnvoyStream) -> Self {
        Self {
            stream,
            position: None,
            keyed: OnceCell::new(),
        }
    }

    /// Call this as soon as Envoy has made the filter, since the guard counts filters in order.
    pub fn note_position(&mut self) {
        self.position = StreamPosition::of(&self.stream);
    }

    fn keyed(&self) -> Option<&KeyedRequest> {
        let keyed = self.keyed.get()?;
        keyed.is_open.get().then_some(keyed)
    }

    pub fn on_request_headers(self: &Rc<Self>, plugin: &Plugin, end: bool) -> HookAction {
        if (plugin.key_headers.as_ref()).is_some_and(|names| !self.stream.may_have_header(names)) {
            return HookAction::Continue;
        }
        let driver = plugin
            .driver(&OpenStreams)
            .inspect_err(|cause| log(LogLevel::Error, cause));
        let (Ok(driver), Some(headers)) = (driver, self.stream.headers(HeaderMap::Request)) else {
            return self.fail_closed();
        };
        let id = self.open(driver, plugin.route_headers);
        let admission = driver.report(|worker, now| {
            self.panic_if_asked("request-headers");
            let properties = StreamProperties::new(&self.stream);
            let admission = worker.on_request(now, id, headers, !end, &properties);
            if let Some(advice) = properties.advice() {
                worker.warn(now, Warning::UnreadableProperty, advice);
            }
            admission
        });
        let (names, watch) = match admission {
            Admission::Hold { .. } => {
                self.stream.raise_buffer_limit(plugin.buffer_limit);
                return HookAction::Pause;
            }
            Admission::Pass => (&[][..], false),
            Admission::Watch => (&[][..], true),
            Admission::Strip { names, watch } => (names, watch),
        };
        if !watch {
            self.on_close();
        }
        match self.remove_request_headers(names) {
            true => HookAction::Continue,
            false => self.fail_closed(),
        }
    }

    fn remove_request_headers(&self, names: &[&str]) -> bool {
        (names.iter()).all(|name| self.stream.set_header(HeaderMap::Request, name, None))
    }

    fn open(self: &Rc<Self>, driver: &Arc<Driver>, route_headers: bool) -> StreamId {
        let id = LAST_ID.get() + 1;
        LAST_ID.set(id);
        self.keyed.get_or_init(|| {
            Box::new(KeyedRequest {
                id,
                driver: Arc::clone(driver),
                is_open: true.into(),
                route_headers,
                paused_request: 0.into(),
                paused_response: 0.into(),
                holds_response: false.into(),
                pin: None.into(),
                lookups: RefCell::default(),
                record: None.into(),
                outcome: None.into(),
            })
        });
        OPEN.with_borrow_mut(|open| open.insert(id, Rc::clone(self)));
        driver.open(id);
        id
    }

    pub fn on_request_body(&self, end: bool) -> HookAction {
        let Some(keyed) = self.keyed() else {
            return HookAction::Continue;
        };
        let chunk = BodyChunk::new(&self.stream, keyed, BodySide::Request);
        let progress = keyed.driver.report(|worker, now| {
            self.panic_if_asked("request-body");
            if worker.wants_request_body(keyed.id) {
                worker.on_request_body(now, keyed.id, chunk.read()?, end);
            }
            Some(worker.progress(keyed.id))
        });
        match progress {
            Some(Progress::Held) => chunk.end(HookAction::Pause),
            Some(Progress::GoneOn) => chunk.end(HookAction::Continue),
            Some(Progress::Answered) => HookAction::Discard,
            None => self.fail_closed(),
        }
    }

    /// With trailers, no piece of the body is marked as the last.
    pub fn on_request_trailers(&self) -> HookAction {
        let progress = self.keyed().map(|keyed| {
            keyed.driver.report(|worker, now| {
                if worker.wants_request_body(keyed.id) {
                    worker.on_request_body(now, keyed.id, Vec::new(), true);
                }
                worker.progress(keyed.id)
            })
        });
        match progress {
            None | Some(Progress::GoneOn) => HookAction::Continue,
            Some(Progress::Held | Progress::Answered) => HookAction::Pause,
        }
    }

    pub fn on_response_headers(&self, end: bool) -> HookAction {
        self.on_response(|keyed| {
            let read = || {
                self.panic_if_asked("response-headers");
                let head = Response::from_head(self.stream.headers(HeaderMap::Response)?)?;
                Some((head, responder(&self.stream)))
            };
            let edit = |name: &str, value: Option<&str>| {
                self.stream.set_header(HeaderMap::Response, name, value);
            };
            (keyed.driver)
                .report(|worker, now| worker.on_response_head(now, keyed.id, end, read, edit))
        })
    }

    pub fn on_response_body(&self, end: bool) -> HookAction {
        self.on_response(|keyed| {
            let mut chunk = BodyChunk::new(&self.stream, keyed, BodySide::Response);
            let flow = (keyed.driver)
                .report(|worker, now| worker.on_response_body(now, keyed.id, &mut chunk, end));
            chunk.end(action(flow));
            flow
        })
    }

    pub fn on_response_trailers(&self) -> HookAction {
        self.on_response(|keyed| {
            let map = HeaderMap::ResponseTrailers;
            let read = || self.stream.headers(map).unwrap_or_default();
            let remove = |name: &str| _ = self.stream.set_header(map, name, None);
            (keyed.driver)
                .report(|worker, now| worker.on_response_trailers(now, keyed.id, read, remove))
        })
    }

    fn on_response(&self, report: impl FnOnce(&KeyedRequest) -> Flow) -> HookAction {
        let Some(keyed) = self.keyed() else {
            return HookAction::Continue;
        };
        let flow = report(keyed);
        keyed.holds_response.set(flow == Flow::Hold);
        if flow == Flow::Pass {
            keyed.pin.take();
        }
        action(flow)
    }

    pub fn on_alarm(&self) {
        if let Some(keyed) = self.keyed.get() {
            keyed.driver.pump();
        }
    }

    pub fn on_callout(&self, id: u64, reply: Reply) {
        let Some(keyed) = self.keyed() else { return };
        let lookup = keyed.lookups.borrow_mut().remove(&id);
        if let Some((ticket, _)) = lookup {
            keyed.driver.deliver(ticket, reply);
        }
    }

    /// Envoy writes the access log next, so the filter state is set here.
    pub fn on_close(&self) {
        let Some(keyed) = self.keyed() else { return };
        keyed.is_open.set(false);
        OPEN.with_borrow_mut(|open| open.remove(&keyed.id));
        keyed.pin.take();
        // The names are the Wasm module's, so that one log format serves a mixed fleet.
        if let Some(record) = keyed.record.get() {
            (self.stream).set_filter_state("wasm.idempotency.record", &record.hex());
        }
        if let Some((outcome, observed)) = keyed.outcome.get() {
            let outcome = outcome.as_outcome(observed);
            (self.stream).set_filter_state("wasm.idempotency.outcome", outcome.as_bytes());
        }
        (keyed.driver).close(keyed.id, keyed.lookups.take().into_values());
    }

    /// For a state that Envoy should never produce.
    fn fail_closed(&self) -> HookAction {
        self.stream.reset();
        HookAction::Discard
    }

    /// Only in the build for the test of panics.
    fn panic_if_asked(&self, place: &str) {
        let is_asked = || (self.stream).may_have_header(&[format!("x-panic-in-{place}")]);
        assert!(!(cfg!(feature = "planted-panics") && is_asked()), "planted");
    }
}

fn action(flow: Flow) -> HookAction {
    match flow {
        Flow::Pass => HookAction::Continue,
        Flow::Hold => HookAction::Pause,
    }
}

/// The bytes of the running hook that the worker has not seen.
struct BodyChunk<'a> {
    stream: &'a EnvoyStream,
    body: BodySide,
    paused: &'a Cell<usize>,
    seen: usize,
}

impl<'a> BodyChunk<'a> {
    fn new(stream: &'a EnvoyStream, keyed: &'a KeyedRequest, body: BodySide) -> Self {
        let paused = match body {
            BodySide::Request => &keyed.paused_request,
            BodySide::Response => &keyed.paused_response,
        };
        let is_repeated = paused.get() > 0 && stream.repeats_paused(body);
        Self {
            stream,
            body,
            paused,
            seen: if is_repeated { paused.get() } else { 0 },
        }
    }

    /// Notes how much Envoy will be keeping once the hook has returned `action`.
    fn end(&self, action: HookAction) -> HookAction {
        self.paused.set(match action {
            HookAction::Pause => self.paused.get() + self.size(),
            HookAction::Continue | HookAction::Discard => 0,
        });
        action
    }
}

impl Chunk for BodyChunk<'_> {
    fn size(&self) -> usize {
        self.stream.body_size(self.body).saturating_sub(self.seen)
    }

    fn read(&self) -> Option<Vec<u8>> {
        self.stream.read_body(self.body, self.seen)
    }

    fn replace(&mut self, bytes: &[u8]) -> bool {
        self.seen == 0
            && self.stream.clear_body(self.body)
            && self.stream.append_body(self.body, bytes)
    }

    fn append(&mut self, bytes: &[u8]) {
        self.stream.append_body(self.body, bytes);
    }
}
