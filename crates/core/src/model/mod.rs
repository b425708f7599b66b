//! The values that the filter reasons about, and the rules that need no state and no I/O.
//!
//! A request's [`key`] and [`caller`] give a [`RecordId`]. The [`Record`] under that id says whether
//! the request has run, and its [`fingerprint`] says whether a retry is the same request.

pub mod caller;
mod callout;
mod change;
pub mod coding;
mod details;
mod digest;
pub mod fingerprint;
pub mod first_sent;
mod format;
pub mod grpc;
mod headers;
mod history;
mod identity;
pub mod json;
pub mod key;
mod lookup;
mod message;
pub mod multipart;
pub mod other_envoy;
mod outcome;
mod problem;
mod property;
mod record;
mod record_id;
pub mod redirect;
mod reservation;
mod responder;
mod run_ids;
mod sort;
mod sources;
pub mod stream;
pub mod target;
mod text;

pub use callout::{Callout, Reply};
pub use change::Change;
pub use details::{Details, KeyDigest};
pub use digest::ShortDigest;
pub use headers::Headers;
pub use history::{Action, Cause, Event, Happened, History, LaterFields, RunId};
pub use identity::{KeyScope, Scope};
pub use lookup::{Asked, Conclusion, Doubt, LookupPath, Question};
pub use message::{ATTEMPT_HEADER, Request, Response, STRIPPED_REQUEST_HEADERS};
pub use outcome::{OUTCOME_HEADER, Outcome};
pub use problem::{Code, Problem};
#[cfg(test)]
pub use property::NoProperties;
pub use property::{Properties, UnreadableProperty, Value};
pub use record::{Format, Record, STAMP_LEN, Stamp, State, Token};
pub use record_id::RecordId;
pub use reservation::Holder;
pub use responder::{
    OriginMarks, PROXY_ATTEMPTS_HEADER, PROXY_CLUSTER_HEADER, PROXY_FLAGS_HEADER,
    PROXY_REDIRECTS_HEADER, Responder,
};
pub use run_ids::{
    FINGERPRINT_HEADER, ID_HEADERS, OPERATION_HEADER, RECORD_HEADER, RUN_HEADER, RunIds,
};
pub(crate) use sort::{sort, sort_by};
pub use sources::{Alternative, Sources};
pub use text::Text;

/// A span of time, or an instant on a monotonic clock.
pub type Millis = u64;

/// Names one request for as long as its stream is open.
pub type StreamId = u64;

/// How often a host ticks a worker that is not idle.
pub const TICK: Millis = 10;

/// How often a host ticks an idle worker that watches its store for a loss.
pub const SLOW_TICK: Millis = 100;
