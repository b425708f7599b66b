//! One HTTP stream. Once it has ended, reads find nothing and changes fail.
//!
//! SAFETY, for every call here: invariants 1 to 4.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use idempotency_core::model::{Callout, Headers, Response};

use super::{Alarm, Bytes, Line, Pointer, Stat, calls, copy_lines, copy_pieces};

const DYNAMIC_METADATA: u32 = 0;
const LOCAL_RESET: u32 = 0;

#[derive(Clone, Copy)]
pub enum Map {
    Request = 0,
    Response = 2,
    ResponseTrailers = 3,
}

/// The piece of a body that the running hook is about.
#[derive(Clone, Copy)]
pub enum Body {
    Request = 0,
    Response = 2,
}

/// What a hook tells Envoy.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Continue,
    /// Envoy keeps the body meanwhile. Past its buffer limit, it slows the sender down.
    Pause,
    /// Pause, and drop this piece of the body.
    Discard,
}

pub struct Stream {
    filter: Cell<Pointer>,
    /// What `hooks` made of this filter's config.
    pub(super) plugin: Pointer,
}

impl Stream {
    pub(super) fn new(filter: Pointer, plugin: Pointer) -> Self {
        let filter = Cell::new(filter);
        Self { filter, plugin }
    }

    pub(super) fn end(&self) {
        self.filter.set(null_mut());
    }

    fn call<T: Default>(&self, call: impl FnOnce(Pointer) -> T) -> T {
        match self.filter.get() {
            filter if filter.is_null() => T::default(),
            filter => call(filter),
        }
    }

    fn bytes(&self, read: impl FnOnce(Pointer, &mut Bytes) -> bool) -> Option<Vec<u8>> {
        let mut value = Bytes::NONE;
        let is_found = self.call(|filter| read(filter, &mut value));
        is_found.then(|| unsafe { value.get() }.to_vec())
    }

    /// Lends the lines, from the stack if there are few.
    fn with_lines<T>(&self, map: Map, read: impl FnOnce(&[Line]) -> T) -> Option<T> {
        self.call(|filter| unsafe {
            let count = calls::http_get_headers_size(filter, map as u32);
            let (mut few, mut many) = ([MaybeUninit::<Line>::uninit(); 32], Vec::new());
            let lines = few.get_mut(..count).unwrap_or_else(|| {
                many.resize(count, MaybeUninit::uninit());
                &mut many
            });
            calls::http_get_headers(filter, map as u32, lines.as_mut_ptr().cast())
                .then(|| read(lines.assume_init_ref()))
        })
    }

    /// False only if the request surely has none of them.
    pub fn may_have_header(&self, names: &[String]) -> bool {
        let is_named = |line: &Line| {
            names
                .iter()
                .any(|it| it.as_bytes() == unsafe { line.name.get() })
        };
        self.with_lines(Map::Request, |lines| lines.iter().any(is_named)) != Some(false)
    }

    pub fn headers(&self, map: Map) -> Option<Headers> {
        self.with_lines(map, |lines| unsafe { copy_lines(lines) })
    }

    /// `None` removes it.
    pub fn set_header(&self, map: Map, name: &str, value: Option<&str>) -> bool {
        let value = value.map_or(Bytes::NONE, Bytes::of);
        self.call(|it| unsafe { calls::http_set_header(it, map as u32, Bytes::of(name), value) })
    }

    pub fn body_size(&self, body: Body) -> usize {
        self.call(|it| unsafe { calls::http_get_body_size(it, body as u32) })
    }

    /// Whether the piece starts with all that this filter has paused, because an earlier filter
    /// has paused too.
    pub fn repeats_paused(&self, body: Body) -> bool {
        self.call(|filter| match body {
            Body::Request => unsafe { calls::http_received_buffered_request_body(filter) },
            Body::Response => unsafe { calls::http_received_buffered_response_body(filter) },
        })
    }

    /// All but the first `skip` bytes.
    pub fn read_body(&self, body: Body, skip: usize) -> Option<Vec<u8>> {
        self.call(|filter| unsafe {
            let count = calls::http_get_body_chunks_size(filter, body as u32);
            let mut pieces = vec![Bytes::NONE; count];
            calls::http_get_body_chunks(filter, body as u32, pieces.as_mut_ptr())
                .then(|| copy_pieces(&pieces, skip))
        })
    }

    pub fn clear_body(&self, body: Body) -> bool {
        self.call(|it| unsafe { calls::http_drain_body(it, body as u32, usize::MAX) })
    }

    pub fn append_body(&self, body: Body, bytes: &[u8]) -> bool {
        self.call(|it| unsafe { calls::http_append_body(it, body as u32, Bytes::of(bytes)) })
    }

    pub fn raise_buffer_limit(&self, limit: u64) {
        // Zero is no limit.
        if (1..limit).contains(&self.call(|it| unsafe { calls::http_get_buffer_limit(it) })) {
            self.call(|it| unsafe { calls::http_set_buffer_limit(it, limit) });
        }
    }

    /// Answers with exactly this. It passes the other filters, and not this one.
    pub fn reply(&self, response: &Response) {
        let (mut digits, body) = (itoa::Buffer::new(), response.body.as_slice());
        let status = (&b":status"[..], digits.format(response.status).as_bytes());
        let lines = [status].into_iter().chain(response.headers.iter());
        let lines: Vec<_> = lines.map(Line::of).collect();
        let trailers: Vec<_> = response.trailers.iter().map(Line::of).collect();
        let ends = trailers.is_empty();
        self.call(|it| unsafe {
            calls::http_send_response_headers(
                it,
                lines.as_ptr(),
                lines.len(),
                ends && body.is_empty(),
            )
        });
        if !body.is_empty() {
            self.call(|it| unsafe { calls::http_send_response_data(it, Bytes::of(body), ends) });
        }
        if !ends {
            let (start, count) = (trailers.as_ptr(), trailers.len());
            self.call(|it| unsafe { calls::http_send_response_trailers(it, start, count) });
        }
    }

    /// Answers as Envoy itself does: with the route's headers, through `local_reply_config`, and in
    /// place of any response that has not begun to go out.
    pub fn reply_locally(&self, response: &Response) {
        let lines = response
            .headers
            .iter()
            .filter(|it| it.0 != b"content-length");
        let lines: Vec<_> = lines.map(Line::of).collect();
        let (status, body) = (response.status.into(), Bytes::of(response.body.as_slice()));
        let details = Bytes::of("idempotency_refused");
        self.call(|it| unsafe {
            calls::http_send_response(it, status, lines.as_ptr(), lines.len(), body, details)
        });
    }

    pub fn resume_request(&self) {
        self.call(|it| unsafe { calls::http_filter_continue_decoding(it) });
    }

    pub fn resume_response(&self) {
        self.call(|it| unsafe { calls::http_filter_continue_encoding(it) });
    }

    pub fn reset(&self) {
        let details = Bytes::of("idempotency_failed_closed");
        self.call(|it| unsafe { calls::http_filter_reset_stream(it, LOCAL_RESET, details) });
    }

    /// Returns the callout's id, or why Envoy refused it. It ends, unreported, with this stream.
    pub fn call_out(&self, callout: &Callout) -> Result<u64, &'static str> {
        const CLUSTER_NOT_FOUND: u32 = 2;
        let lines: Vec<_> = callout.request.headers.iter().map(Line::of).collect();
        let (cluster, body) = (
            Bytes::of(&*callout.cluster),
            Bytes::of(&callout.request.body),
        );
        let (mut id, timeout) = (0, callout.timeout);
        let result = self.call(|it| unsafe {
            let (start, count) = (lines.as_ptr(), lines.len());
            Some(calls::http_filter_http_callout(
                it, &mut id, cluster, start, count, body, timeout,
            ))
        });
        match result {
            Some(0) => Ok(id),
            Some(CLUSTER_NOT_FOUND) => Err("no cluster of that name"),
            _ => Err("no healthy endpoint, or an open circuit breaker"),
        }
    }

    pub fn text(&self, attribute: u32) -> Option<Vec<u8>> {
        self.bytes(|it, value| unsafe {
            calls::http_filter_get_attribute_string(it, attribute, value)
        })
    }

    /// The one that its route leads to.
    pub fn cluster(&self) -> Option<Vec<u8>> {
        self.bytes(|filter, name| unsafe { calls::http_get_cluster_name(filter, name) })
    }

    pub fn integer(&self, attribute: u32) -> Option<u64> {
        let mut value = 0;
        self.call(|it| unsafe { calls::http_filter_get_attribute_int(it, attribute, &mut value) })
            .then_some(value)
    }

    pub fn flag(&self, attribute: u32) -> bool {
        let mut value = false;
        self.call(|it| unsafe { calls::http_filter_get_attribute_bool(it, attribute, &mut value) })
            && value
    }

    /// Whether a namespace of the dynamic metadata has this member, or with `None`, any.
    pub fn has_metadata(&self, namespace: &str, member: Option<&str>) -> bool {
        let namespace = Bytes::of(namespace);
        self.call(|filter| unsafe {
            let count = calls::http_get_metadata_keys_count(filter, DYNAMIC_METADATA, namespace);
            let mut names = vec![Bytes::NONE; count];
            count > 0
                && calls::http_get_metadata_keys(
                    filter,
                    DYNAMIC_METADATA,
                    namespace,
                    names.as_mut_ptr(),
                )
                && member.is_none_or(|it| names.iter().any(|name| name.get() == it.as_bytes()))
        })
    }

    pub fn metadata_text(&self, namespace: &str, member: &str) -> Option<Vec<u8>> {
        let (namespace, member) = (Bytes::of(namespace), Bytes::of(member));
        self.bytes(|it, value| unsafe {
            calls::http_get_metadata_string(it, DYNAMIC_METADATA, namespace, member, value)
        })
    }

    pub fn filter_state(&self, name: &str) -> Option<Vec<u8>> {
        self.bytes(|it, value| unsafe {
            calls::http_get_filter_state_typed(it, Bytes::of(name), value)
        })
    }

    /// Each name can be set once.
    pub fn set_filter_state(&self, name: &str, value: &[u8]) {
        let (name, value) = (Bytes::of(name), Bytes::of(value));
        self.call(|it| unsafe { calls::http_set_filter_state_bytes(it, name, value) });
    }

    pub fn tag_span(&self, name: &str, value: &str) {
        self.call(|filter| unsafe {
            let span = calls::http_get_active_span(filter);
            if !span.is_null() {
                calls::http_span_set_tag(span, Bytes::of(name), Bytes::of(value));
            }
        });
    }

    /// Only Envoy's own threads can add to a histogram, so it takes a stream.
    pub fn record(&self, histogram: Stat, value: u64) {
        self.call(|it| unsafe {
            calls::http_filter_record_histogram_value(it, histogram.id, null(), 0, value)
        });
    }

    pub fn alarm(&self) -> Option<Alarm> {
        let scheduler = self.call(|it| unsafe { Some(calls::http_filter_scheduler_new(it)) })?;
        (!scheduler.is_null()).then(|| Alarm {
            scheduler,
            commit: calls::http_filter_scheduler_commit,
            delete: calls::http_filter_scheduler_delete,
        })
    }
}
