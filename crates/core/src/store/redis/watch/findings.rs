//! What follows from a poll's replies.

use std::sync::Arc;

use super::era::Era;
use super::heartbeat::Beat;
use super::poll::{INTERVAL, Poll, Purpose};
use super::{FRESH_FOR, REPLICA_FRESH_FOR, Seen, Watch, first_error, lacking};
use crate::config::Replicas;
use crate::model::Millis;
use crate::store::journal::{Journal, Restore};
use crate::store::redis::{Info, RedisOptions, RedisValue, describe_error};

struct Replies<'a>(&'a [Purpose], &'a [RedisValue]);

impl<'a> Replies<'a> {
    fn all(&self, purpose: Purpose) -> impl Iterator<Item = &'a RedisValue> {
        let replies = self.0.iter().zip(self.1);
        replies.filter_map(move |(own, reply)| (*own == purpose).then_some(reply))
    }

    fn one(&self, purpose: Purpose) -> Option<&'a RedisValue> {
        self.all(purpose).next()
    }

    fn number(&self, purpose: Purpose) -> Option<Millis> {
        self.one(purpose)?.as_number()
    }

    fn error(&self, purpose: Purpose) -> Option<&'a str> {
        first_error(self.all(purpose))
    }
}

impl Watch {
    /// Returns whether the shard is sure to have lost writes. The error is a cause for the log.
    pub fn on_poll(
        &mut self,
        now: Millis,
        poll: &Poll,
        values: &[RedisValue],
        options: &RedisOptions,
        journal: Option<&mut Journal>,
    ) -> Result<bool, Arc<str>> {
        let replies = Replies(&poll.purposes, values);
        let info = Info::read(replies.all(Purpose::Info));
        let reads =
            [Purpose::Era, Purpose::RestoringLeft, Purpose::Note].map(|read| replies.error(read));
        // While their slot moves, the keys that are absent are redirected.
        if let Some(error) = reads
            .into_iter()
            .flatten()
            .find(|error| !error.starts_with("ASK "))
        {
            return Err(describe_error(error).into());
        }
        let before = (self.is_replica, self.refusal.take().is_some());
        let is_primary = info
            .is_primary
            .or(Info::read(replies.all(Purpose::Role)).is_primary);
        self.is_replica = is_primary == Some(false);
        self.fresh_until = now
            + if self.is_replica {
                REPLICA_FRESH_FOR
            } else {
                FRESH_FOR
            };
        let mut has_lost = false;
        if info.is_primary == Some(true) {
            let seen = Seen::new(&info, replies.one(Purpose::Era));
            let is_new_server =
                (self.seen.as_ref()).is_some_and(|earlier| earlier.server != seen.server);
            has_lost = self.compare(
                now,
                seen,
                poll.beat,
                replies.one(Purpose::Heartbeat),
                journal,
            );
            (self.online_replicas, self.has_ifeq) = (info.online_replicas, info.has_ifeq);
            self.replication_id.clone_from(&info.replication_id);
            self.read_pause(now, &replies);
            self.read_evictions(now, &replies, &info, options);
            self.read_replicas(now, &replies, options, is_new_server);
        } else if !self.is_replica {
            // Replays and last writes go on, if `HELLO` says that it is the primary.
            let error = replies.error(Purpose::Info);
            self.refusal = Some(match options.needs_info() {
                true => lacking("INFO", error, options, &options.without_info()),
                false => error
                    .map_or("no role in the reply to HELLO".into(), describe_error)
                    .into(),
            });
        }
        self.version += u64::from(before != (self.is_replica, self.refusal.is_some()));
        match &self.refusal {
            Some(cause) if is_primary.is_none() => Err(Arc::clone(cause)),
            _ => Ok(has_lost),
        }
    }

    /// Starts a restore if the shard may have lost writes. Returns whether it surely has.
    fn compare(
        &mut self,
        now: Millis,
        seen: Seen,
        beat: Option<Beat>,
        found: Option<&RedisValue>,
        journal: Option<&mut Journal>,
    ) -> bool {
        let is_answered = found.is_some_and(|found| found.as_error().is_none());
        let found = found.and_then(RedisValue::as_bytes).and_then(Beat::read);
        let earlier = self.seen.replace(seen.clone());
        let is_same = earlier.as_ref() == Some(&seen);
        // Only this shows a loss on a server that does not say who it is.
        let is_behind = is_same && self.heartbeat.is_behind(found);
        self.is_era_broken = is_same && (self.is_era_broken || is_behind);
        if is_same && !is_behind {
            beat.filter(|_| is_answered)
                .inspect(|beat| self.heartbeat.on_answered(*beat));
            return false;
        }
        self.version += 1;
        let Some(earlier) = earlier else { return false };
        let [was, is] = [&earlier, &seen].map(|seen| seen.era.as_ref().and_then(Era::lineage));
        let (is_emptied, is_unbroken) = (was.is_some() && was != is, was.is_some() && was == is);
        // The restore for this change began when the server was first seen, unless a flush has since
        // taken the heartbeat.
        let is_era_begun = is_unbroken
            && found.is_some()
            && earlier.server == seen.server
            && !earlier.has_own_era();
        if let Some(journal) = journal.filter(|journal| !journal.is_empty() && !is_era_begun) {
            let since = self.heartbeat.vouches_until(found.filter(|_| is_unbroken));
            Restore::widen(&mut self.restore, journal, &self.slots, since, is_emptied);
            self.is_restore_urgent = true;
        }
        self.heartbeat.forget();
        if earlier.server != seen.server {
            self.on_new_server(now, earlier.server, &seen.server);
        }
        is_emptied
    }

    fn read_pause(&mut self, now: Millis, replies: &Replies) {
        if replies.one(Purpose::Era).is_none() {
            return;
        }
        let era_left = replies.number(Purpose::EraLeft).and_then(Era::pause_left);
        self.is_era_broken |= self.may_restore() && era_left.is_none();
        let restoring_left = replies.number(Purpose::RestoringLeft).unwrap_or(0);
        let left = match era_left.filter(|_| self.may_restore()) {
            Some(left) => left.max(restoring_left),
            None => INTERVAL,
        };
        self.has_changed_server &= left > 0;
        self.paused_until = (left > 0).then_some(now + left);
        self.polls.due_at = self
            .polls
            .due_at
            .min(self.paused_until.map_or(Millis::MAX, |at| at + 1));
        if let Some(error) = replies.error(Purpose::BeginEra) {
            self.refusal = Some(describe_error(error).into());
        } else if !self.may_restore() && replies.one(Purpose::BeginEra).is_none() {
            self.follow_up();
        }
    }

    fn read_evictions(
        &mut self,
        now: Millis,
        replies: &Replies,
        info: &Info,
        options: &RedisOptions,
    ) {
        match (
            replies
                .one(Purpose::Note)
                .zip(replies.one(Purpose::NoteLeft)),
            info.memory(),
        ) {
            (Some((note, left)), Some(memory)) => {
                self.evictions.on_poll(now, info, memory, note, left)
            }
            (Some(_), None) => {
                let (error, instead) = (replies.error(Purpose::Info), r#""accept_eviction": true"#);
                self.refusal = Some(lacking("INFO memory", error, options, instead));
            }
            (None, _) => {}
        }
    }

    fn read_replicas(
        &mut self,
        now: Millis,
        replies: &Replies,
        options: &RedisOptions,
        is_new_server: bool,
    ) {
        let is_asked = replies.one(Purpose::Wait).is_some();
        if options.replicas != Replicas::Auto {
            return;
        }
        if self.online_replicas == 0 {
            self.replicas.on_poll(now, 0);
        } else if !is_asked || is_new_server {
            if is_new_server || self.online_replicas != self.replicas.expected {
                self.follow_up();
            }
        } else if let Some(error) = replies.error(Purpose::Barrier) {
            self.refusal = Some(describe_error(error).into());
        } else if let Some(confirming) = replies.one(Purpose::Wait).and_then(RedisValue::as_number)
        {
            self.replicas.on_poll(now, confirming);
        } else {
            let error = replies.error(Purpose::Wait);
            self.refusal = Some(lacking("WAIT", error, options, r#""replicas": 0"#));
        }
    }
}
