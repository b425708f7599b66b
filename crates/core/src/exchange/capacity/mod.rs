//! How one worker's requests share its memory, its time and its store calls.
//!
//! `budget` counts memory. A request can wait in three queues, in this order: for admission, behind
//! another request for the same key, and to be sent a large replay.

mod admission_queue;
mod budget;
mod claim_limit;
mod fair_queue;
mod key_queues;
mod replay_queue;
#[cfg(test)]
mod tests;

pub use admission_queue::{AdmissionQueue, WindowShare};
pub use budget::{Budget, Charge};
pub use fair_queue::QueueEntry;
pub use key_queues::{KeyPosition, KeyQueues};
pub use replay_queue::{ReplayBody, ReplayQueue};
