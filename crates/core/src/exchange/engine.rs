//! Takes each input to the exchanges that it concerns, after making the room that they will need.

use rustc_hash::FxHashMap;

use super::books::{Books, Exchange};
use super::interface::{Admission, CallTicket, Command, Counter, Event, Load, Purpose, Tally};
use super::outputs::{Outputs, Warning};
use super::phase::{Arrival, Reading};
use super::protocol::{Input, Phase};
use super::room::Body;
use super::shared::Shared;
use super::step::{Client, Path};
use super::verdict::Finding;
use crate::config::Lookup;
use crate::model::caller::CallerId;
use crate::model::target::Target;
use crate::model::{Headers, ID_HEADERS, Millis, Properties, Reply, Response, StreamId};
use crate::store::{Answer, NEVER, StoreError, StoreResult, Ticket};

pub struct Engine {
    exchanges: FxHashMap<StreamId, Box<Exchange>>,
    books: Books,
}

impl Engine {
    pub fn new(shared: Shared) -> Self {
        Self {
            exchanges: FxHashMap::default(),
            books: Books::new(shared),
        }
    }

    pub fn outputs(&mut self) -> &mut Outputs {
        &mut self.books.shared.out
    }

    pub fn on_request(
        &mut self,
        now: Millis,
        stream: StreamId,
        headers: Headers,
        has_body: bool,
        properties: &dyn Properties,
    ) -> Admission {
        let shared = &mut self.books.shared;
        let is_lookup = |it: &Lookup| it.path.could_match(&Target::of(&headers));
        if shared.sends_ids && shared.config.lookups().any(is_lookup) {
            (shared.out.commands).push_back(Command::Reply(stream, Response::not_found()));
            return Admission::Hold { inline: false };
        }
        let has_ids = shared.sends_ids && ID_HEADERS.iter().any(|it| headers.get(it).is_some());
        let let_through = |watch| match (has_ids, watch) {
            (true, _) => Admission::Strip {
                names: &ID_HEADERS,
                watch,
            },
            (false, true) => Admission::Watch,
            (false, false) => Admission::Pass,
        };
        let Some((party, arrival)) = Arrival::examine(shared, stream, headers, properties) else {
            return let_through(false);
        };
        shared.pace.expect_ticks(now);
        if party.path == Path::Unrouted {
            shared
                .out
                .count(Counter::Unrouted, Tally::of(&party.policy));
        }
        let admission = match (party.client, &party.path) {
            (Client::Watched, _) => let_through(true),
            (_, path) => Admission::Hold {
                inline: !matches!(path, Path::Detached(_)),
            },
        };
        let (caller, most) = (party.caller, party.policy.max_request_size as u64);
        let reading = Reading::new(now, &party, arrival, has_body);
        let declared = reading.declared.unwrap_or(0).min(most) as usize;
        let mut exchange = Box::new(Exchange::new(
            &mut self.books,
            party,
            Phase::Reading(reading.into()),
        ));
        let base = exchange.base();
        // Nobody gives way to bytes that are only declared, but a body that could not get its room
        // is refused before it is sent.
        let has_room = (!self.lacks(base + declared) || self.books.budget.is_outranked(caller, base + declared))
            // Envoy's ids wrap around, and an exchange can outlive its stream.
            && !self.exchanges.contains_key(&stream)
            && self.room_for_request(now, caller, base) >= base;
        self.books
            .step(now, &mut exchange, Input::Headers { has_room }, 0);
        if !matches!(exchange.phase, Phase::Done) {
            self.exchanges.insert(stream, exchange);
        }
        admission
    }

    pub fn on_stream(&mut self, now: Millis, stream: StreamId, event: Event) {
        let Some(exchange) = self.exchanges.get(&stream) else {
            return;
        };
        let (caller, held) = (exchange.party.caller, exchange.bodies());
        let more = match (&event, &exchange.phase) {
            (Event::RequestBody(chunk), Phase::Reading(it)) => {
                self.room_for_request(now, caller, it.body.room_needed(chunk).saturating_sub(held))
            }
            (Event::ResponseHead(head, _), Phase::Running(_)) => {
                self.room_for_response(now, caller, head.size())
            }
            (Event::ResponseTrailers(lines, _), _) => {
                self.room_for_response(now, caller, lines.size())
            }
            (Event::ResponseBody(chunk), _) => self.room_for_response(
                now,
                caller,
                exchange.capture.room_needed(chunk).saturating_sub(held),
            ),
            _ => 0,
        };
        self.step_with(now, stream, Input::Stream(event), more);
    }

    pub fn on_reply(&mut self, now: Millis, ticket: CallTicket, reply: Reply) {
        match ticket.purpose {
            Purpose::Forward(stream) => {
                let more = self.room_for_reply(now, stream, &reply);
                self.step_with(now, stream, Input::Reply(ticket.serial, reply), more);
            }
            Purpose::Lookup(stream) => {
                if let Some(Phase::Asking(claim)) = self.exchanges.get(&stream).map(|it| &it.phase)
                    && (claim.asking.as_ref()).is_some_and(|it| it.serial == ticket.serial)
                {
                    self.on_lookup(now, stream, reply);
                }
            }
            Purpose::OriginCheck => self.on_origin_check(now, ticket.serial, &reply),
        }
    }

    pub fn on_store(&mut self, now: Millis, ticket: Ticket, result: StoreResult) {
        let shared = &mut self.books.shared;
        let Some(stream) = ticket.stream else {
            shared
                .backlog
                .on_result(now, ticket, &result, &mut shared.out);
            return self.books.follow_backlog();
        };
        let exchange = self.exchanges.get(&stream);
        match exchange.map(|it| (it.party.caller, &it.phase)) {
            Some((caller, Phase::Claiming(claim)))
                if let Some(call) = claim.call
                    && call.ticket == ticket =>
            {
                if let Ok(Answer::Found { value, .. }) = &result {
                    self.books.budget.note_fetched(caller, value.len());
                }
                // After a freeze, a claim that was won long ago is no longer safe to act on.
                let is_stale = result.is_ok() && call.deadline <= now;
                let result = if is_stale {
                    Err(StoreError::MaybeApplied)
                } else {
                    result
                };
                let finding = Finding::of(result, &claim.id, &shared.sealer);
                self.share(now, stream, finding);
            }
            _ => self.step_to_run(now, stream, Input::Store(ticket, &result)),
        }
    }

    pub fn on_tick(&mut self, now: Millis) {
        let Books {
            shared,
            gate,
            outbox,
            ..
        } = &mut self.books;
        shared.pace.on_tick(now);
        shared.backlog.on_tick(now, &mut shared.out);
        gate.on_tick();
        outbox.on_tick();
        self.books.follow_backlog();
        while let Some(serial) = self.books.origin_checks.overdue(now) {
            self.on_origin_check(now, serial, &Reply::Broken);
        }
        if self.books.earliest.is_some_and(|earliest| earliest <= now) {
            let deadlines = self
                .exchanges
                .iter()
                .filter_map(|it| Some((it.1.phase.deadline()?, *it.0)));
            let due: Vec<_> = deadlines.filter(|it| it.0 <= now).collect();
            due.into_iter()
                .for_each(|(_, stream)| self.expire(now, stream));
            self.books.earliest = self
                .exchanges
                .values()
                .filter_map(|it| it.phase.deadline())
                .min();
        }
    }

    /// Gives one waiting thing its turn: work that finishes before work that starts. False if
    /// nothing can go.
    pub fn advance(&mut self, now: Millis) -> bool {
        let Books {
            shared,
            budget,
            gate,
            key_queues,
            outbox,
            ..
        } = &mut self.books;
        if shared.backlog.can_send(now) {
            shared
                .backlog
                .send(now, now + shared.pace.patience(now), &mut shared.out);
            self.books.follow_backlog();
            return true;
        }
        let ready_size = |stream| self.exchanges.get(&stream)?.ready_size(budget);
        let next = (outbox.next())
            .or_else(|| key_queues.next_leader(now))
            .or_else(|| gate.next(ready_size));
        next.map(|stream| self.step(now, stream, Input::Turn))
            .is_some()
    }

    /// No tick will come until the next request.
    pub fn rest(&mut self) {
        self.books.shared.pace.rest();
    }

    /// Logs a failed store call, unless the fault is the worker's own.
    pub fn report_store_failure(&mut self, now: Millis, line: &str) {
        let Shared { pace, out, .. } = &mut self.books.shared;
        let line = match pace.is_stalling(now) {
            true => "this worker is too busy to read the store's replies in time",
            false => line,
        };
        out.warn(now, Warning::StoreFailure, line);
    }

    pub fn wants_request_body(&self, stream: StreamId) -> bool {
        (self.exchanges.get(&stream)).is_some_and(|it| matches!(it.phase, Phase::Reading(_)))
    }

    pub fn wants_response_body(&self, stream: StreamId) -> bool {
        (self.exchanges.get(&stream)).is_some_and(|it| it.capture.wants_body())
    }

    pub fn is_call(&self, stream: StreamId) -> bool {
        (self.exchanges.get(&stream)).is_some_and(|it| it.party.is_call())
    }

    pub fn runs_inline(&self, stream: StreamId) -> bool {
        let exchange = self.exchanges.get(&stream);
        exchange.is_some_and(|it| {
            matches!(it.phase, Phase::Running(_)) && !matches!(it.party.path, Path::Detached(_))
        })
    }

    pub fn is_guarded(&self, stream: StreamId) -> bool {
        let phase = self.exchanges.get(&stream).map(|it| &it.phase);
        matches!(phase, Some(Phase::Running(it)) if it.guarded_until.is_some())
    }

    pub fn holds_response(&self, stream: StreamId) -> bool {
        let phase = self.exchanges.get(&stream).map(|it| &it.phase);
        matches!(phase, Some(Phase::Settling(it)) if it.holds_response())
    }

    pub fn load(&self) -> Load {
        Load {
            in_flight: self.exchanges.len(),
            bytes_held: self.books.budget.used(),
            pending_writes: self.books.shared.backlog.len(),
            queued: self.books.gate.len(),
        }
    }

    /// If so, the budget is also ready to say who should give way.
    fn lacks(&mut self, bytes: usize) -> bool {
        let lacks = self.books.budget.free() < bytes;
        if lacks {
            let all = self.exchanges.iter();
            (self.books.budget).rank(all.filter_map(|(id, it)| Some((it.as_loose()?, *id))));
        }
        lacks
    }

    /// Refuses the unsent requests of callers that hold more, if that is needed. Returns what is free.
    fn room_for_request(&mut self, now: Millis, caller: CallerId, bytes: usize) -> usize {
        while self.lacks(bytes) && self.books.budget.is_outranked(caller, bytes) && self.evict(now)
        {
        }
        self.books.budget.free()
    }

    /// Refuses anyone's unsent requests, if that is needed and enough. Returns what may be taken.
    fn room_for_response(&mut self, now: Millis, caller: CallerId, bytes: usize) -> usize {
        let headroom = self.books.budget.headroom(caller);
        while self.lacks(bytes) && bytes <= headroom && self.evict(now) {}
        self.books.budget.free().min(headroom)
    }

    fn evict(&mut self, now: Millis) -> bool {
        let victim = self.books.budget.loosest();
        victim
            .map(|stream| self.step(now, stream, Input::Evicted))
            .is_some()
    }

    /// Room for a reply to be held twice: for its client, and sealed for the store.
    fn room_for_reply(&mut self, now: Millis, stream: StreamId, reply: &Reply) -> usize {
        let Some(exchange) = self.exchanges.get(&stream) else {
            return 0;
        };
        let wanted = match reply {
            Reply::Answered(it) if it.body.len() <= exchange.party.policy.max_response_size => {
                2 * it.size()
            }
            Reply::Answered(it) => 2 * it.summary().size(),
            _ => 0,
        };
        // A run's body is let go with its reply. One that has not run keeps it.
        let freed = match exchange.phase {
            Phase::Running(_) => exchange.bodies(),
            _ => 0,
        };
        self.room_for_response(now, exchange.party.caller, wanted.saturating_sub(freed))
    }

    /// One lookup stands for every request that waits on its record.
    fn on_lookup(&mut self, now: Millis, stream: StreamId, reply: Reply) {
        let more = self.room_for_reply(now, stream, &reply);
        self.step_with(now, stream, Input::LookedUp(reply), more);
        if let Some(Phase::Claiming(claim)) = self.exchanges.get(&stream).map(|it| &it.phase)
            && let Some(asked) = claim.asked
        {
            for waiter in self.books.key_queues.waiters(&claim.id, u64::MAX) {
                self.step(now, waiter, Input::Asked(asked));
            }
        }
    }

    fn on_origin_check(&mut self, now: Millis, serial: u64, reply: &Reply) {
        let (marks, waiting) = self.books.origin_checks.on_reply(serial, reply);
        waiting
            .into_iter()
            .for_each(|stream| self.step(now, stream, Input::Marks(marks)));
    }

    fn expire(&mut self, now: Millis, stream: StreamId) {
        match self.exchanges.get(&stream).map(|it| &it.phase) {
            // Another's step may have moved it on.
            Some(phase) if phase.deadline().is_none_or(|at| at > now) => {}
            Some(Phase::Asking(_)) => self.on_lookup(now, stream, Reply::Broken),
            Some(Phase::Claiming(_)) => {
                self.share(now, stream, Finding::Failed(StoreError::MaybeApplied))
            }
            _ => self.step(now, stream, Input::Clock),
        }
    }

    /// Gives what a claim call found to its exchange, and to those that wait on the same record.
    fn share(&mut self, now: Millis, stream: StreamId, mut finding: Finding) {
        let Some(Exchange {
            party,
            phase: Phase::Claiming(claim),
            ..
        }) = self.exchanges.get(&stream).map(Box::as_ref)
        else {
            return;
        };
        let Some(call) = claim.call else { return };
        let failed = matches!(finding, Finding::Failed(_));
        if failed && self.books.shared.pace.has_starved(now, call.made) {
            finding = Finding::Starved;
        }
        // Whoever came after the call was sent could be misled by its answer, but not by its failure.
        let waiters = (self.books.key_queues).waiters(
            &claim.id,
            if failed { u64::MAX } else { call.ticket.serial },
        );
        // To the others, a write is the record that it wrote.
        let won = (matches!(finding, Finding::Written) && !waiters.is_empty())
            .then(|| Finding::Record(claim.written().clone(), Some(NEVER)));
        if let Finding::Record(record, _) = &finding
            && let Some(response) = &record.response
            && (!waiters.is_empty() || !self.books.outbox.is_open_to(Body::of(response)))
        {
            self.room_for_response(now, party.caller, response.body.len());
        }
        self.step_to_run(now, stream, Input::Found(&finding));
        let phase = self.exchanges.get(&stream).map(|it| &it.phase);
        if failed && matches!(phase, Some(Phase::Claiming(_))) {
            return;
        }
        for waiter in waiters {
            self.step(
                now,
                waiter,
                Input::Overheard(won.as_ref().unwrap_or(&finding)),
            );
        }
    }

    fn step(&mut self, now: Millis, stream: StreamId, input: Input) {
        self.step_with(now, stream, input, 0);
    }

    /// For an input that may let the request go, which then keeps a copy of its body if it can.
    fn step_to_run(&mut self, now: Millis, stream: StreamId, input: Input) {
        self.step_with(now, stream, input, self.books.budget.spare());
    }

    fn step_with(&mut self, now: Millis, stream: StreamId, input: Input, more: usize) {
        if let Some(exchange) = self.exchanges.get_mut(&stream) {
            self.books.step(now, exchange, input, more);
            if let Phase::Done = exchange.phase {
                self.exchanges.remove(&stream);
            }
        }
    }
}
