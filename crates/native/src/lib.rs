//! The dynamic-module host: it reports Envoy's hooks to the core's worker and guard, and carries
//! out what they say.
//!
//! Start at `driver`, which has the threads. `abi` has all of the unsafe code.

#![deny(unsafe_code)]
// There is no sandbox. A panic is caught, but it still fails a request.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::unreachable,
    clippy::indexing_slicing,
    clippy::string_slice
)]

#[allow(unsafe_code)]
mod abi;
mod background;
mod driver;
mod filter;
mod guard;
mod metrics;
mod plugin;
mod properties;
mod shared_data;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use idempotency_core::model::Millis;

/// One clock for the process, as the memory store needs.
fn now() -> Millis {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as Millis
}

/// Ignores poisoning: a panic has failed its own request, and the others must go on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
