//! The functions that Envoy calls, and the contexts that they are for.
//!
//! The proxy-wasm SDK is not used. It cannot drop a piece of a body, and it exports every hook, so
//! that Envoy would enter the VM twice more for each request.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::abi::{self, Action, LogLevel, StreamType};
use super::reader::BodyReader;
use super::root::{Context, Root};

thread_local! {
    /// One for each plugin in this VM, once it is configured.
    static ROOTS: RefCell<FxHashMap<u32, Root>> = RefCell::default();
    static CONTEXTS: RefCell<FxHashMap<u32, Rc<RefCell<Context>>>> = RefCell::default();
}

/// Hooks can nest, so no table is borrowed while one runs.
fn root(id: u32) -> Option<Root> {
    ROOTS.with_borrow(|roots| roots.get(&id).cloned())
}

fn remove_root(id: u32) {
    ROOTS.with_borrow_mut(|roots| roots.remove(&id));
}

/// Fails closed for a context that is unknown or in use, which Envoy should never cause.
fn on_context(id: u32, hook: impl FnOnce(&mut Context) -> Action) -> Action {
    let context = CONTEXTS.with_borrow(|contexts| contexts.get(&id).cloned());
    let action = context.and_then(|context| Some(hook(&mut *context.try_borrow_mut().ok()?)));
    action.unwrap_or_else(|| {
        abi::close(StreamType::HttpRequest);
        Action::Pause
    })
}

/// Exports hooks of requests and connections. A role that a hook does not name lets all pass.
macro_rules! stream_hooks {
    ($($name:ident($($parameter:tt: $type:ty),*) { $($role:pat => $action:expr,)* })*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(id: u32, $($parameter: $type),*) -> Action {
            on_context(id, |context| match context {
                $($role => $action,)*
                _ => Action::Continue,
            })
        }
    )*};
}

stream_hooks! {
    proxy_on_request_headers(_: usize, end: bool) {
        Context::Filter(filter) => filter.on_request_headers(end),
        Context::Reader(_) => BodyReader::on_request_headers(end),
    }
    proxy_on_request_body(size: usize, end: bool) {
        Context::Filter(filter) => filter.on_request_body(size, end),
        Context::Reader(reader) => reader.on_request_body(size, end),
    }
    proxy_on_request_trailers(_: usize) {
        Context::Filter(filter) => filter.on_request_trailers(),
        Context::Reader(reader) => reader.on_request_trailers(),
    }
    proxy_on_response_headers(_: usize, end: bool) {
        Context::Filter(filter) => filter.on_response_headers(end),
    }
    proxy_on_response_body(size: usize, end: bool) {
        Context::Filter(filter) => filter.on_response_body(size, end),
    }
    proxy_on_response_trailers(_: usize) {
        Context::Filter(filter) => filter.on_response_trailers(),
    }
    proxy_on_downstream_data(size: usize, _: bool) {
        Context::Bridge(bridge) => bridge.on_commands(size),
    }
    proxy_on_upstream_data(size: usize, _: bool) {
        Context::Bridge(bridge) => bridge.on_replies(size),
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_abi_version_0_2_1() {}

#[unsafe(no_mangle)]
extern "C" fn _initialize() {
    unsafe extern "C" {
        safe fn __wasm_call_ctors();
    }
    __wasm_call_ctors();
}

/// The host fills these bytes, and `abi` takes them back.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_memory_allocate(size: usize) -> *mut u8 {
    ManuallyDrop::new(Vec::with_capacity(size)).as_mut_ptr()
}

/// A root has no parent, and is made when it is configured.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_context_create(id: u32, parent: u32) {
    if let Some(root) = root(parent) {
        let context = Rc::new(root.new_context(id).into());
        CONTEXTS.with_borrow_mut(|contexts| contexts.insert(id, context));
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_configure(id: u32, size: usize) -> bool {
    // Envoy keeps one root for each config, so a second call brings the same text.
    if root(id).is_none() {
        match Root::load(id, size) {
            Ok(root) => drop(ROOTS.with_borrow_mut(|roots| roots.insert(id, root))),
            Err(error) => abi::log(LogLevel::Error, &format!("invalid configuration: {error}")),
        }
    }
    root(id).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_tick(id: u32) {
    if root(id).is_some_and(Root::on_tick) {
        remove_root(id);
    }
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_queue_ready(id: u32, _: u32) {
    root(id).into_iter().for_each(Root::on_wake);
}

#[unsafe(no_mangle)]
extern "C" fn proxy_on_http_call_response(
    id: u32,
    token: u32,
    headers: usize,
    body_size: usize,
    trailers: usize,
) {
    if let Some(root) = root(id) {
        root.on_reply(token, abi::call_reply(headers, body_size, trailers));
    }
}

/// False keeps a root until it calls `proxy_done`.
#[unsafe(no_mangle)]
extern "C" fn proxy_on_done(id: u32) -> bool {
    if let Some(context) = CONTEXTS.with_borrow_mut(|contexts| contexts.remove(&id)) {
        // A filter reports its end when it is dropped, so after any hook that is still running.
        drop(context);
        return true;
    }
    let is_done = root(id).is_none_or(Root::retire);
    if is_done {
        remove_root(id);
    }
    is_done
}
