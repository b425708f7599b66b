//! Host calls that return errors and take bytes, where the SDK's would panic or want `&str`.

use std::ptr::null_mut;
use std::time::Duration;

use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, MapType, Status, StreamType};

use crate::wire::pairs;
use idempotency_core::model::{Callout, Headers, Millis, Reply, Response, UnreadableProperty};

const OK: u32 = Status::Ok as u32;
const NOT_FOUND: u32 = Status::NotFound as u32;

/// Where the host puts a pointer to the bytes that it hands back.
type OutPtr = *mut *mut u8;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_get_header_map_pairs(map: MapType, data: OutPtr, size: *mut usize) -> u32;
    fn proxy_set_header_map_pairs(map: MapType, data: *const u8, size: usize) -> u32;
    fn proxy_get_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        data: OutPtr,
        size: *mut usize,
    ) -> u32;
    fn proxy_add_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        size: usize,
    ) -> u32;
    fn proxy_remove_header_map_value(map: MapType, name: *const u8, name_size: usize) -> u32;
    fn proxy_get_buffer_bytes(
        buffer: BufferType,
        start: usize,
        most: usize,
        data: OutPtr,
        size: *mut usize,
    ) -> u32;
    fn proxy_set_buffer_bytes(
        buffer: BufferType,
        start: usize,
        replaced: usize,
        data: *const u8,
        size: usize,
    ) -> u32;
    fn proxy_get_property(path: *const u8, path_size: usize, data: OutPtr, size: *mut usize)
    -> u32;
    fn proxy_set_property(path: *const u8, path_size: usize, value: *const u8, size: usize) -> u32;
    fn proxy_dequeue_shared_queue(queue: u32, data: OutPtr, size: *mut usize) -> u32;
    safe fn proxy_continue_stream(stream: StreamType) -> u32;
    safe fn proxy_close_stream(stream: StreamType) -> u32;
    safe fn proxy_done() -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, nanos: *mut u64) -> u32;
}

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

/// True when in doubt, so that the caller takes the careful path.
pub fn may_have_header(map: MapType, name: &str) -> bool {
    let (text, length) = (name.as_ptr(), name.len());
    receive(|data, size| unsafe { proxy_get_header_map_value(map, text, length, data, size) })
        != Err(NOT_FOUND)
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

/// Unlike the SDK's, this tells an empty message from an empty queue.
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

/// Must be called from a root callback: the SDK gives the reply to whichever context is active.
/// Returns Envoy's token for the callout, or why it refused.
pub fn call(callout: &Callout) -> Result<u32, &'static str> {
    // SAFETY: these need not be UTF-8, but the SDK only copies their bytes to the host. It has no
    // form of this call that takes bytes, and a raw call's reply would make it panic.
    let text = |bytes| unsafe { str::from_utf8_unchecked(bytes) };
    let lines = callout.request.headers.iter();
    let headers = lines
        .map(|(name, value)| (text(name), text(value)))
        .collect();
    let timeout = Duration::from_millis(callout.timeout);
    let body = Some(callout.request.body.as_slice());
    // Envoy's callout client would drop trailers.
    match hostcalls::dispatch_http_call(&callout.cluster, headers, body, Vec::new(), timeout) {
        Ok(token) => Ok(token),
        Err(Status::BadArgument) => Err(Callout::NO_CLUSTER),
        Err(_) => Err(Callout::NO_ENDPOINT),
    }
}

/// The reply to the callout whose callback is running. One that was reset has no headers.
pub fn call_reply(headers: usize, body_size: usize, trailers: usize) -> Reply {
    let read = || {
        let mut response = Response::from_head(self::headers(MapType::HttpCallResponseHeaders)?)?;
        response.body = buffer(BufferType::HttpCallResponseBody, 0, body_size).into();
        if trailers > 0 {
            response.trailers =
                self::headers(MapType::HttpCallResponseTrailers).unwrap_or_default();
        }
        (response.body.len() == body_size).then_some(response)
    };
    let response = if headers > 0 { read() } else { None };
    response.map_or(Reply::Broken, Reply::Answered)
}
