//! The way to Redis and back, one call at a time. Any two can overtake each other.

use idempotency_core::model::{Millis, Stamp, State};
use idempotency_core::store::redis::{RedisCommand, RedisValue, Script, StoreCall, StoreReply};
use idempotency_core::store::{Answer, Command};

use crate::calls::{CallId, SentCommand, stamp_of};
use crate::fakes::{is_as_likely, is_record, key_of, record_reply};
use crate::history::AppliedWrite;
use crate::scenario::{CALM_FROM, MAX_DELAY, STORE_SIZE_LIMIT, chance, pick};
use crate::world::{Step, World, trace};

/// Each way, without a fault.
pub const MAX_LATENCY: Millis = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreFault {
    Refused,
    Full,
    LostCall,
    LostReply,
    CutReply,
    LateCall,
    LateReply,
    DuplicatedCall,
    DuplicatedReply,
}

impl StoreFault {
    pub const ALL: [Self; 9] = [
        Self::Refused,
        Self::Full,
        Self::LostCall,
        Self::LostReply,
        Self::CutReply,
        Self::LateCall,
        Self::LateReply,
        Self::DuplicatedCall,
        Self::DuplicatedReply,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused call",
            Self::Full => "full",
            Self::LostCall => "lost call",
            Self::LostReply => "lost reply",
            Self::CutReply => "cut reply",
            Self::LateCall => "late call",
            Self::LateReply => "late reply",
            Self::DuplicatedCall => "duplicated call",
            Self::DuplicatedReply => "duplicated reply",
        }
    }
}

#[derive(Clone)]
pub struct Packet {
    worker: usize,
    serial: u64,
    commands: Vec<(Option<CallId>, SentCommand)>,
    /// The rest of a batch, or all of a poll.
    checks: Vec<RedisCommand>,
    fault: Option<StoreFault>,
    /// The one command whose shard has failed, and how. A managed Redis's proxy answers for it.
    sick_shard: Option<(usize, StoreFault)>,
    /// The one command whose shard is slow. The others are applied first, and their replies wait.
    slow_shard: Option<usize>,
    early_replies: Vec<Option<RedisValue>>,
}

impl Packet {
    fn unheard_copy_of(&self, command: usize) -> Self {
        Self {
            commands: vec![self.commands[command].clone()],
            checks: Vec::new(),
            fault: Some(StoreFault::LostReply),
            sick_shard: None,
            slow_shard: None,
            early_replies: Vec::new(),
            ..*self
        }
    }
}

impl World {
    pub fn call_store(&mut self, worker: usize, serial: u64, call: StoreCall) {
        use StoreFault::*;
        let is_operation = |command: &RedisCommand| key_of(command).is_some_and(is_record);
        let (commands, checks): (Vec<_>, Vec<_>) =
            call.commands.into_iter().partition(is_operation);
        let is_poll = commands.is_empty();
        // The checkers of a store that forgets nothing time each call, and know of no polls.
        if is_poll && !self.scenario.store_forgets {
            let values = checks
                .iter()
                .map(|check| self.server.answer(self.now, check))
                .collect();
            return self.drive(worker, |filter, now| {
                filter.on_store_reply(now, serial, StoreReply::answered(values))
            });
        }
        let commands = commands.into_iter().map(SentCommand::from);
        let mut packet = Packet {
            worker,
            serial,
            commands: commands
                .map(|sent| (self.call_behind(worker, &sent), sent))
                .collect(),
            checks,
            fault: self.draw_store_fault(),
            sick_shard: None,
            slow_shard: None,
            early_replies: Vec::new(),
        };
        if packet.commands.len() > 1 {
            self.coverage.reach("batch", "pipelined");
        }
        if let Some(fault) = packet.fault {
            self.coverage.reach("store", fault.name());
            trace!(self, "proxy {worker}'s call meets: {}", fault.name());
            self.mark_faulted(&packet);
            if !is_poll && self.rng.bool() {
                self.confine_to_one_shard(&mut packet, fault);
            }
        }
        if packet
            .commands
            .iter()
            .any(|(_, sent)| self.is_too_large(sent))
        {
            self.coverage.reach("store", "write too large");
            self.mark_faulted(&packet);
            packet.fault = Some(LostCall);
            return self.reply(&packet, StoreReply::reset_or_timeout(), false);
        }

        // Half the time Envoy notices, and half the time there is only silence.
        if matches!(packet.fault, Some(LostCall | LostReply | LateCall)) && self.rng.bool() {
            self.reply(&packet, StoreReply::reset_or_timeout(), false);
        }
        match packet.fault {
            Some(Refused) => self.reply(
                &packet,
                StoreReply::NotSent("an open breaker".into()),
                false,
            ),
            Some(LostCall) => {}
            Some(DuplicatedCall) if !is_poll => {
                let mut copy = packet.clone();
                copy.fault = self.rng.bool().then_some(LostReply);
                self.travel(copy, false);
                self.travel(packet, true);
            }
            fault => self.travel(packet, fault == Some(LateCall)),
        }
    }

    fn confine_to_one_shard(&mut self, packet: &mut Packet, fault: StoreFault) {
        use StoreFault::*;
        let command = self.rng.usize(..packet.commands.len());
        match fault {
            Refused | LostCall | LostReply | LateCall => {
                self.coverage.reach("batch", "one command fails");
                packet.sick_shard = Some((command, fault));
            }
            LateReply => {
                self.coverage.reach("batch", "one command is slow");
                packet.slow_shard = Some(command);
            }
            DuplicatedCall => {
                self.coverage.reach("batch", "one command is repeated");
                self.travel(packet.unheard_copy_of(command), true);
            }
            Full | CutReply | DuplicatedReply => return,
        }
        packet.fault = None;
        let mut stamps = (packet.commands.iter()).filter_map(|(_, sent)| stamp_of(&sent.command));
        if stamps.any(|stamp| stamp.state == State::Reserved) && chance(&mut self.rng, 50) {
            self.after(0, Step::Crash(packet.worker));
        }
    }

    /// Redis closes the connection on such a write, which fails its whole call.
    fn is_too_large(&mut self, sent: &SentCommand) -> bool {
        let size = sent.command.write().map_or(0, |write| write.value.len());
        self.scenario.store_limits_size && size > STORE_SIZE_LIMIT
    }

    fn mark_faulted(&mut self, packet: &Packet) {
        self.history.workers[packet.worker]
            .store_faults
            .push(self.now);
        // Writes wait for a poll, and fail with it.
        if packet.commands.is_empty() {
            (self.history.workers[packet.worker].poll_faults).push(self.now);
            let open = &self.proxies[packet.worker].open_calls;
            for id in Vec::from_iter(open.iter().map(|call| call.id)) {
                self.call_log(id).faulted = true;
            }
        }
        for (id, sent) in &packet.commands {
            let Some(id) = id else { continue };
            let is_too_large = self.is_too_large(sent);
            self.call_log(*id).found_full |= is_too_large;
            for id in self.calls_like(packet.worker, sent) {
                self.call_log(id).faulted = true;
            }
        }
    }

    fn draw_store_fault(&mut self) -> Option<StoreFault> {
        match self.outage {
            Some((until, fault)) if self.now < until => Some(fault),
            _ if self.now < CALM_FROM
                && chance(&mut self.rng, self.scenario.store_fault_percent) =>
            {
                Some(pick(&mut self.rng, &StoreFault::ALL))
            }
            _ => None,
        }
    }

    pub fn latency(&mut self, late: bool) -> Millis {
        let most = if late {
            pick(&mut self.rng, &[40, 300, MAX_DELAY])
        } else {
            MAX_LATENCY
        };
        self.rng.u64(..=most)
    }

    fn travel(&mut self, packet: Packet, late: bool) {
        let delay = self.latency(late);
        self.after(delay, Step::ReachStore(Box::new(packet)));
    }

    fn reply(&mut self, packet: &Packet, reply: StoreReply, late: bool) {
        let delay = self.latency(late);
        self.after(delay, Step::StoreReply(packet.worker, packet.serial, reply));
    }

    pub fn reach_store(&mut self, mut packet: Packet) {
        let mut replies = std::mem::take(&mut packet.early_replies);
        replies.resize(packet.commands.len(), None);
        for (index, reply) in replies.iter_mut().enumerate() {
            if reply.is_none() && packet.slow_shard != Some(index) {
                *reply = Some(self.serve_one(&packet, index));
            }
        }
        if packet.slow_shard.take().is_some() {
            packet.early_replies = replies;
            return self.travel(packet, true);
        }
        let mut values: Vec<_> = replies.into_iter().flatten().collect();
        values.extend(
            packet
                .checks
                .iter()
                .map(|check| self.server.answer(self.now, check)),
        );
        if packet.fault == Some(StoreFault::CutReply) {
            values.truncate(self.rng.usize(..values.len()));
        }
        let reply = StoreReply::answered(values);
        if packet.fault == Some(StoreFault::DuplicatedReply) {
            self.reply(&packet, reply.clone(), true);
        }
        if packet.fault != Some(StoreFault::LostReply) {
            self.reply(&packet, reply, packet.fault == Some(StoreFault::LateReply));
        }
    }

    fn serve_one(&mut self, packet: &Packet, index: usize) -> RedisValue {
        let (id, sent) = &packet.commands[index];
        if let Some((sick, fault)) = packet.sick_shard
            && sick == index
        {
            if matches!(fault, StoreFault::LostReply | StoreFault::LateCall) {
                self.travel(packet.unheard_copy_of(index), fault == StoreFault::LateCall);
            }
            return RedisValue::Error(match fault {
                StoreFault::Refused => "LOADING Redis is loading the dataset in memory".into(),
                _ => "upstream failure".into(),
            });
        }
        // A call that is refused as not applied cannot have a copy that was.
        self.script_is_cached |=
            sent.script == Script::InFull || packet.fault == Some(StoreFault::DuplicatedCall);
        let runs_script =
            sent.script != Script::Avoided && !matches!(sent.command, Command::Create(_));
        if runs_script && !self.script_is_cached {
            self.coverage.reach("batch", "script missing");
            return RedisValue::Error("NOSCRIPT No matching script".into());
        }
        let is_as_likely = is_as_likely(&sent.command, self.store.get(self.now, &sent.record));
        if sent.script == Script::Avoided {
            let kind = if is_as_likely {
                "script avoided"
            } else {
                "script needed after all"
            };
            self.coverage.reach("batch", kind);
        }
        record_reply(&sent.command, sent.script, is_as_likely, || match id {
            Some(id) => self.execute(packet, *id, sent),
            None => self.execute_for_store(packet.worker, sent),
        })
    }

    fn execute_for_store(&mut self, worker: usize, sent: &SentCommand) -> Answer {
        let held = (self.store.get(self.now, &sent.record)).and_then(|(value, _)| Stamp::of(value));
        let (answer, wrote) = self.store.execute(self.now, sent.record, &sent.command);
        if let Some(stamp) = stamp_of(&sent.command).filter(|_| wrote) {
            self.server.last_restore = Some(self.now);
            trace!(
                self,
                "proxy {worker} restores {:.4} as {:?}, over {held:?}",
                sent.record.to_string(),
                stamp.state
            );
            match held.map(|held| held.state) {
                Some(State::Running) => self.coverage.reach("store", "a restore replaces a claim"),
                Some(State::Released) => {
                    self.coverage.reach("store", "a restore replaces a marker")
                }
                _ => {}
            }
        }
        answer
    }

    fn execute(&mut self, packet: &Packet, id: CallId, sent: &SentCommand) -> Answer {
        let (record, command) = (&sent.record, &sent.command);
        let held = (self.store.get(self.now, record)).and_then(|(value, _)| Stamp::of(value));
        let vanishes_at = self.store.entries.get(record).map(|entry| entry.1);
        let stamp = stamp_of(command);
        let is_leased = held.is_some_and(|held| held.state == State::Running)
            && vanishes_at.is_some_and(|at| at > self.now + self.history.scenario.longest_ttl());

        // The memory store refuses only what would grow it: a new claim, or a response.
        let grows = stamp.is_some_and(|new| match held {
            None => matches!(new.state, State::Running | State::Reserved),
            Some(held) => {
                held.token == new.token
                    && (held.state, new.state) == (State::Running, State::Completed)
            }
        });
        // No copy of a call reaches it after its answer, as one can reach Redis.
        let notes = &self.proxies[packet.worker].notes;
        let was_refused = notes.lock().unwrap().full.contains(&id.ticket);
        if grows && (packet.fault == Some(StoreFault::Full) || was_refused) {
            notes.lock().unwrap().full.push(id.ticket);
            self.call_log(id).found_full = true;
            return Answer::Full;
        }

        let issued_at = self.call_log(id).issued_at;
        let (answer, wrote) = self.store.execute(self.now, *record, command);
        let operation = self.history.requests[id.request].operation;
        let is_own = self.record_ids.get(&operation) == Some(record);
        match stamp.filter(|_| wrote) {
            Some(new) if new.state == State::Reserved => {
                self.history.reservations.push((id.request, self.now))
            }
            Some(new) if is_own => self.history.writes.push(AppliedWrite {
                request: id.request,
                issued_at,
                at: self.now,
                state: new.state,
                takes_key: held.is_none_or(|held| held.token != new.token),
                met_live_lease: is_leased,
                outlived_record: held.is_none() && vanishes_at.is_some_and(|at| at >= issued_at),
            }),
            Some(new) if new.state == State::Released => {
                let kind = held.map_or("is new", |_| "is renewed");
                self.coverage.reach("marker in a rival's record", kind);
            }
            _ => {}
        }
        trace!(
            self,
            "store takes call {} of request {}: {}",
            id.call,
            id.request,
            self.describe_answer(&answer)
        );
        answer
    }
}
