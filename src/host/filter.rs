//! The `filter` role's side of one HTTP stream: it reports the stream's callbacks to the worker, and
//! tells Envoy whether each part may pass.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use idempotency_core::model::{Response, StreamId};
use idempotency_core::{Admission, Chunk, Exclusive, Flow, Progress};

use super::abi::{self, Action, BufferType, MapType, StreamType};
use super::driver::Driver;
use super::handover::{BODY_RECIPIENT, BodyRecipient, READER_MARK};
use super::properties::{StreamProperties, responder, responder_at_close};
use super::reply;

pub struct Filter {
    context: u32,
    driver: Rc<Exclusive<Driver>>,
    /// `None` unless the request is keyed.
    stream: Option<KeyedRequest>,
}

#[derive(Default)]
struct KeyedRequest {
    id: StreamId,
    /// Envoy will route the request itself, so it needs its own copy of the body.
    inline: bool,
    /// A reader reports the body, so our own callbacks, if Envoy makes any, only pause.
    by_reader: bool,
    /// Envoy failed to hand over part of the body. No more is reported, so the worker never takes
    /// a part for the whole.
    missed_bytes: bool,
    /// How much of Envoy's buffer has been reported. While paused, it keeps earlier chunks.
    reported: usize,
    /// Whether a piece of the request's body, and of the response's, has been paused.
    paused_request: bool,
    paused_response: bool,
    /// Our own reply is passing through, and this is its body.
    reply: Option<Arc<Vec<u8>>>,
}

impl Filter {
    pub fn new(context: u32, driver: Rc<Exclusive<Driver>>) -> Self {
        Self {
            context,
            driver,
            stream: None,
        }
    }

    /// Runs `work` if the request is keyed. Otherwise everything passes.
    fn drive(&mut self, work: impl FnOnce(&mut KeyedRequest, &mut Driver) -> Action) -> Action {
        let Some(stream) = &mut self.stream else {
            return Action::Continue;
        };
        let action = self.driver.ask(|driver| {
            let action = work(stream, driver);
            driver.leave_stream(self.context);
            action
        });
        action.unwrap_or_else(fail_closed)
    }

    fn admit(
        driver: &mut Driver,
        context: u32,
        end: bool,
    ) -> Option<(Action, Option<KeyedRequest>)> {
        // One call for them all is quicker than one for each name that matters.
        let headers = abi::headers(MapType::HttpRequestHeaders)?;
        if !driver.may_be_keyed(&headers) {
            return Some((Action::Continue, None));
        }
        let (now, id) = (driver.now(), context.into());
        let admission =
            (driver.worker).on_request(now, id, headers, !end, &StreamProperties::default());
        driver.leave_stream(context);
        let mut stream = KeyedRequest {
            id,
            ..KeyedRequest::default()
        };
        Some(match admission {
            Admission::Pass => (Action::Continue, None),
            Admission::Watch => (Action::Continue, Some(stream)),
            Admission::Strip { names, watch } => {
                let remove = |name: &&str| abi::remove_header(MapType::HttpRequestHeaders, name);
                (
                    continue_if(names.iter().all(remove)),
                    watch.then_some(stream),
                )
            }
            Admission::Hold { inline } => {
                let by_reader = !end && matches!(abi::property(READER_MARK), Ok(Some(_)));
                let is_wanted = driver.worker.progress(id) == Progress::Held;
                let recipient = BodyRecipient {
                    queue: driver.queue,
                    stream: context,
                    inline: inline && is_wanted,
                    is_wanted,
                };
                if by_reader && let Ok(recipient) = postcard::to_stdvec(&recipient) {
                    abi::set_filter_state(BODY_RECIPIENT, &recipient);
                }
                (stream.inline, stream.by_reader) = (inline, by_reader);
                (Action::Pause, Some(stream))
            }
        })
    }
}

impl KeyedRequest {
    /// False if Envoy did not hand over every byte.
    fn report_body(&self, driver: &mut Driver, new: Range<usize>, end: bool) -> bool {
        if self.by_reader || self.missed_bytes || !driver.worker.wants_request_body(self.id) {
            return true;
        }
        let chunk = abi::buffer(BufferType::HttpRequestBody, new.start, new.len());
        let is_whole = new.start + chunk.len() == new.end;
        if is_whole {
            let now = driver.now();
            driver.worker.on_request_body(now, self.id, chunk, end);
        }
        is_whole
    }
}

/// For a state that Envoy should never produce.
fn fail_closed() -> Action {
    abi::close(StreamType::HttpRequest);
    Action::Pause
}

fn continue_if(is_edited: bool) -> Action {
    match is_edited {
        true => Action::Continue,
        false => fail_closed(),
    }
}

fn action(flow: Flow) -> Action {
    match flow {
        Flow::Pass => Action::Continue,
        Flow::Hold => Action::Pause,
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        let context = self.context;
        if let Some(KeyedRequest { id, inline, .. }) = self.stream.take() {
            // Only now can the stream's properties be read. If the driver is busy, they go unread.
            self.driver.ask(|driver| {
                if inline {
                    let now = driver.now();
                    driver.worker.before_close(now, id, responder_at_close);
                }
            });
            self.driver.run(move |driver| {
                driver.replies.remove(&id);
                let now = match driver.worker.progress(id) {
                    Progress::Answered => driver.last_known_time(),
                    _ => driver.now(),
                };
                driver.worker.on_close(now, id);
                driver.leave_stream(context);
            });
        }
    }
}

impl Filter {
    pub fn on_request_headers(&mut self, end: bool) -> Action {
        let admitted = (self.driver).ask(|driver| Self::admit(driver, self.context, end));
        let Some((action, stream)) = admitted.flatten() else {
            return fail_closed();
        };
        self.stream = stream;
        action
    }

    pub fn on_request_body(&mut self, size: usize, end: bool) -> Action {
        self.drive(|stream, driver| {
            if driver.worker.progress(stream.id) == Progress::GoneOn {
                stream.missed_bytes |= !stream.report_body(driver, 0..size, end);
                return match stream.paused_request && size > 0 {
                    true => driver.pass_by_resuming(stream.id, StreamType::HttpRequest),
                    false => Action::Continue,
                };
            }
            stream.paused_request = true;
            if stream.by_reader {
                return Action::Pause;
            }
            if !stream.report_body(driver, stream.reported..size, end) {
                return fail_closed();
            }
            // Envoy's copy is needed only to route the request, and counts toward its limit. After a
            // pause, so does the next piece, before this filter sees it.
            let routed = stream.inline && driver.worker.progress(stream.id) == Progress::Held;
            let emptied = !routed && abi::replace_front(BufferType::HttpRequestBody, size, b"");
            stream.reported = if emptied { 0 } else { size };
            if emptied {
                Action::Discard
            } else {
                Action::Pause
            }
        })
    }

    /// With trailers, no body callback is marked as the last.
    pub fn on_request_trailers(&mut self) -> Action {
        self.drive(|stream, driver| {
            stream.report_body(driver, 0..0, true);
            match driver.worker.progress(stream.id) {
                Progress::GoneOn => Action::Continue,
                Progress::Held | Progress::Answered => Action::Pause,
            }
        })
    }

    pub fn on_response_headers(&mut self, end: bool) -> Action {
        self.drive(|stream, driver| {
            if let Some((mut response, is_local)) = driver.replies.remove(&stream.id) {
                if is_local {
                    reply::add_route_headers(&mut response);
                }
                let is_set = reply::set_head(&response, end);
                stream.reply = Some(response.body);
                return continue_if(is_set);
            }
            let read = || {
                let head = Response::from_head(abi::headers(MapType::HttpResponseHeaders)?)?;
                Some((head, responder()))
            };
            let edit = |name: &str, value: Option<&str>| {
                match value {
                    Some(value) => abi::add_header(MapType::HttpResponseHeaders, name, value),
                    None => abi::remove_header(MapType::HttpResponseHeaders, name),
                };
            };
            let now = driver.now();
            action((driver.worker).on_response_head(now, stream.id, end, read, edit))
        })
    }

    pub fn on_response_body(&mut self, size: usize, end: bool) -> Action {
        self.drive(|stream, driver| {
            let mut chunk = ResponseChunk(size);
            if let Some(body) = &mut stream.reply {
                return continue_if(chunk.replace(&std::mem::take(body)));
            }
            let now = driver.now();
            let flow = (driver.worker).on_response_body(now, stream.id, &mut chunk, end);
            if flow == Flow::Pass && stream.paused_response && size > 0 {
                return driver.pass_by_resuming(stream.id, StreamType::HttpResponse);
            }
            stream.paused_response |= flow == Flow::Hold;
            action(flow)
        })
    }

    pub fn on_response_trailers(&mut self) -> Action {
        self.drive(|stream, driver| {
            let now = driver.now();
            let read = || abi::headers(MapType::HttpResponseTrailers).unwrap_or_default();
            let remove = |name: &str| _ = abi::remove_header(MapType::HttpResponseTrailers, name);
            action((driver.worker).on_response_trailers(now, stream.id, read, remove))
        })
    }
}

/// The response bytes of the running callback. This holds only their length.
struct ResponseChunk(usize);

impl Chunk for ResponseChunk {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self) -> Option<Vec<u8>> {
        let bytes = abi::buffer(BufferType::HttpResponseBody, 0, self.0);
        (bytes.len() == self.0).then_some(bytes)
    }

    fn replace(&mut self, bytes: &[u8]) -> bool {
        abi::replace_front(BufferType::HttpResponseBody, self.0, bytes)
    }

    fn append(&mut self, bytes: &[u8]) {
        abi::append(BufferType::HttpResponseBody, bytes);
    }
}
