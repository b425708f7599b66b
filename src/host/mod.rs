//! The proxy-wasm host: it reports Envoy's callbacks to the core's worker, and does what that says.
//!
//! One module plays three roles, by its `role` setting: `filter` with its `driver`, `reader` and
//! `bridge`. `docs/architecture.md` says why each is needed. Start at `hooks`.

mod abi;
mod bridge;
mod driver;
mod filter;
mod handover;
mod hooks;
mod metrics;
mod properties;
mod reader;
mod reply;
mod root;
mod shared_data;

/// Rust's default allocator takes twice as long: an eighth of the module's time for a replay.
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();
