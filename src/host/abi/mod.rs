//! The proxy-wasm calls, behind safe functions that take bytes and never panic.

mod imports;

use std::ptr::{null, null_mut};

use idempotency_core::metric_names::MetricKind;
use idempotency_core::model::{Callout, Headers, Millis, Reply, Response, UnreadableProperty};

use crate::wire::pairs;
use imports::*;
pub use imports::{Action, BufferType, LogLevel, MapType, StreamType};

/// A map with no pairs.
const NO_PAIRS: &[u8] = &[0; 4];

/// The process's monotonic clock. Unlike an `Instant`, it means the same on every worker.
pub fn now() -> Millis {
    const MONOTONIC: u32 = 1;
    let mut nanos = 0;
    // SAFETY: the host writes one u64 through a valid pointer.
    unsafe { clock_time_get(MONOTONIC, 0, &raw mut nanos) };
    nanos / 1_000_000
}

/// Runs a host call that hands back bytes.
fn receive(call: impl FnOnce(OutPtr, *mut usize) -> u32) -> Result<Vec<u8>, u32> {
    let (mut data, mut size) = (null_mut(), 0);
    match call(&raw mut data, &raw mut size) {
        OK if data.is_null() || size == 0 => Ok(Vec::new()),
        // SAFETY: the host filled exactly `size` bytes, from our allocator, and gave them to us.
        OK => Ok(unsafe { Vec::from_raw_parts(data, size, size) }),
        status => Err(status),
    }
}

// SAFETY, for every block below: each pointer comes with the length of a live slice, or from
// `receive`, and the host keeps none of them past the call.

pub fn headers(map: MapType) -> Option<Headers> {
    let bytes = receive(|data, size| unsafe { proxy_get_header_map_pairs(map, data, size) });
    pairs::decode(bytes.ok()?)
}

pub fn set_headers<'a>(
    map: MapType,
    lines: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone,
) -> bool {
    let bytes = pairs::encode(lines);
    unsafe { proxy_set_header_map_pairs(map, bytes.as_ptr(), bytes.len()) == OK }
}

pub fn add_header(map: MapType, name: &str, value: &str) -> bool {
    let (text, length) = (name.as_ptr(), name.len());
    unsafe { proxy_add_header_map_value(map, text, length, value.as_ptr(), value.len()) == OK }
}

pub fn remove_header(map: MapType, name: &str) -> bool {
    unsafe { proxy_remove_header_map_value(map, name.as_ptr(), name.len()) == OK }
}

/// Shorter than `most` if the host has less, or fails.
pub fn buffer(buffer: BufferType, start: usize, most: usize) -> Vec<u8> {
    if most == 0 {
        return Vec::new();
    }
    receive(|data, size| unsafe { proxy_get_buffer_bytes(buffer, start, most, data, size) })
        .unwrap_or_default()
}

/// Replaces the first `replaced` bytes.
pub fn replace_front(buffer: BufferType, replaced: usize, bytes: &[u8]) -> bool {
    unsafe { proxy_set_buffer_bytes(buffer, 0, replaced, bytes.as_ptr(), bytes.len()) == OK }
}

pub fn append(buffer: BufferType, bytes: &[u8]) -> bool {
    const END: usize = i32::MAX as usize;
    unsafe { proxy_set_buffer_bytes(buffer, END, 0, bytes.as_ptr(), bytes.len()) == OK }
}

/// `path` has a NUL between its names.
pub fn property(path: &str) -> Result<Option<Vec<u8>>, UnreadableProperty> {
    match receive(|data, size| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, size) })
    {
        Ok(value) => Ok(Some(value)),
        Err(NOT_FOUND) => Ok(None),
        Err(_) => Err(UnreadableProperty),
    }
}

pub fn integer_property(path: &str) -> Option<u64> {
    Some(u64::from_le_bytes(property(path).ok()??.try_into().ok()?))
}

/// Sets `wasm.<name>` in the stream's filter state.
pub fn set_filter_state(name: &str, value: &[u8]) {
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
}

pub fn register_queue(name: &str) -> Option<u32> {
    let mut queue = 0;
    (unsafe { proxy_register_shared_queue(name.as_ptr(), name.len(), &mut queue) } == OK)
        .then_some(queue)
}

pub fn enqueue(queue: u32, message: &[u8]) -> bool {
    unsafe { proxy_enqueue_shared_queue(queue, message.as_ptr(), message.len()) == OK }
}

/// `None` once the queue is empty.
pub fn dequeue(queue: u32) -> Option<Vec<u8>> {
    receive(|data, size| unsafe { proxy_dequeue_shared_queue(queue, data, size) }).ok()
}

pub fn resume(stream: StreamType) {
    proxy_continue_stream(stream);
}

pub fn close(stream: StreamType) {
    proxy_close_stream(stream);
}

pub fn done() {
    proxy_done();
}

/// Makes later calls apply to this context. False if it is gone.
pub fn set_effective_context(context: u32) -> bool {
    proxy_set_effective_context(context) == OK
}

/// `None` stops the ticks.
pub fn set_tick_period(period: Option<Millis>) {
    proxy_set_tick_period_milliseconds(period.unwrap_or(0) as u32);
}

pub fn log(level: LogLevel, line: &str) {
    unsafe { proxy_log(level, line.as_ptr(), line.len()) };
}

pub fn define_metric(kind: MetricKind, name: &str) -> Option<u32> {
    let kind = match kind {
        MetricKind::Counter => 0,
        MetricKind::Gauge => 1,
        MetricKind::Histogram => 2,
    };
    let mut id = 0;
    (unsafe { proxy_define_metric(kind, name.as_ptr(), name.len(), &mut id) } == OK).then_some(id)
}

/// Sets a gauge, or adds a value to a histogram.
pub fn record_metric(id: Option<u32>, value: u64) {
    if let Some(id) = id {
        proxy_record_metric(id, value);
    }
}

pub fn add_to_metric(id: u32, change: i64) {
    proxy_increment_metric(id, change);
}

/// With its version. A key that was never set is empty, and has none.
pub fn shared_value(key: &str) -> Option<(Vec<u8>, Option<u32>)> {
    let (text, length, mut version) = (key.as_ptr(), key.len(), 0);
    match receive(|data, size| unsafe {
        proxy_get_shared_data(text, length, data, size, &mut version)
    }) {
        Ok(value) => Some((value, Some(version))),
        Err(NOT_FOUND) => Some((Vec::new(), None)),
        Err(_) => None,
    }
}

/// False if the key has another version by now.
pub fn set_shared_value(key: &str, value: &[u8], version: u32) -> Option<bool> {
    let (text, length) = (key.as_ptr(), key.len());
    match unsafe { proxy_set_shared_data(text, length, value.as_ptr(), value.len(), version) } {
        OK => Some(true),
        VERSION_MISMATCH => Some(false),
        _ => None,
    }
}

/// Has Envoy answer the request by itself, with no header of ours.
pub fn reply_locally(status: u16, body: &[u8]) {
    const NO_GRPC_STATUS: i32 = -1;
    unsafe {
        proxy_send_local_response(
            status.into(),
            null(),
            0,
            body.as_ptr(),
            body.len(),
            NO_PAIRS.as_ptr(),
            NO_PAIRS.len(),
            NO_GRPC_STATUS,
        )
    };
}

/// Returns Envoy's token for the callout, or why it refused. The root gets the reply.
pub fn call(callout: &Callout) -> Result<u32, &'static str> {
    let (headers, body) = (
        pairs::encode(callout.request.headers.iter()),
        &callout.request.body,
    );
    let mut token = 0;
    let status = unsafe {
        proxy_http_call(
            callout.cluster.as_ptr(),
            callout.cluster.len(),
            headers.as_ptr(),
            headers.len(),
            body.as_ptr(),
            body.len(),
            // Envoy's callout client would drop trailers.
            NO_PAIRS.as_ptr(),
            NO_PAIRS.len(),
            callout.timeout.try_into().unwrap_or(u32::MAX),
            &mut token,
        )
    };
    match status {
        OK => Ok(token),
        BAD_ARGUMENT => Err(Callout::NO_CLUSTER),
        _ => Err(Callout::NO_ENDPOINT),
    }
}

/// The reply to the callout whose callback is running. One that was reset has no headers.
pub fn call_reply(headers: usize, body_size: usize, trailers: usize) -> Reply {
    let read = || {
        let mut response = Response::from_head(self::headers(MapType::CalloutHeaders)?)?;
        response.body = buffer(BufferType::CalloutBody, 0, body_size).into();
        if trailers > 0 {
            response.trailers = self::headers(MapType::CalloutTrailers).unwrap_or_default();
        }
        (response.body.len() == body_size).then_some(response)
    };
    let response = if headers > 0 { read() } else { None };
    response.map_or(Reply::Broken, Reply::Answered)
}
