//! Queues what the exchanges ask for until the worker takes it: commands for the host, operations
//! for the store, and reports for operators.

use std::collections::VecDeque;
use std::fmt;

use rustc_hash::FxHashMap;

use super::interface::{CallTicket, Command, Counter, Purpose, Report, Tally};
use crate::model::{Callout, Millis, RecordId, StreamId};
use crate::store::{self, Operation, Ticket};

const WARNING_INTERVAL: Millis = 5000;

/// A fault that every request could meet. Each kind is logged once in an interval.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Warning {
    Abandoned,
    Anonymous,
    CannotForward,
    IllegalTransition,
    LookupFailed,
    NoBody,
    Overloaded,
    StalledBody,
    StoreFailure,
    TooLargeToStore,
    Unguarded,
    UnmarkedOrigin,
    Unreadable,
    UnreadableProperty,
}

#[derive(Default)]
pub struct Outputs {
    pub commands: VecDeque<Command>,
    pub operations: Vec<Operation>,
    pub reports: VecDeque<Report>,
    /// When each kind may be logged again, and how many lines have been left out since the last.
    warned: FxHashMap<Warning, (Millis, u64)>,
    serial: u64,
}

impl Outputs {
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Asks the host for an HTTP callout, and returns the serial number that its reply will have.
    pub fn call_out(&mut self, purpose: Purpose, callout: Callout) -> u64 {
        let serial = self.next_serial();
        let ticket = CallTicket { purpose, serial };
        self.commands.push_back(Command::Call(ticket, callout));
        serial
    }

    /// Queues an operation for the store.
    pub fn submit(
        &mut self,
        stream: Option<StreamId>,
        record: RecordId,
        command: store::Command,
        deadline: Millis,
    ) -> Ticket {
        let serial = self.next_serial();
        let ticket = Ticket { stream, serial };
        self.operations.push(Operation {
            ticket,
            record,
            command,
            deadline,
        });
        ticket
    }

    /// Counts in the total, and again for the route if that has a name.
    pub fn count(&mut self, counter: Counter, own: Tally) {
        let tallies = [own.total()].into_iter().chain(own.route.map(|_| own));
        (self.reports).extend(tallies.map(|tally| Report::Count { counter, tally }));
    }

    pub fn log(&mut self, line: String) {
        self.reports.push_back(Report::Warning(line));
    }

    pub fn warn(&mut self, now: Millis, kind: Warning, message: impl fmt::Display) {
        let (quiet_until, suppressed) = self.warned.entry(kind).or_default();
        if now < *quiet_until {
            *suppressed += 1;
            return;
        }
        *quiet_until = now + WARNING_INTERVAL;
        let line = match std::mem::take(suppressed) {
            0 => message.to_string(),
            more => format!("{message} (and {more} more since the last such line)"),
        };
        self.log(line);
    }

    pub fn report_lost_lease(&mut self, id: &RecordId, tally: Tally) {
        self.log(format!(
            "record {id} was taken over, released or resolved while its request ran"
        ));
        self.count(Counter::LeaseLost, tally);
    }
}
