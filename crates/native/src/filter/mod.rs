//! The filter's side of one HTTP stream.

mod open_streams;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use idempotency_core::model::{Callout, RecordId, Reply, Response, StreamId};
use idempotency_core::{Admission, CallTicket, Chunk, Counter, Flow, Progress, Warning};
use rustc_hash::FxHashMap;

use crate::abi::{Body, Level, Map, Stream, Verdict, log};
use crate::driver::Driver;
use crate::guard::{Pin, Place};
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
    pub stream: Stream,
    place: Option<Place>,
    /// Unset unless the worker has heard of the request.
    keyed: OnceCell<Box<Keyed>>,
}

struct Keyed {
    id: StreamId,
    driver: Arc<Driver>,
    is_open: Cell<bool>,
    route_headers: bool,
    /// How much of each body Envoy is keeping, because this filter has paused it.
    paused: [Cell<usize>; 2],
    holds_response: Cell<bool>,
    pin: Cell<Option<Pin>>,
    /// By Envoy's id.
    lookups: RefCell<Vec<(u64, CallTicket, Callout)>>,
    /// For the access log. Filter state can be set only once, so they wait here until the end.
    record: Cell<Option<RecordId>>,
    outcome: Cell<Option<(Counter, bool)>>,
}

impl Filter {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            place: None,
            keyed: OnceCell::new(),
        }
    }

    /// Envoy has just made this filter.
    pub fn find_place(&mut self) {
        self.place = Place::of(&self.stream);
    }

    fn keyed(&self) -> Option<&Keyed> {
        self.keyed
            .get()
            .map(Box::as_ref)
            .filter(|it| it.is_open.get())
    }

    pub fn on_request_headers(self: &Rc<Self>, plugin: &Plugin, end: bool) -> Verdict {
        if (plugin.key_headers.as_ref()).is_some_and(|it| !self.stream.may_have_header(it)) {
            return Verdict::Continue;
        }
        let driver = plugin
            .driver(&OpenStreams)
            .inspect_err(|cause| log(Level::Error, cause));
        let (Ok(driver), Some(headers)) = (driver, self.stream.headers(Map::Request)) else {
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
                return Verdict::Pause;
            }
            Admission::Pass => (&[][..], false),
            Admission::Watch => (&[][..], true),
            Admission::Strip { names, watch } => (names, watch),
        };
        if !watch {
            self.on_close();
        }
        match names
            .iter()
            .all(|it| self.stream.set_header(Map::Request, it, None))
        {
            true => Verdict::Continue,
            false => self.fail_closed(),
        }
    }

    fn open(self: &Rc<Self>, driver: &Arc<Driver>, route_headers: bool) -> StreamId {
        let id = LAST_ID.get() + 1;
        LAST_ID.set(id);
        self.keyed.get_or_init(|| {
            Box::new(Keyed {
                id,
                driver: Arc::clone(driver),
                is_open: true.into(),
                route_headers,
                paused: Default::default(),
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

    pub fn on_request_body(&self, end: bool) -> Verdict {
        let Some(keyed) = self.keyed() else {
            return Verdict::Continue;
        };
        let piece = Piece::new(&self.stream, keyed, Body::Request);
        let progress = keyed.driver.report(|worker, now| {
            self.panic_if_asked("request-body");
            if worker.wants_request_body(keyed.id) {
                worker.on_request_body(now, keyed.id, piece.read()?, end);
            }
            Some(worker.progress(keyed.id))
        });
        match progress {
            Some(Progress::Held) => piece.end(Verdict::Pause),
            Some(Progress::GoneOn) => piece.end(Verdict::Continue),
            Some(Progress::Answered) => Verdict::Discard,
            None => self.fail_closed(),
        }
    }

    /// With trailers, no piece of the body is marked as the last.
    pub fn on_request_trailers(&self) -> Verdict {
        let progress = self.keyed().map(|keyed| {
            keyed.driver.report(|worker, now| {
                if worker.wants_request_body(keyed.id) {
                    worker.on_request_body(now, keyed.id, Vec::new(), true);
                }
                worker.progress(keyed.id)
            })
        });
        match progress {
            None | Some(Progress::GoneOn) => Verdict::Continue,
            Some(Progress::Held | Progress::Answered) => Verdict::Pause,
        }
    }

    pub fn on_response_headers(&self, end: bool) -> Verdict {
        self.on_response(|keyed| {
            let read = || {
                self.panic_if_asked("response-headers");
                let head = Response::from_head(self.stream.headers(Map::Response)?)?;
                Some((head, responder(&self.stream)))
            };
            let edit = |name: &str, value: Option<&str>| {
                self.stream.set_header(Map::Response, name, value);
            };
            (keyed.driver)
                .report(|worker, now| worker.on_response_head(now, keyed.id, end, read, edit))
        })
    }

    pub fn on_response_body(&self, end: bool) -> Verdict {
        self.on_response(|keyed| {
            let mut piece = Piece::new(&self.stream, keyed, Body::Response);
            let flow = (keyed.driver)
                .report(|worker, now| worker.on_response_body(now, keyed.id, &mut piece, end));
            piece.end(verdict(flow));
            flow
        })
    }

    pub fn on_response_trailers(&self) -> Verdict {
        self.on_response(|keyed| {
            let read = || {
                self.stream
                    .headers(Map::ResponseTrailers)
                    .unwrap_or_default()
            };
            let remove = |name: &str| _ = self.stream.set_header(Map::ResponseTrailers, name, None);
            (keyed.driver)
                .report(|worker, now| worker.on_response_trailers(now, keyed.id, read, remove))
        })
    }

    fn on_response(&self, report: impl FnOnce(&Keyed) -> Flow) -> Verdict {
        let Some(keyed) = self.keyed() else {
            return Verdict::Continue;
        };
        let flow = report(keyed);
        keyed.holds_response.set(flow == Flow::Hold);
        if flow == Flow::Pass {
            keyed.pin.take();
        }
        verdict(flow)
    }

    pub fn on_alarm(&self) {
        if let Some(keyed) = self.keyed.get() {
            keyed.driver.pump();
        }
    }

    pub fn on_callout(&self, id: u64, reply: Reply) {
        let Some(keyed) = self.keyed() else { return };
        let lookup = keyed
            .lookups
            .borrow_mut()
            .extract_if(.., |it| it.0 == id)
            .next();
        if let Some((_, ticket, _)) = lookup {
            keyed.driver.deliver(ticket, reply);
        }
    }

    /// The access log comes next.
    pub fn on_close(&self) {
        let Some(keyed) = self.keyed() else { return };
        keyed.is_open.set(false);
        OPEN.with_borrow_mut(|open| open.remove(&keyed.id));
        keyed.pin.take();
        if let Some(record) = keyed.record.get() {
            (self.stream).set_filter_state("wasm.idempotency.record", &record.hex());
        }
        if let Some((outcome, observed)) = keyed.outcome.get() {
            let outcome = outcome.as_outcome(observed);
            (self.stream).set_filter_state("wasm.idempotency.outcome", outcome.as_bytes());
        }
        let lookups = keyed.lookups.take().into_iter();
        keyed.driver.close(keyed.id, lookups.map(|it| (it.1, it.2)));
    }

    /// For a state that Envoy should never produce.
    fn fail_closed(&self) -> Verdict {
        self.stream.reset();
        Verdict::Discard
    }

    fn panic_if_asked(&self, place: &str) {
        let is_asked = || {
            self.stream
                .may_have_header(&[format!("x-panic-in-{place}")])
        };
        assert!(!(cfg!(feature = "planted-panics") && is_asked()), "planted");
    }
}

fn verdict(flow: Flow) -> Verdict {
    match flow {
        Flow::Pass => Verdict::Continue,
        Flow::Hold => Verdict::Pause,
    }
}

/// The bytes of the running hook that the worker has not seen.
struct Piece<'a> {
    stream: &'a Stream,
    body: Body,
    paused: &'a Cell<usize>,
    seen: usize,
}

impl<'a> Piece<'a> {
    fn new(stream: &'a Stream, keyed: &'a Keyed, body: Body) -> Self {
        let paused = match (&keyed.paused, body) {
            ([paused, _], Body::Request) | ([_, paused], Body::Response) => paused,
        };
        let seen = Some(paused.get()).filter(|it| *it > 0 && stream.repeats_paused(body));
        Self {
            stream,
            body,
            paused,
            seen: seen.unwrap_or(0),
        }
    }

    fn end(&self, verdict: Verdict) -> Verdict {
        self.paused.set(match verdict {
            Verdict::Pause => self.paused.get() + self.size(),
            Verdict::Continue | Verdict::Discard => 0,
        });
        verdict
    }
}

impl Chunk for Piece<'_> {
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
