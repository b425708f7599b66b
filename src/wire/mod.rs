//! Wire formats. Every reader here takes hostile bytes and uses bounded memory.

pub mod bridge;
pub mod metadata;
pub mod pairs;
pub mod resp;
pub mod store_calls;
mod tunnel;
