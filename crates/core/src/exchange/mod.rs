//! Every keyed request of one worker. An exchange is one such request, from its headers to the
//! last write of its record.
//!
//! Start at `protocol`, whose one table has every change of phase. Each module imports only those
//! declared before it.

mod interface;

mod outputs;

mod pace;

mod backlog;

mod shared;

mod step;

mod permit;

mod ending;

mod capture;

mod verdict;

mod reservation;

mod transition;

mod room;

mod phase;

mod origin_checks;

mod protocol;

mod books;

mod engine;

pub use engine::Engine;
pub use interface::{
    Admission, CallTicket, Command, Counter, Event, HeaderEdits, Load, Purpose, Report, Tally,
};
pub use outputs::Warning;
pub use shared::Shared;
