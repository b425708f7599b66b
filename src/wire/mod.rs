//! The byte formats that only the Wasm host needs: Envoy's maps and metadata, and Redis's protocol
//! inside HTTP callouts. They call no host, so tests run them natively.
//!
//! Every reader here takes hostile bytes and uses bounded memory.

pub mod bridge;
pub mod metadata;
pub mod pairs;
pub mod resp;
pub mod store_calls;
mod tunnel;
