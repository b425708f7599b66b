//! Operations that wait for a call to one server, and how many of them fit in it.

use std::collections::VecDeque;

use super::pending::Pending;
use crate::model::{Millis, State};
use crate::store::Command;

const MAX_COMMANDS: usize = 128;
const MAX_BATCH_BYTES: usize = 256 << 10;
/// Envoy resets a callout whose response passes 32 MiB.
const MAX_REPLY_BYTES: usize = 31 << 20;
/// Envoy's default limit on a response's headers, and a record's own fields.
const RECORD_OVERHEAD: usize = 64 << 10;
/// About the size of a command without its record.
const COMMAND_OVERHEAD: usize = 192;

/// Bounded by time: an operation leaves at its deadline.
pub struct Queue {
    /// Renewals and last writes go first, then claims and reads.
    by_priority: [VecDeque<Pending>; 2],
    /// How many of a call's replies may each hold a record.
    max_records: usize,
}

#[derive(Default)]
pub struct BatchSize {
    pub commands: usize,
    /// Those that are not for a reservation, which goes with another.
    pub requests: usize,
    pub is_full: bool,
}

impl Queue {
    pub fn new(largest_response: usize) -> Self {
        Self {
            by_priority: Default::default(),
            max_records: (MAX_REPLY_BYTES / (largest_response + RECORD_OVERHEAD)).max(1),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_priority.iter().all(VecDeque::is_empty)
    }

    pub fn push(&mut self, pending: Pending) {
        let [finishing, starting] = &mut self.by_priority;
        match pending.operation.command.may_return_record() {
            true => starting.push_back(pending),
            false => finishing.push_back(pending),
        }
    }

    pub fn pop_overdue(&mut self, now: Millis) -> Option<Pending> {
        let is_overdue = |pending: &mut Pending| pending.operation.deadline <= now;
        let mut queues = self.by_priority.iter_mut();
        queues.find_map(|queue| queue.pop_front_if(is_overdue))
    }

    pub fn next_batch_size(&self) -> BatchSize {
        let (mut next, mut bytes, mut records) = (BatchSize::default(), 0, 0);
        for pending in self.by_priority.iter().flatten() {
            let command = &pending.operation.command;
            next.commands += 1;
            bytes += size_of(command);
            if pending
                .stamp()
                .is_none_or(|stamp| stamp.state != State::Reserved)
            {
                next.requests += 1;
                records += usize::from(command.may_return_record());
            }
            next.is_full = next.commands >= MAX_COMMANDS
                || bytes >= MAX_BATCH_BYTES
                || records >= self.max_records;
            if next.is_full {
                break;
            }
        }
        next
    }

    pub fn take(&mut self, most: usize) -> Vec<Pending> {
        let mut batch = Vec::new();
        for queue in &mut self.by_priority {
            batch.extend(queue.drain(..queue.len().min(most - batch.len())));
        }
        batch
    }
}

pub fn size_of(command: &Command) -> usize {
    COMMAND_OVERHEAD + command.write().map_or(0, |write| write.value.len())
}
