//! A *watch* is what one worker knows of one shard's primary, and so whether a key may be claimed
//! there.
//!
//! A *poll* reads all of it: before the first batch, and twice a second while there is work or the
//! journal has keys. A *check* ends each batch, and proves that the batch met the same primary, in
//! the same era, with nothing evicted.

mod check;
mod era;
mod evictions;
mod findings;
mod heartbeat;
mod keys;
mod poll;
mod replicas;

use std::sync::Arc;

pub use check::Check;
pub use evictions::Evictions;
pub use keys::ShardKeys;
pub use poll::Poll;

use super::{Info, RedisCommand, RedisOptions, RedisValue, SlotSet, describe_error};
use crate::config::Replicas;
use crate::model::Millis;
use crate::store::journal::{Journal, Restore};
use era::Era;
use heartbeat::Heartbeat;
use replicas::SeenReplicas;

/// What was last seen is too old to write by after this long. It may be a replica by now.
const FRESH_FOR: Millis = 1500;
/// The same for a replica, which may soon be promoted, or no longer be at the address.
const REPLICA_FRESH_FOR: Millis = 50;
/// How many earlier servers' replicas are remembered.
const FORMER_SERVERS: usize = 4;

/// Whether keys may be claimed.
#[derive(Clone, Debug, PartialEq)]
pub enum Gate {
    Open,
    /// The primary may have lost writes, and workers are putting them back.
    Paused,
    Evicting,
    /// With the cause.
    Refused(Arc<str>),
    /// Nothing at all may be written.
    Replica,
}

pub struct Watch {
    pub keys: ShardKeys,
    pub slots: SlotSet,
    pub restore: Option<Restore>,
    /// The restore follows a loss, or may. New keys then wait for it, on every worker.
    pub is_restore_urgent: bool,
    pub has_counted_loss: bool,
    pub replicas: SeenReplicas,
    /// It takes `SET … IFEQ`.
    pub has_ifeq: bool,
    /// The primary that the last poll to meet one saw.
    seen: Option<Seen>,
    /// The last poll met a replica.
    is_replica: bool,
    /// Rises whenever a poll finds something changed.
    version: u64,
    /// Batches may go until then. After that, a poll comes first.
    fresh_until: Millis,
    /// Why the last poll could not learn all that it needs.
    refusal: Option<Arc<str>>,
    /// When to ask whether the pause is over. Only a poll ends it.
    paused_until: Option<Millis>,
    /// The era must be replaced, although it names this server.
    is_era_broken: bool,
    /// An address can lead back to a former primary for a while, which must not start from no
    /// replicas.
    former: Vec<FormerServer>,
    /// Since the last pause ended.
    has_changed_server: bool,
    /// No replica confirms, although it has some, so it may be cut off. A majority must name it first.
    pub awaits_majority: bool,
    online_replicas: u8,
    /// As the last poll saw it.
    replication_id: Option<Vec<u8>>,
    heartbeat: Heartbeat,
    evictions: Evictions,
    polls: poll::Schedule,
}

struct FormerServer {
    server: Vec<u8>,
    replicas: SeenReplicas,
    left_at: Millis,
}

#[derive(Clone, PartialEq)]
struct Seen {
    server: Vec<u8>,
    era: Option<Era>,
}

impl Seen {
    fn new(info: &Info, era: Option<&RedisValue>) -> Self {
        Self {
            server: info.server.clone(),
            era: era
                .and_then(RedisValue::as_bytes)
                .map(|value| Era(value.into())),
        }
    }

    fn has_own_era(&self) -> bool {
        (self.era.as_ref()).is_some_and(|era| era.is_of(&self.server))
    }
}

impl Watch {
    pub fn new(keys: ShardKeys) -> Self {
        Self {
            keys,
            slots: SlotSet::default(),
            restore: None,
            is_restore_urgent: false,
            has_counted_loss: false,
            replicas: SeenReplicas::default(),
            has_ifeq: false,
            seen: None,
            is_replica: false,
            version: 0,
            fresh_until: 0,
            refusal: None,
            paused_until: None,
            is_era_broken: false,
            former: Vec::new(),
            has_changed_server: false,
            awaits_majority: false,
            online_replicas: 0,
            replication_id: None,
            heartbeat: Heartbeat::default(),
            evictions: Evictions::default(),
            polls: poll::Schedule::default(),
        }
    }

    /// Whether a batch may go without a poll before it.
    pub fn is_fresh(&self, now: Millis) -> bool {
        now < self.fresh_until
    }

    /// The shard's address may now lead to another server.
    pub fn doubt(&mut self) {
        self.fresh_until = 0;
    }

    /// The shard has another address. Polls of the old one no longer count.
    pub fn on_moved(&mut self) {
        self.doubt();
        self.polls.abandon();
        self.version += 1;
    }

    /// Has all workers pause, as after a loss.
    pub fn end_era(&mut self) {
        self.is_era_broken = true;
        self.version += 1;
        self.doubt();
    }

    /// Keys that have come from another shard may have been lost since, before this worker knew
    /// where to look for them.
    pub fn set_slots(&mut self, slots: SlotSet, journal: Option<&mut Journal>) {
        let gained = slots.clone().without(&self.slots);
        self.slots = slots;
        if let Some(journal) = journal.filter(|journal| gained.count() > 0 && !journal.is_empty()) {
            self.heartbeat.forget();
            Restore::widen(&mut self.restore, journal, &gained, 0, false);
        }
    }

    pub fn gate(&self, now: Millis) -> Gate {
        match &self.refusal {
            _ if self.is_replica => Gate::Replica,
            Some(cause) => Gate::Refused(Arc::clone(cause)),
            None if self.evictions.refuses(now) => Gate::Evicting,
            None if self.may_lack_keys() || self.awaits_majority => Gate::Paused,
            None => Gate::Open,
        }
    }

    /// Some worker may still have keys to put back.
    pub fn may_lack_keys(&self) -> bool {
        self.paused_until.is_some() || self.is_restore_urgent
    }

    /// How many replicas must confirm a batch.
    pub fn quorum(&self, options: &RedisOptions) -> u8 {
        match options.replicas {
            Replicas::Auto => self.replicas.expected,
            Replicas::Exactly(count) => count,
        }
    }

    /// Keys that were written back before the era began could be lost again unnoticed.
    pub fn may_restore(&self) -> bool {
        self.seen.as_ref().is_some_and(Seen::has_own_era) && !self.is_era_broken
    }

    pub fn end_restore(&mut self) {
        (self.restore, self.is_restore_urgent, self.has_counted_loss) = (None, false, false);
    }

    /// The commands that tell the role, and whether the server has changed. With `server` they tell
    /// which it is, and with `memory` the evictions.
    fn info_commands(
        &self,
        options: &RedisOptions,
        server: bool,
        memory: bool,
    ) -> Vec<RedisCommand> {
        if !options.needs_info() {
            return vec![RedisCommand::Hello];
        }
        let sections = [
            ("replication", true),
            ("server", server || self.replication_id.is_none()),
            ("persistence", self.replication_id.is_none()),
            ("memory", memory),
            ("stats", memory),
        ];
        let wanted = sections.into_iter().filter(|(_, is_wanted)| *is_wanted);
        wanted.map(|(name, _)| RedisCommand::Info(name)).collect()
    }

    fn on_new_server(&mut self, now: Millis, earlier: Vec<u8>, server: &[u8]) {
        let place = self
            .former
            .iter()
            .position(|former| former.server == server);
        let known = place.map(|place| self.former.remove(place));
        self.former.truncate(FORMER_SERVERS - 1);
        self.former.insert(
            0,
            FormerServer {
                server: earlier,
                replicas: self.replicas,
                left_at: now,
            },
        );
        // Its era lacks all that has been written elsewhere. Sooner, this is only an old connection.
        self.is_era_broken |= known
            .as_ref()
            .is_some_and(|known| now > known.left_at + era::PAUSE_AFTER_A_MOVE);
        self.replicas = known.map(|known| known.replicas).unwrap_or_default();
        self.has_changed_server = true;
        self.evictions.on_new_server();
    }
}

/// For the log. `error` is Redis's refusal of `command`, if it gave one.
fn lacking(command: &str, error: Option<&str>, options: &RedisOptions, instead: &str) -> Arc<str> {
    let cause = match error {
        Some(error) => format!("{} to {command}", describe_error(error)),
        None => format!("a reply to {command} that does not say enough"),
    };
    let grant = options.grant();
    format!(
        "{cause}, so new keys get 503. Run `{grant}`, or do without: in store.redis, set {instead}"
    )
    .into()
}

fn first_error<'a>(replies: impl IntoIterator<Item = &'a RedisValue>) -> Option<&'a str> {
    replies.into_iter().find_map(RedisValue::as_error)
}
