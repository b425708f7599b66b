//! Puts one key back. It first tries to create the key, and then deals with what it finds there:
//!
//! | The store holds | It is |
//! |---|---|
//! | The run's own record, as it ended | Left |
//! | A record that can never run: completed, erased or restored | Left |
//! | An attempt that followed this run, or the same one still unknown | Left, unless the shard was emptied |
//! | The run's own claim, though the run has ended | Replaced |
//! | Any other later attempt | Replaced by a restored record with its number, even if this run is open |
//! | Any other marker, claim, unknown outcome or earlier attempt | Replaced |
//!
//! The last is from before the run, or is a claim that landed on the empty key and now waits.

use chacha20::rand_core::Rng;

use super::entry::{EndedRun, KeptReservation, ShortToken, Summary, short};
use crate::model::{Event, Happened, Holder, Millis, Record, RecordId, Stamp, State, Token};
use crate::seal::{Random, Sealer};
use crate::store::{Command, NEVER, Prior, Write};

#[derive(Clone)]
pub struct Item {
    pub id: RecordId,
    pub expires_at: Millis,
    pub kind: Kind,
}

#[derive(Clone)]
pub enum Kind {
    /// Its request is still running, so its claim goes back as it was, and can be completed.
    Open(Write, Summary),
    /// With the time when it ended.
    Ended(Summary, Millis),
    /// With the record that it names, unless it stands for several callers.
    Reservation(ShortToken, Option<RecordId>),
}

/// A command that puts an item back.
pub struct Attempt {
    pub command: Command,
    /// False if it replaces a marker, which an operator may have left on purpose.
    pub proves_loss: bool,
}

/// Opens and seals the records.
pub struct Scribe {
    sealer: Sealer,
    random: Random,
    unix_offset: Millis,
}

impl Scribe {
    pub fn new(sealer: Sealer, random: Random, unix_offset: Millis) -> Self {
        Self {
            sealer,
            random,
            unix_offset,
        }
    }

    pub fn new_token(&mut self) -> Token {
        let mut token = [0; 16];
        self.random.fill_bytes(&mut token);
        Token(token)
    }

    /// `None` if the key has expired meanwhile.
    pub fn create(&mut self, now: Millis, item: &Item) -> Option<Attempt> {
        Some(Attempt {
            command: Command::Create(self.write(now, item)?),
            proves_loss: true,
        })
    }

    /// `None` if what was found may stay. Attempts are numbered anew on a shard that `was_emptied`,
    /// so that their numbers do not tell which came later.
    pub fn replace(
        &mut self,
        now: Millis,
        item: &Item,
        value: Vec<u8>,
        was_emptied: bool,
    ) -> Option<Attempt> {
        let prior = Prior::new(&value, NEVER);
        // While keys are rotated, a claim that waits may be one that only its own worker can read.
        let Stamp { state, token } = Stamp::of(&value)?;
        let found = self.sealer.open(&item.id, value);
        let found = found.unwrap_or_else(|_| Record::blank(state, token, 0));
        let proves_loss = found.stamp.state != State::Released;
        let write = match &item.kind {
            Kind::Reservation(token, record) if covers(&found, *token, *record) => return None,
            // Two records have had the key, and either may have run.
            Kind::Reservation(..) => self.reservation(now, item, None)?,
            Kind::Open(_, ours) | Kind::Ended(ours, _) => {
                let is_own = short(found.stamp.token) == ours.token;
                let is_open = matches!(item.kind, Kind::Open(..));
                match found.stamp.state {
                    State::Running if is_own && !is_open => self.write(now, item)?,
                    _ if is_own => return None,
                    // A lookup should ask about the latest run.
                    State::NotKept | State::Unknown if found.details.restored => {
                        let is_newer = ours.attempt > found.attempt;
                        self.write(now, item).filter(|_| is_newer)?
                    }
                    _ if !was_emptied && ours.led_to(&found) => return None,
                    // A rerun that was released has put it back under its own token.
                    State::Unknown
                        if !was_emptied
                            && !is_open
                            && ours.is_unknown()
                            && found.attempt == ours.attempt =>
                    {
                        return None;
                    }
                    // That attempt may have run too, so no earlier one may own the key, and free it.
                    State::Running | State::Unknown if found.attempt > ours.attempt => {
                        self.restored(now, item, found.attempt)?
                    }
                    State::Running | State::Unknown | State::Released => self.write(now, item)?,
                    // The policy may let it run again, as it did for this run.
                    State::NotKept if found.attempt < ours.attempt => self.write(now, item)?,
                    _ => return None,
                }
            }
        };
        Some(Attempt {
            command: Command::Swap(write, Some(prior)),
            proves_loss,
        })
    }

    fn write(&mut self, now: Millis, item: &Item) -> Option<Write> {
        match &item.kind {
            Kind::Open(running, _) => Some(Write {
                expires_in: item.time_left(now)?,
                memo: None,
                ..running.clone()
            }),
            Kind::Ended(summary, _) => self.restored(now, item, summary.attempt),
            Kind::Reservation(_, record) => self.reservation(now, item, *record),
        }
    }

    /// Under a new token, so that no claim which expects the earlier record can replace it.
    fn restored(&mut self, now: Millis, item: &Item, attempt: u32) -> Option<Write> {
        let (summary, at) = match item.kind {
            Kind::Open(_, summary) => (summary, now),
            Kind::Ended(summary, at) => (summary, at),
            Kind::Reservation(..) => return None,
        };
        let ttl = item.expires_at.checked_sub(at)?;
        let mut record = summary.to_record(at.wrapping_add(self.unix_offset), ttl);
        (record.stamp.token, record.attempt) = (self.new_token(), attempt);
        let event = Event::new(
            Happened::Restored,
            now.wrapping_add(self.unix_offset),
            record.run(),
        );
        let details = record.details_mut();
        (details.restored, details.unknown_with_left) = (true, item.time_left(now)?);
        details.history.add(event);
        self.seal(now, item, &record)
    }

    /// It does not say who the caller was, so no other caller is known to differ.
    fn reservation(&mut self, now: Millis, item: &Item, record: Option<RecordId>) -> Option<Write> {
        let holder = Holder {
            record,
            named_by: None,
            subject: None,
        };
        let reservation = holder.to_record(self.new_token(), item.time_left(now)?);
        self.seal(now, item, &reservation)
    }

    fn seal(&mut self, now: Millis, item: &Item, record: &Record) -> Option<Write> {
        let value = self.sealer.seal(&item.id, record, &mut self.random)?;
        Some(Write::new(value, item.time_left(now)?))
    }
}

impl Item {
    pub fn record_of(run: &EndedRun) -> Self {
        Self {
            id: run.id,
            expires_at: run.expires_at,
            kind: Kind::Ended(run.summary, run.at),
        }
    }

    pub fn reservation_of(run: &EndedRun) -> Option<Self> {
        let kept = run.reservation.as_ref()?;
        Some(Self {
            id: kept.id,
            expires_at: run.expires_at,
            kind: Kind::Reservation(kept.token, (!kept.is_shared).then_some(run.id)),
        })
    }

    pub fn into_reservation(self) -> Option<KeptReservation> {
        let Kind::Reservation(token, record) = self.kind else {
            return None;
        };
        Some(KeptReservation {
            id: self.id,
            token,
            is_shared: record.is_none(),
        })
    }

    fn time_left(&self, now: Millis) -> Option<Millis> {
        self.expires_at.checked_sub(now).filter(|left| *left > 0)
    }
}

/// Whether a reservation that was found refuses all that the journal's did.
fn covers(found: &Record, token: ShortToken, record: Option<RecordId>) -> bool {
    let Some(holder) = found.details.holder else {
        return false;
    };
    let refuses_all = (holder.record, holder.named_by, holder.subject) == (None, None, None);
    // One that is shared, where ours was not, was written after ours and stands for it too.
    let is_as_strict = record.is_some() && (holder.record.is_none() || holder.record == record);
    short(found.stamp.token) == token || refuses_all || is_as_strict
}
