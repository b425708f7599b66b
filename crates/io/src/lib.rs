//! The one Redis client, for the native module and for operators. The core's store chooses each
//! server and judges its replies; this crate connects, logs in and carries the calls.
//!
//! | Part | Job |
//! |---|---|
//! | [`Servers`] | The addresses, logins and certificates |
//! | `Pool` | Carries a worker's calls, many at a time, on Tokio |
//! | [`Client`] | Carries an operator's, one at a time, and waits for the results |

#![forbid(unsafe_code)]
// It runs inside Envoy, with no sandbox.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::unreachable,
    clippy::indexing_slicing,
    clippy::string_slice
)]

mod client;
#[cfg(feature = "pool")]
mod pool;
mod servers;
mod values;

pub use client::Client;
#[cfg(feature = "pool")]
pub use pool::Pool;
pub use servers::Servers;
