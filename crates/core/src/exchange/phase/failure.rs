//! The answer to a request when the store could not say whether it may run.

use crate::exchange::outputs::Warning;
use crate::exchange::step::Step;
use crate::exchange::verdict::Finding;
use crate::model::{Code, Problem, RecordId};

/// `id` is what the failed call was about.
pub fn refusal(step: &mut Step, id: &RecordId, failure: &Finding) -> Problem {
    match failure {
        Finding::Unreadable(cause) => {
            let line = format_args!("record {id} is unreadable: {}", cause.cause());
            step.warn(Warning::Unreadable, line);
            Code::RecordUnreadable.into()
        }
        Finding::Full => {
            step.overloaded("the memory store is full; raise store.memory.max_size or lower ttl")
        }
        Finding::Starved => step.overloaded("the worker is too busy to read the store's replies"),
        _ => Code::StoreUnavailable.into(),
    }
}
