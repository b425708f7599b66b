//! `memory_budget`: what one worker's keyed requests hold, and for whom.
//!
//! Bytes are either pinned or loose. A request that is claiming, running or settling pins its own,
//! and keeps them. Any other has not been sent, and can be refused to make room.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::model::StreamId;
use crate::model::caller::CallerId;

/// Each request is charged at least this share of the budget, which bounds their number.
const MAX_REQUESTS: usize = 32_768;
/// An exchange, and its places in the queues.
const MIN_OVERHEAD: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Holding {
    pub loose: usize,
    pub pinned: usize,
}

impl Holding {
    pub fn pinned(bytes: usize) -> Self {
        Self {
            loose: 0,
            pinned: bytes,
        }
    }

    pub fn total(self) -> usize {
        self.loose + self.pinned
    }

    fn replace(&mut self, old: Self, new: Self) {
        self.loose = self.loose.saturating_sub(old.loose) + new.loose;
        self.pinned = self.pinned.saturating_sub(old.pinned) + new.pinned;
    }
}

#[derive(Default)]
struct Account {
    held: Holding,
    /// The size of the last record that it fetched, which is the best guess at the next.
    last_fetched: usize,
}

pub struct Budget {
    limit: usize,
    /// Requests never pin this much, so that their responses can.
    reserve: usize,
    held: Holding,
    accounts: FxHashMap<CallerId, Account>,
    /// Kept only while memory is short, since that costs every request time.
    ranking: Option<Ranking>,
}

/// Who would give way, and in which order.
#[derive(Default)]
struct Ranking {
    callers: BTreeSet<(usize, CallerId)>,
    /// The requests with loose bytes, by caller and arrival.
    requests: BTreeMap<(CallerId, u64), StreamId>,
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let limit = config.memory_budget;
        // A detached response is held twice.
        let one_response = 2 * config.largest_response() + (64 << 10);
        Self {
            limit,
            reserve: (limit / 8).max(2 * one_response).min(limit / 2),
            held: Holding::default(),
            accounts: FxHashMap::default(),
            ranking: None,
        }
    }

    pub fn used(&self) -> usize {
        self.held.total()
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.used())
    }

    /// What may go to things that a request can do without: only the budget's first half.
    pub fn spare(&self) -> usize {
        (self.limit / 2).saturating_sub(self.used())
    }

    /// What a request costs besides its headers and bodies.
    pub fn overhead(&self) -> usize {
        (self.limit / MAX_REQUESTS).max(MIN_OVERHEAD)
    }

    /// `request` is the holder's arrival and stream, if it could have loose bytes.
    pub fn update(
        &mut self,
        caller: CallerId,
        request: Option<(u64, StreamId)>,
        old: Holding,
        new: Holding,
    ) {
        if old == new {
            return;
        }
        self.held.replace(old, new);
        let account = self.accounts.entry(caller).or_default();
        let (loose_before, held) = (account.held.loose, &mut account.held);
        held.replace(old, new);
        if let Some(Ranking { callers, requests }) = &mut self.ranking {
            match (request, old.loose > 0, new.loose > 0) {
                (Some((arrival, stream)), false, true) => {
                    _ = requests.insert((caller, arrival), stream)
                }
                (Some((arrival, _)), true, false) => drop(requests.remove(&(caller, arrival))),
                _ => {}
            }
            callers.remove(&(loose_before, caller));
            callers.extend((held.loose > 0).then_some((held.loose, caller)));
        }
        if held.total() == 0 {
            self.accounts.remove(&caller);
        }
        if self.used() == 0 {
            self.ranking = None;
        }
    }

    /// Call it before asking who should give way. `loose` has each request with loose bytes.
    pub fn rank(&mut self, loose: impl Iterator<Item = ((CallerId, u64), StreamId)>) {
        self.ranking.get_or_insert_with(|| {
            let callers = self.accounts.iter().map(|(id, it)| (it.held.loose, *id));
            Ranking {
                callers: callers.filter(|it| it.0 > 0).collect(),
                requests: loose.collect(),
            }
        });
    }

    /// Whether a request of this size may start. The reserve's first half is for callers that run
    /// little, so one caller's slow uploads do not keep the others waiting.
    pub fn may_pin(&self, caller: CallerId, bytes: usize) -> bool {
        let is_light = self.of(caller).pinned + bytes <= self.reserve / 2;
        let kept = if is_light {
            self.reserve / 2
        } else {
            self.reserve
        };
        self.held.pinned == 0 || self.held.pinned + bytes + kept <= self.limit
    }

    /// How many more bytes a caller's responses may take, once loose ones have given way. One that
    /// pins most of the budget leaves some for the others, if there are any.
    pub fn headroom(&self, caller: CallerId) -> usize {
        let is_heavy = self.accounts.len() > 1 && self.of(caller).pinned > self.limit / 2;
        let kept = if is_heavy { self.reserve / 4 } else { 0 };
        self.limit.saturating_sub(self.held.pinned + kept)
    }

    /// The newest unsent request of the caller that has the most bytes in such requests.
    pub fn loosest(&self) -> Option<StreamId> {
        let Ranking { callers, requests } = self.ranking.as_ref()?;
        let &(_, caller) = callers.last()?;
        let mut own = requests.range((caller, 0)..=(caller, u64::MAX));
        own.next_back().map(|it| *it.1)
    }

    /// Whether [`Self::loosest`] should give way to an unsent request that wants this much more.
    pub fn is_outranked(&self, by: CallerId, bytes: usize) -> bool {
        let largest = self.ranking.as_ref().and_then(|it| it.callers.last());
        largest.is_some_and(|it| self.of(it.1).total() > self.of(by).total().saturating_add(bytes))
    }

    pub fn last_fetched(&self, caller: CallerId) -> usize {
        self.accounts.get(&caller).map_or(0, |it| it.last_fetched)
    }

    pub fn note_fetched(&mut self, caller: CallerId, bytes: usize) {
        if let Some(account) = self.accounts.get_mut(&caller) {
            account.last_fetched = bytes;
        }
    }

    fn of(&self, caller: CallerId) -> Holding {
        self.accounts
            .get(&caller)
            .map(|it| it.held)
            .unwrap_or_default()
    }
}
