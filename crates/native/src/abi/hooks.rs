//! The functions that Envoy calls, without their common prefix.
//!
//! SAFETY, for every hook: Envoy gives back the pointers that the `new` hooks returned, on the
//! thread that made them, and none after its `destroy` hook.

use std::ptr::null;
use std::rc::Rc;

use super::{
    EnvoyConnection, EnvoyStream, EnvoyTransport, HookAction, IoResult, LogLevel, MetricScope,
    RawBytes, RawHeader, RawPointer,
};
use super::{catch_panic, copy_lines, copy_pieces, log, slice};
use crate::filter::{Filter, ReplyEvent};
use crate::guard::{GuardedConnection, Transport};
use crate::plugin::Plugin;

macro_rules! export {
    ($(fn $name:ident($($parameter:tt: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? $body
    )*};
}

/// Another reference to our filter, since a hook can make Envoy destroy its own.
///
/// # Safety
/// `pointer` is from `Rc::into_raw`, and not yet given up.
unsafe fn share<T>(pointer: *const T) -> Rc<T> {
    unsafe {
        Rc::increment_strong_count(pointer);
        Rc::from_raw(pointer)
    }
}

/// Runs a stream's hook. If it panics, that stream is reset.
unsafe fn on_stream(
    filter: *const Filter,
    hook: impl FnOnce(&Rc<Filter>) -> HookAction,
) -> HookAction {
    let filter = unsafe { share(filter) };
    catch_panic(|| hook(&filter)).unwrap_or_else(|| {
        log(LogLevel::Error, "a fault in the module has reset a request");
        filter.stream.reset();
        HookAction::Discard
    })
}

/// Runs a connection's hook, which says whether the bytes go on. A panic closes that connection.
unsafe fn on_connection(
    guarded: *const GuardedConnection,
    hook: impl FnOnce(&Rc<GuardedConnection>) -> bool,
) -> u32 {
    let guarded = unsafe { share(guarded) };
    let goes_on = catch_panic(|| hook(&guarded)).unwrap_or_else(|| {
        log(
            LogLevel::Error,
            "a fault in the module has closed a connection",
        );
        guarded.connection.close();
        false
    });
    u32::from(!goes_on)
}

/// For headers and trailers: `Continue` or `StopIteration`.
fn head_status(action: HookAction) -> u32 {
    u32::from(action != HookAction::Continue)
}

/// `Continue`, `StopIterationAndWatermark` or `StopIterationNoBuffer`.
fn body_status(action: HookAction) -> u32 {
    match action {
        HookAction::Continue => 0,
        HookAction::Pause => 2,
        HookAction::Discard => 3,
    }
}

unsafe fn on_callout(filter: *const Filter, id: u64, event: impl FnOnce() -> ReplyEvent) {
    let report = |filter: &Rc<Filter>| {
        filter.on_callout(id, event());
        HookAction::Continue
    };
    unsafe { on_stream(filter, report) };
}

unsafe fn end_connection(guarded: *const GuardedConnection) {
    let guarded = unsafe { share(guarded) };
    guarded.connection.end();
    catch_panic(|| guarded.on_close());
}

/// Runs a transport socket's read or write. A panic closes that connection.
unsafe fn on_transport(
    transport: *const Transport,
    hook: impl FnOnce(&Transport) -> IoResult,
) -> IoResult {
    let transport = unsafe { share(transport) };
    catch_panic(|| hook(&transport)).unwrap_or_else(|| IoResult::default().closing())
}

/// The guard's parts have no config, so any pointer but null will do for one.
unsafe fn without_settings(settings: RawBytes) -> *const u8 {
    if matches!(unsafe { settings.get() }.trim_ascii(), b"" | b"{}") {
        return std::ptr::dangling();
    }
    let line = "invalid configuration: the guard takes no settings; they belong to the HTTP filter";
    log(LogLevel::Error, line);
    null()
}

export! {
    fn program_init() -> *const u8 {
        c"v0.1.0".as_ptr().cast()
    }

    fn http_filter_config_new(config: RawPointer, _: RawBytes, settings: RawBytes) -> *const Plugin {
        match catch_panic(|| Plugin::load(unsafe { settings.get() }, MetricScope::new(config))) {
            Some(Ok(plugin)) => return Box::into_raw(Box::new(plugin)),
            Some(Err(error)) => log(LogLevel::Error, &format!("invalid configuration: {error}")),
            None => {}
        }
        null()
    }

    fn http_filter_config_destroy(plugin: *mut Plugin) {
        if !plugin.is_null() {
            catch_panic(|| drop(unsafe { Box::from_raw(plugin) }));
        }
    }

    fn http_filter_new(plugin: RawPointer, filter: RawPointer) -> *const Filter {
        let mut filter = Filter::new(EnvoyStream::new(filter, plugin));
        catch_panic(|| filter.note_position());
        Rc::into_raw(Rc::new(filter))
    }

    fn http_filter_request_headers(_: RawPointer, filter: *const Filter, end: bool) -> u32 {
        let report = |filter: &Rc<Filter>| {
            filter.on_request_headers(unsafe { &*filter.stream.plugin.cast::<Plugin>() }, end)
        };
        head_status(unsafe { on_stream(filter, report) })
    }

    fn http_filter_request_body(_: RawPointer, filter: *const Filter, end: bool) -> u32 {
        body_status(unsafe { on_stream(filter, |filter| filter.on_request_body(end)) })
    }

    fn http_filter_request_trailers(_: RawPointer, filter: *const Filter) -> u32 {
        head_status(unsafe { on_stream(filter, |filter| filter.on_request_trailers()) })
    }

    fn http_filter_response_headers(_: RawPointer, filter: *const Filter, end: bool) -> u32 {
        head_status(unsafe { on_stream(filter, |filter| filter.on_response_headers(end)) })
    }

    fn http_filter_response_body(_: RawPointer, filter: *const Filter, end: bool) -> u32 {
        body_status(unsafe { on_stream(filter, |filter| filter.on_response_body(end)) })
    }

    fn http_filter_response_trailers(_: RawPointer, filter: *const Filter) -> u32 {
        head_status(unsafe { on_stream(filter, |filter| filter.on_response_trailers()) })
    }

    fn http_filter_scheduled(_: RawPointer, filter: *const Filter, _: u64) {
        // This hook works for all of the worker's streams, so a panic must not reset this one.
        let filter = unsafe { share(filter) };
        catch_panic(|| filter.on_alarm());
    }

    fn http_filter_http_stream_headers(_: RawPointer, filter: *const Filter, id: u64, lines: *const RawHeader, count: usize, _: bool) {
        unsafe { on_callout(filter, id, || ReplyEvent::Head(copy_lines(slice(lines, count)))) }
    }

    fn http_filter_http_stream_data(_: RawPointer, filter: *const Filter, id: u64, pieces: *const RawBytes, count: usize, _: bool) {
        unsafe { on_callout(filter, id, || ReplyEvent::Body(copy_pieces(slice(pieces, count), 0))) }
    }

    fn http_filter_http_stream_complete(_: RawPointer, filter: *const Filter, id: u64) {
        unsafe { on_callout(filter, id, || ReplyEvent::End) }
    }

    fn http_filter_http_stream_reset(_: RawPointer, filter: *const Filter, id: u64, _: u32) {
        unsafe { on_callout(filter, id, || ReplyEvent::Reset) }
    }

    fn http_filter_stream_complete(_: RawPointer, filter: *const Filter) {
        let filter = unsafe { share(filter) };
        catch_panic(|| filter.on_close());
        filter.stream.end();
    }

    // `stream_complete` has already closed the stream, unless it never started.
    fn http_filter_destroy(filter: *const Filter) {
        let filter = unsafe { Rc::from_raw(filter) };
        filter.stream.end();
        catch_panic(move || filter.on_close());
    }

    // Envoy refuses a module without these.
    fn http_filter_http_callout_done() {}
    fn http_filter_http_stream_trailers() {}
    fn http_filter_downstream_above_write_buffer_high_watermark() {}
    fn http_filter_downstream_below_write_buffer_low_watermark() {}
    fn network_filter_below_write_buffer_low_watermark() {}
    fn network_filter_config_destroy() {}

    fn network_filter_config_new(_: RawPointer, _: RawBytes, settings: RawBytes) -> *const u8 {
        unsafe { without_settings(settings) }
    }

    fn network_filter_new(_: *const u8, filter: RawPointer) -> *const GuardedConnection {
        Rc::into_raw(Rc::new(GuardedConnection::new(EnvoyConnection::new(filter))))
    }

    fn network_filter_new_connection(_: RawPointer, guarded: *const GuardedConnection) -> u32 {
        unsafe { on_connection(guarded, GuardedConnection::on_open) }
    }

    fn network_filter_read(_: RawPointer, guarded: *const GuardedConnection, _: usize, end: bool) -> u32 {
        unsafe { on_connection(guarded, |guarded| guarded.on_read(end)) }
    }

    fn network_filter_write(_: RawPointer, guarded: *const GuardedConnection, _: usize, _: bool) -> u32 {
        unsafe { on_connection(guarded, GuardedConnection::on_write) }
    }

    fn network_filter_above_write_buffer_high_watermark(_: RawPointer, guarded: *const GuardedConnection) {
        unsafe { on_connection(guarded, GuardedConnection::on_congested) };
    }

    fn network_filter_scheduled(_: RawPointer, guarded: *const GuardedConnection, _: u64) {
        let catch_up = |guarded: &Rc<GuardedConnection>| {
            guarded.catch_up();
            true
        };
        unsafe { on_connection(guarded, catch_up) };
    }

    fn network_filter_event(_: RawPointer, guarded: *const GuardedConnection, event: u32) {
        const CLOSES: [u32; 2] = [0, 1];
        if CLOSES.contains(&event) {
            unsafe { end_connection(guarded) }
        }
    }

    fn network_filter_destroy(guarded: *const GuardedConnection) {
        unsafe {
            end_connection(guarded);
            drop(Rc::from_raw(guarded));
        }
    }

    fn transport_socket_factory_config_new(_: RawPointer, _: RawBytes, settings: RawBytes, is_upstream: bool) -> *const u8 {
        if is_upstream {
            let line = "invalid configuration: the guard's transport socket is for listeners, not clusters";
            log(LogLevel::Error, line);
            return null();
        }
        unsafe { without_settings(settings) }
    }

    fn transport_socket_new(_: *const u8, socket: RawPointer) -> *const Transport {
        Rc::into_raw(Transport::new(EnvoyTransport::new(socket)))
    }

    fn transport_socket_on_connected(_: RawPointer, transport: *const Transport) {
        unsafe { share(transport) }.on_connected();
    }

    fn transport_socket_do_read(_: RawPointer, transport: *const Transport) -> IoResult {
        unsafe { on_transport(transport, Transport::read) }
    }

    fn transport_socket_do_write(_: RawPointer, transport: *const Transport, end: bool) -> IoResult {
        unsafe { on_transport(transport, |transport| transport.write(end)) }
    }

    fn transport_socket_close(_: RawPointer, transport: *const Transport, _: u32, _: bool) {
        unsafe { share(transport) }.on_close();
    }

    fn transport_socket_destroy(transport: *const Transport) {
        unsafe { Rc::from_raw(transport) }.socket.end();
    }

    fn transport_socket_can_flush_close() -> bool {
        true
    }

    fn transport_socket_start_secure_transport() -> bool {
        false
    }

    // Envoy refuses a transport socket without these.
    fn transport_socket_factory_config_destroy() {}
    fn transport_socket_set_callbacks() {}
    fn transport_socket_get_protocol() {}
    fn transport_socket_get_failure_reason() {}
}
