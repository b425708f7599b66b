//! The functions that Envoy calls, without their common prefix.
//!
//! SAFETY, for every hook: Envoy gives back the pointers that the `new` hooks returned, on the
//! thread that made them, and none after its `destroy` hook.

use std::ptr::null;
use std::rc::Rc;
use std::sync::Arc;

use idempotency_core::model::{Reply, Response};

use super::{Bytes, Connection, Level, Line, Pointer, Stats, Stream, Verdict};
use super::{contain, copy_lines, copy_pieces, log, slice};
use crate::filter::Filter;
use crate::guard::Guarded;
use crate::plugin::Plugin;

macro_rules! export {
    ($(fn $name:ident($($parameter:tt: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? $body
    )*};
}

/// # Safety
/// `pointer` is from `Rc::into_raw`, and not yet given up.
unsafe fn share<T>(pointer: *const T) -> Rc<T> {
    unsafe {
        Rc::increment_strong_count(pointer);
        Rc::from_raw(pointer)
    }
}

/// Runs a stream's hook. If it panics, that stream is reset.
unsafe fn on_stream(filter: *const Filter, hook: impl FnOnce(&Rc<Filter>) -> Verdict) -> Verdict {
    let filter = unsafe { share(filter) };
    contain(|| hook(&filter)).unwrap_or_else(|| {
        log(Level::Error, "a fault in the module has reset a request");
        filter.stream.reset();
        Verdict::Discard
    })
}

/// Runs a connection's hook, which says whether the bytes go on. If it panics, that connection is closed.
unsafe fn on_connection(guarded: *const Guarded, hook: impl FnOnce(&Rc<Guarded>) -> bool) -> u32 {
    let guarded = unsafe { share(guarded) };
    let goes_on = contain(|| hook(&guarded)).unwrap_or_else(|| {
        log(
            Level::Error,
            "a fault in the module has closed a connection",
        );
        guarded.connection.close();
        false
    });
    u32::from(!goes_on)
}

/// For headers and trailers: `Continue` or `StopIteration`.
fn head_status(verdict: Verdict) -> u32 {
    u32::from(verdict != Verdict::Continue)
}

/// `Continue`, `StopIterationAndWatermark` or `StopIterationNoBuffer`.
fn body_status(verdict: Verdict) -> u32 {
    match verdict {
        Verdict::Continue => 0,
        Verdict::Pause => 2,
        Verdict::Discard => 3,
    }
}

/// Envoy always runs `stream_complete` first, unless the stream never started.
unsafe fn end_stream(filter: *const Filter) {
    let filter = unsafe { share(filter) };
    contain(|| filter.on_close());
    filter.stream.end();
}

unsafe fn end_connection(guarded: *const Guarded) {
    let guarded = unsafe { share(guarded) };
    guarded.connection.end();
    contain(|| guarded.on_close());
}

export! {
    fn program_init() -> *const u8 {
        c"v0.1.0".as_ptr().cast()
    }

    fn http_filter_config_new(config: Pointer, _: Bytes, settings: Bytes) -> *const Plugin {
        match contain(|| Plugin::load(unsafe { settings.get() }, Stats::new(config))) {
            Some(Ok(plugin)) => return Box::into_raw(Box::new(plugin)),
            Some(Err(error)) => log(Level::Error, &format!("invalid configuration: {error}")),
            None => {}
        }
        null()
    }

    fn http_filter_config_destroy(plugin: *mut Plugin) {
        if !plugin.is_null() {
            contain(|| drop(unsafe { Box::from_raw(plugin) }));
        }
    }

    fn http_filter_new(plugin: Pointer, filter: Pointer) -> *const Filter {
        let mut filter = Filter::new(Stream::new(filter, plugin));
        contain(|| filter.find_place());
        Rc::into_raw(Rc::new(filter))
    }

    fn http_filter_request_headers(_: Pointer, filter: *const Filter, end: bool) -> u32 {
        let report = |filter: &Rc<Filter>| {
            filter.on_request_headers(unsafe { &*filter.stream.plugin.cast::<Plugin>() }, end)
        };
        head_status(unsafe { on_stream(filter, report) })
    }

    fn http_filter_request_body(_: Pointer, filter: *const Filter, end: bool) -> u32 {
        body_status(unsafe { on_stream(filter, |it| it.on_request_body(end)) })
    }

    fn http_filter_request_trailers(_: Pointer, filter: *const Filter) -> u32 {
        head_status(unsafe { on_stream(filter, |it| it.on_request_trailers()) })
    }

    fn http_filter_response_headers(_: Pointer, filter: *const Filter, end: bool) -> u32 {
        head_status(unsafe { on_stream(filter, |it| it.on_response_headers(end)) })
    }

    fn http_filter_response_body(_: Pointer, filter: *const Filter, end: bool) -> u32 {
        body_status(unsafe { on_stream(filter, |it| it.on_response_body(end)) })
    }

    fn http_filter_response_trailers(_: Pointer, filter: *const Filter) -> u32 {
        head_status(unsafe { on_stream(filter, |it| it.on_response_trailers()) })
    }

    fn http_filter_scheduled(_: Pointer, filter: *const Filter, _: u64) {
        // The stream only lends its alarm, so a panic here is not its own.
        let filter = unsafe { share(filter) };
        contain(|| filter.on_alarm());
    }

    fn http_filter_http_callout_done(
        _: Pointer,
        filter: *const Filter,
        id: u64,
        result: u32,
        lines: *const Line,
        line_count: usize,
        pieces: *const Bytes,
        piece_count: usize,
    ) {
        let read = || unsafe {
            let head = Response::from_head(copy_lines(slice(lines, line_count)))?;
            let body = Arc::new(copy_pieces(slice(pieces, piece_count), 0));
            Some(Reply::Answered(Response { body, ..head }))
        };
        let report = |filter: &Rc<Filter>| {
            let reply = (result == 0).then(read).flatten();
            filter.on_callout(id, reply.unwrap_or(Reply::Broken));
            Verdict::Continue
        };
        unsafe { on_stream(filter, report) };
    }

    fn http_filter_stream_complete(_: Pointer, filter: *const Filter) {
        unsafe { end_stream(filter) }
    }

    fn http_filter_destroy(filter: *const Filter) {
        let filter = unsafe { Rc::from_raw(filter) };
        filter.stream.end();
        contain(move || filter.on_close());
    }

    // Envoy refuses a module without these.
    fn http_filter_http_stream_headers() {}
    fn http_filter_http_stream_data() {}
    fn http_filter_http_stream_trailers() {}
    fn http_filter_http_stream_complete() {}
    fn http_filter_http_stream_reset() {}
    fn http_filter_downstream_above_write_buffer_high_watermark() {}
    fn http_filter_downstream_below_write_buffer_low_watermark() {}
    fn network_filter_above_write_buffer_high_watermark() {}
    fn network_filter_below_write_buffer_low_watermark() {}
    fn network_filter_config_destroy() {}

    fn network_filter_config_new(_: Pointer, _: Bytes, settings: Bytes) -> *const u8 {
        if matches!(unsafe { settings.get() }.trim_ascii(), b"" | b"{}") {
            return std::ptr::dangling();
        }
        log(Level::Error, "invalid configuration: the guard takes no settings; they belong to the HTTP filter");
        null()
    }

    fn network_filter_new(_: *const u8, filter: Pointer) -> *const Guarded {
        Rc::into_raw(Rc::new(Guarded::new(Connection::new(filter))))
    }

    fn network_filter_new_connection(_: Pointer, guarded: *const Guarded) -> u32 {
        unsafe { on_connection(guarded, Guarded::on_open) }
    }

    fn network_filter_read(_: Pointer, guarded: *const Guarded, _: usize, end: bool) -> u32 {
        unsafe { on_connection(guarded, |it| it.on_read(end)) }
    }

    fn network_filter_write(_: Pointer, guarded: *const Guarded, _: usize, _: bool) -> u32 {
        unsafe { on_connection(guarded, Guarded::on_write) }
    }

    fn network_filter_scheduled(_: Pointer, guarded: *const Guarded, _: u64) {
        let catch_up = |it: &Rc<Guarded>| {
            it.catch_up();
            true
        };
        unsafe { on_connection(guarded, catch_up) };
    }

    fn network_filter_event(_: Pointer, guarded: *const Guarded, event: u32) {
        const CLOSES: [u32; 2] = [0, 1];
        if CLOSES.contains(&event) {
            unsafe { end_connection(guarded) }
        }
    }

    fn network_filter_destroy(guarded: *const Guarded) {
        unsafe {
            end_connection(guarded);
            drop(Rc::from_raw(guarded));
        }
    }
}
