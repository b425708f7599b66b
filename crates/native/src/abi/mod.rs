//! Envoy's dynamic-module ABI, as of 1.39, behind safe types. No other module has unsafe code.
//!
//! # Invariants
//!
//! 1. Envoy's pointer to a stream's or a connection's filter lives in an [`EnvoyStream`], an
//!    [`EnvoyConnection`] or an [`EnvoyTransport`], which cannot leave its thread. `hooks` clears it when Envoy ends that
//!    filter, which is before Envoy frees it, and every call checks it first.
//! 2. Many calls run hooks before they return, and those may end the filter. So the pointer is
//!    read anew for each call, and a hook holds its own `Rc` of our filter.
//! 3. Envoy's bytes stay put only until the next call that changes anything. They are copied at
//!    once, or lent to a closure that cannot reach the stream or connection that has them.
//! 4. Envoy copies our bytes before a call returns. A list that Envoy fills has the length that
//!    Envoy has just given, with no other call in between.
//! 5. A config outlives its filters, but not our threads. [`MetricScope`] is closed, under its lock,
//!    before Envoy frees the config.
//! 6. An [`Alarm`] holds a weak reference, and Envoy lets any thread use and delete it.
//! 7. No panic unwinds into Envoy: each hook runs in [`catch_panic`].

/// Calls one of Envoy's functions, with the pointer to `$owner`'s filter as the first argument. Once
/// that filter has ended it calls nothing, and gives false, zero or null.
macro_rules! call {
    ($owner:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: invariants 1 to 4.
        $owner.filter.with(|filter| unsafe { calls::$function(filter $(, $argument)*) })
    };
}

mod calls;
mod connection;
#[cfg(old_glibc)]
mod glibc;
mod hooks;
mod socket;
mod stats;
mod stream;
mod transport;

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::LazyLock;

use idempotency_core::model::Headers;

pub use connection::{Direction, EnvoyConnection};
pub use socket::ClientSocket;
pub use stats::{MetricId, MetricScope};
pub use stream::{BodySide, EnvoyStream, HeaderMap, HookAction};
pub use transport::{EnvoyTransport, IoResult, Transfer};

type RawPointer = *mut c_void;

/// Envoy's pointer to one of its filters, or null once that has ended.
struct FilterPointer(Cell<RawPointer>);

impl FilterPointer {
    fn with<T: Default>(&self, call: impl FnOnce(RawPointer) -> T) -> T {
        match self.0.get() {
            filter if filter.is_null() => T::default(),
            filter => call(filter),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RawBytes {
    start: *const u8,
    length: usize,
}

impl RawBytes {
    const NONE: Self = Self {
        start: std::ptr::null(),
        length: 0,
    };

    fn of(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self {
            start: bytes.as_ptr(),
            length: bytes.len(),
        }
    }

    /// # Safety
    /// Invariant 3.
    unsafe fn get<'a>(self) -> &'a [u8] {
        unsafe { slice(self.start, self.length) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RawHeader {
    name: RawBytes,
    value: RawBytes,
}

impl RawHeader {
    fn of((name, value): (&[u8], &[u8])) -> Self {
        Self {
            name: RawBytes::of(name),
            value: RawBytes::of(value),
        }
    }
}

/// # Safety
/// As for `slice::from_raw_parts`, except that an empty one may be null.
unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    match length {
        0 => &[],
        _ => unsafe { std::slice::from_raw_parts(start, length) },
    }
}

/// # Safety
/// Invariant 3.
unsafe fn copy_lines(lines: &[RawHeader]) -> Headers {
    let texts = |line: &RawHeader| unsafe { (line.name.get(), line.value.get()) };
    Headers::from_lines(lines.iter().map(texts))
}

/// Has Envoy fill a list whose length it has just given.
fn filled_list(length: usize, fill: impl FnOnce(*mut RawBytes) -> bool) -> Option<Vec<RawBytes>> {
    let mut list = vec![RawBytes::NONE; length];
    fill(list.as_mut_ptr()).then_some(list)
}

/// Joins the pieces, less their first `skip` bytes.
///
/// # Safety
/// Invariant 3.
unsafe fn copy_pieces(pieces: &[RawBytes], mut skip: usize) -> Vec<u8> {
    let size: usize = pieces.iter().map(|piece| piece.length).sum();
    let mut bytes = Vec::with_capacity(size.saturating_sub(skip));
    for piece in pieces {
        bytes.extend_from_slice(unsafe { piece.get() }.get(skip..).unwrap_or_default());
        skip = skip.saturating_sub(piece.length);
    }
    bytes
}

/// Has Envoy run one filter's `scheduled` hook on that filter's thread, unless it has ended by then.
pub struct Alarm {
    scheduler: RawPointer,
    commit: unsafe extern "C" fn(RawPointer, u64),
    delete: unsafe extern "C" fn(RawPointer),
}

// SAFETY: invariant 6.
unsafe impl Send for Alarm {}

impl Alarm {
    pub fn ring(&self) {
        // SAFETY: invariant 6.
        unsafe { (self.commit)(self.scheduler, 0) }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: invariant 6. Nothing else has this pointer.
        unsafe { (self.delete)(self.scheduler) }
    }
}

#[derive(Clone, Copy)]
pub enum LogLevel {
    Info = 2,
    Warn = 3,
    Error = 4,
}

/// Takes a level, a line, and the source file and line that it comes from.
type LocatedLog = unsafe extern "C" fn(u32, RawBytes, RawBytes, u32);

/// Envoy 1.40 has this, and deprecates `log`. A module that named it would not load in 1.39.
static LOCATED_LOG: LazyLock<Option<LocatedLog>> = LazyLock::new(|| {
    unsafe extern "C" {
        fn dlsym(library: RawPointer, name: *const c_char) -> RawPointer;
    }
    let name = c"envoy_dynamic_module_callback_log_v2";
    // SAFETY: a null library is the whole program, and Envoy's ABI fixes that function's type.
    unsafe {
        let address = dlsym(std::ptr::null_mut(), name.as_ptr());
        std::mem::transmute::<RawPointer, Option<LocatedLog>>(address)
    }
});

#[track_caller]
pub fn log(level: LogLevel, line: &str) {
    let (line, source) = (format!("idempotency: {line}"), Location::caller());
    let (level, line) = (level as u32, RawBytes::of(&line));
    // SAFETY: invariant 4. Any thread may log.
    unsafe {
        match *LOCATED_LOG {
            Some(log) => log(level, line, RawBytes::of(source.file()), source.line()),
            None => calls::log(level, line),
        }
    }
}

/// Runs `work`. `None` after a panic, whose message has gone to standard error.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}
