//! One pass through the journal, for the keys that one primary may have lost.

use std::collections::VecDeque;

use super::Journal;
use super::item::{Attempt, Item, Kind};
use crate::model::{Millis, RecordId, Stamp};
use crate::store::redis::{RecordSlots, SlotSet};
use crate::store::{Answer, Command, StoreResult};

/// A key that was not lost comes back whole, so this also bounds the replies.
const MAX_IN_FLIGHT: usize = 128;
/// How many entries are looked at in one turn of the host's loop.
const ENTRIES_PER_TURN: usize = 8192;
const MAX_SETBACKS: u32 = 5;
const PAUSE_AFTER_FAILURE: Millis = 100;

#[derive(Default)]
pub struct Restore {
    slots: SlotSet,
    /// Runs that ended before this are known to be in the store.
    since: Millis,
    was_emptied: bool,
    /// The next entry to look at. Runs that end during the pass are looked at too, since their last
    /// write may have been refused.
    cursor: u64,
    waiting: VecDeque<(Item, Option<Attempt>)>,
    /// Each with its serial number, oldest first.
    in_flight: VecDeque<(u64, Item, Attempt)>,
    paused_until: Millis,
    /// Each halves how many keys are in flight, in case large records make the calls time out.
    setbacks: u32,
}

/// A key that has been put back.
pub struct Restored {
    /// False for a reservation.
    pub is_record: bool,
    pub proves_loss: bool,
}

impl Restore {
    /// Starts the pass anew, for these slots and this time as well as any earlier ones.
    pub fn widen(
        this: &mut Option<Self>,
        journal: &mut Journal,
        slots: &SlotSet,
        since: Millis,
        was_emptied: bool,
    ) {
        let restore = this.get_or_insert_with(|| Self {
            since,
            ..Self::default()
        });
        restore.slots.add(slots);
        (restore.since, restore.cursor) = (restore.since.min(since), journal.first);
        restore.was_emptied |= was_emptied;
        restore.waiting.clear();
        for run in journal.open.values_mut() {
            match &run.record {
                Some(record) => restore.offer(
                    &journal.slots,
                    [record].into_iter().chain(&run.reservation).cloned(),
                ),
                None => run.was_passed_over = true,
            }
        }
    }

    pub fn is_done(&self, journal: &Journal) -> bool {
        self.cursor >= journal.next && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Queues the keys that come next, or some of them. Call it on each tick and each reply.
    pub fn read_on(&mut self, journal: &Journal) {
        self.cursor = self.cursor.max(journal.first);
        for _ in 0..ENTRIES_PER_TURN {
            let has_room = self.waiting.len() < MAX_IN_FLIGHT;
            let Some(run) = journal.entry(self.cursor).filter(|_| has_room) else {
                return;
            };
            self.cursor += 1;
            if run.at >= self.since {
                self.offer(
                    &journal.slots,
                    [Item::record_of(run)]
                        .into_iter()
                        .chain(Item::reservation_of(run)),
                );
            }
        }
    }

    /// The next command to send. Its result must come back with this serial number.
    pub fn next_command(
        &mut self,
        now: Millis,
        journal: &mut Journal,
        serial: u64,
    ) -> Option<(RecordId, Command)> {
        while now >= self.paused_until && self.in_flight.len() < (MAX_IN_FLIGHT >> self.setbacks) {
            let (item, attempt) = self.waiting.pop_front()?;
            // Its key is free, or the pass will come to the entry that says how it ended.
            if journal.has_closed(&item) {
                continue;
            }
            if let Some(attempt) = attempt.or_else(|| journal.scribe.create(now, &item)) {
                let next = (item.id, attempt.command.clone());
                self.in_flight.push_back((serial, item, attempt));
                return Some(next);
            }
        }
        None
    }

    pub fn awaits(&self, serial: u64) -> bool {
        self.in_flight.iter().any(|(own, ..)| *own == serial)
    }

    pub fn on_result(
        &mut self,
        now: Millis,
        journal: &mut Journal,
        serial: u64,
        result: StoreResult,
    ) -> Option<Restored> {
        let place = self.in_flight.iter().position(|(own, ..)| *own == serial)?;
        let (_, item, attempt) = self.in_flight.remove(place)?;
        let written = attempt
            .command
            .write()
            .and_then(|write| Stamp::of(&write.value));
        match result {
            Ok(Answer::Written) => {}
            // The store got the same write twice. An open run's own claim looks the same.
            Ok(Answer::Found { value, .. })
                if Stamp::of(&value) == written && !matches!(item.kind, Kind::Open(..)) => {}
            Ok(Answer::Found { value, .. }) => {
                let attempt = journal
                    .scribe
                    .replace(now, &item, value, self.was_emptied)?;
                self.waiting.push_front((item, Some(attempt)));
                return None;
            }
            _ => {
                let is_new = self.paused_until <= now && self.setbacks < MAX_SETBACKS;
                self.setbacks += u32::from(is_new);
                self.paused_until = now + PAUSE_AFTER_FAILURE;
                self.waiting.push_back((item, None));
                return None;
            }
        }
        Some(Restored {
            is_record: !matches!(item.kind, Kind::Reservation(..)),
            proves_loss: attempt.proves_loss,
        })
    }

    fn offer(&mut self, slots: &RecordSlots, items: impl Iterator<Item = Item>) {
        let wanted = items.filter(|item| self.slots.contains(slots.of(item.id)));
        self.waiting.extend(wanted.map(|item| (item, None)));
    }
}
