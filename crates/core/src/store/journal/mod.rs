//! The *journal*: the keys that one worker has lately claimed and not freed. If Redis loses them,
//! the worker writes them back, so that their retries are refused and do not run.
//!
//! It learns of a key when Redis answers the claim, and so before the request can run. A run that
//! is *open* keeps its sealed writes. One that has *ended* keeps an entry of a fixed size.

mod entry;
mod item;
mod restore;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

pub use entry::Memo;
pub use restore::Restore;

use super::redis::RecordSlots;
use super::{Answer, Command, Operation};
use crate::config::Config;
use crate::model::{Millis, Stamp, State, Token};
use crate::seal::{Random, Sealer};
use entry::{EndedRun, short};
use item::{Item, Kind, Scribe};

const MAX_ENTRIES: usize = 100_000;
/// The journal takes at most `memory_budget` divided by this.
const BUDGET_DIVISOR: usize = 8;
/// Entries are allocated this many at a time. One list would be copied whenever it grew.
const CHUNK: usize = 64;
const SWEEP_INTERVAL: Millis = 1000;
/// A reservation whose claim has not won by now never will.
const LONE_RESERVATION_LIFE: Millis = 30_000;

pub struct Journal {
    span: Millis,
    capacity: usize,
    slots: RecordSlots,
    scribe: Scribe,
    /// By their owner's token. Each belongs to a request or a backlogged write, which bounds them.
    open: FxHashMap<Token, OpenRun>,
    /// Oldest first. All chunks but the last are full.
    ended: VecDeque<Vec<EndedRun>>,
    /// Entries are numbered as they come. These are the oldest that is kept, and the next.
    first: u64,
    next: u64,
    next_sweep: Millis,
}

#[derive(Default)]
struct OpenRun {
    record: Option<Item>,
    /// It may be written before the record. Until then it is not restored, since the claim may fail.
    reservation: Option<Item>,
    /// A restore has passed its reservation over for that reason.
    was_passed_over: bool,
    forget_at: Millis,
}

impl Journal {
    /// `None` if the settings turn it off.
    pub fn new(
        config: &Config,
        sealer: Sealer,
        random: Random,
        unix_offset: Millis,
    ) -> Option<Self> {
        Some(Self {
            span: config.store.redis()?.journal()?,
            capacity: (config.memory_budget / BUDGET_DIVISOR / size_of::<EndedRun>())
                .clamp(1, MAX_ENTRIES),
            slots: RecordSlots::new(&config.namespace),
            scribe: Scribe::new(sealer, random, unix_offset),
            open: FxHashMap::default(),
            ended: VecDeque::new(),
            first: 0,
            next: 0,
            next_sweep: 0,
        })
    }

    pub fn span(&self) -> Millis {
        self.span
    }

    /// In bytes. An open run counts as the entry that it will be, since its request pays for the rest.
    pub fn size(&self) -> usize {
        let entries = (self.next - self.first) as usize + self.open.len();
        entries.min(self.capacity) * size_of::<EndedRun>()
    }

    pub fn is_empty(&self) -> bool {
        self.first == self.next && self.open.is_empty()
    }

    pub fn new_token(&mut self) -> Token {
        self.scribe.new_token()
    }

    pub fn clear(&mut self) {
        (self.open, self.ended, self.first) = (FxHashMap::default(), VecDeque::new(), self.next);
    }

    /// Takes a command before it is sent. A restore could overtake a release, and strand the key.
    pub fn forget_if_released(&mut self, command: &Command) {
        let stamp = command.write().and_then(|write| Stamp::of(&write.value));
        if let Some(stamp) = stamp.filter(|stamp| stamp.state == State::Released) {
            self.open.remove(&stamp.token);
        }
    }

    /// Takes the answer to one of the filter's operations, before the filter does. Returns true for
    /// a claim whose reservation may have been lost, and must be written again.
    pub fn note(&mut self, now: Millis, operation: &Operation, answer: &Answer) -> bool {
        let (id, command) = (operation.record, &operation.command);
        let Some(write) = command.write() else {
            return false;
        };
        let (Some(memo), Some(stamp)) = (&write.memo, Stamp::of(&write.value)) else {
            return false;
        };
        let is_written = match answer {
            Answer::Found { value, .. } => Stamp::of(value) == Some(stamp),
            answer => *answer == Answer::Written,
        };
        let expires_at = now + write.expires_in;
        let item = |kind| Item {
            id,
            expires_at,
            kind,
        };
        match (&**memo, stamp.state) {
            (&Memo::Reservation { owner, record }, _) if is_written => {
                let run = self.open.entry(owner).or_default();
                run.reservation = Some(item(Kind::Reservation(short(stamp.token), record)));
                run.forget_at = run.forget_at.max(now + LONE_RESERVATION_LIFE);
            }
            (Memo::Reservation { .. }, _) => {}
            (Memo::Record(summary), State::Running) => {
                // A late renewal must not open a run again, and nothing runs on a late claim.
                let is_claim =
                    !matches!(command, Command::Swap(_, None)) && now < operation.deadline;
                let is_open = self
                    .open
                    .get(&stamp.token)
                    .is_some_and(|run| run.record.is_some());
                if is_written && (is_claim || is_open) {
                    let run = self.open.entry(stamp.token).or_default();
                    run.record = Some(item(Kind::Open(write.clone(), *summary)));
                    run.forget_at = expires_at.min(now + self.span);
                    return std::mem::take(&mut run.was_passed_over);
                }
                // Its next try makes a new reservation.
                if is_claim && !is_open {
                    self.open.remove(&stamp.token);
                }
            }
            (Memo::Record(_), State::Released) => drop(self.open.remove(&stamp.token)),
            // A run that has lost its lease has run all the same.
            (Memo::Record(summary), _) => {
                let run = self
                    .open
                    .remove(&stamp.token)
                    .filter(|run| run.record.is_some());
                if is_written || run.is_some() {
                    self.push(EndedRun {
                        id,
                        at: now,
                        expires_at,
                        summary: *summary,
                        reservation: run.and_then(|run| run.reservation?.into_reservation()),
                    });
                }
            }
        }
        false
    }

    pub fn on_tick(&mut self, now: Millis) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        let span = self.span;
        self.open.retain(|_, run| now < run.forget_at);
        let is_over = |entry: &EndedRun| now >= entry.expires_at.min(entry.at + span);
        while self.entry(self.first).is_some_and(is_over) {
            self.drop_oldest();
        }
        if self.is_empty() {
            self.clear();
        }
    }

    /// Whether the item is the claim of a run that is no longer open.
    fn has_closed(&self, item: &Item) -> bool {
        matches!(&item.kind, Kind::Open(claim, _)
            if Stamp::of(&claim.value).is_some_and(|stamp| !self.open.contains_key(&stamp.token)))
    }

    fn entry(&self, number: u64) -> Option<&EndedRun> {
        let kept = usize::try_from(self.next.checked_sub(number)?).ok()?;
        let stored = self.ended.len().checked_sub(1)? * CHUNK + self.ended.back()?.len();
        let place = stored.checked_sub(kept).filter(|_| number >= self.first)?;
        self.ended.get(place / CHUNK)?.get(place % CHUNK)
    }

    fn push(&mut self, entry: EndedRun) {
        if self.next - self.first >= self.capacity as u64 {
            self.drop_oldest();
        }
        if self.ended.back().is_none_or(|chunk| chunk.len() == CHUNK) {
            self.ended.push_back(Vec::with_capacity(CHUNK));
        }
        if let Some(chunk) = self.ended.back_mut() {
            chunk.push(entry);
            self.next += 1;
        }
    }

    fn drop_oldest(&mut self) {
        self.first += 1;
        let in_later_chunks =
            self.ended.back().map_or(0, Vec::len) + self.ended.len().saturating_sub(2) * CHUNK;
        if self.ended.len() > 1 && self.next - self.first <= in_later_chunks as u64 {
            self.ended.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_journal_takes_under_20_mib() {
        assert!((MAX_ENTRIES + 2 * CHUNK) * size_of::<EndedRun>() < 20 << 20);
    }
}
