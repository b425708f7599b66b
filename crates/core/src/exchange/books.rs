//! Steps one exchange, and keeps the worker's queues and accounts in line with its phase.

use super::backlog::Movement;
use super::capture::Capture;
use super::origin_checks::OriginChecks;
use super::protocol::{Input, Phase};
use super::room::{Body, Budget, Gate, Holding, KeyQueues, Outbox, Place, Slot};
use super::shared::Shared;
use super::step::{Party, Path, Step};
use crate::model::caller::CallerId;
use crate::model::{Millis, RecordId};

pub struct Exchange {
    pub party: Party,
    pub phase: Phase,
    pub capture: Capture,
    /// Its place among all arrivals, as a serial number.
    arrival: u64,
    /// What it costs besides bodies.
    base: usize,
    charged: Holding,
    /// From its admission until its first claim is over.
    slot: Option<Slot>,
}

/// Where the worker keeps track of an exchange.
#[derive(Clone, Copy, PartialEq)]
enum Seat {
    None,
    Gate { size: usize },
    Key(Place),
    Outbox(Body),
    Owner { id: RecordId, verifying: bool },
}

impl Exchange {
    pub fn new(books: &mut Books, party: Party, phase: Phase) -> Self {
        Self {
            arrival: books.shared.out.next_serial(),
            base: books.budget.overhead() + party.headers.size(),
            party,
            phase,
            capture: Capture::default(),
            charged: Holding::default(),
            slot: None,
        }
    }

    pub fn base(&self) -> usize {
        self.base
    }

    /// Its caller and arrival, if it could be refused to make room.
    pub fn as_loose(&self) -> Option<(CallerId, u64)> {
        (self.charged.loose > 0).then_some((self.party.caller, self.arrival))
    }

    /// The bodies that it is charged for.
    pub fn bodies(&self) -> usize {
        self.charged.total().saturating_sub(self.base)
    }

    /// The size of its body, if it is queued and memory lets it start.
    pub fn ready_size(&self, budget: &Budget) -> Option<usize> {
        let Phase::Queued(queued) = &self.phase else {
            return None;
        };
        (budget.may_pin(self.party.caller, self.holding().total())).then_some(queued.body.len())
    }

    fn holding(&self) -> Holding {
        let loose = |bytes| Holding {
            loose: self.base + bytes,
            pinned: 0,
        };
        let pinned = |bytes| Holding::pinned(self.base + bytes);
        match &self.phase {
            Phase::Reading(it) => loose(it.body.bytes.capacity()),
            Phase::Queued(it) => loose(it.body.capacity()),
            Phase::Waiting(it) => loose(it.body.capacity()),
            Phase::Replaying(..) => loose(0),
            Phase::Claiming(it) | Phase::Asking(it) => pinned(it.size()),
            Phase::Reserving(it) => pinned(it.body.capacity()),
            Phase::Running(it) => pinned(it.size + self.capture.size()),
            Phase::Verifying(it) | Phase::Settling(it) => pinned(it.size()),
            Phase::Done => Holding::default(),
        }
    }

    fn seat(&self) -> Seat {
        let owner = |id, verifying| Seat::Owner { id, verifying };
        match &self.phase {
            Phase::Reading(_) | Phase::Done => Seat::None,
            Phase::Queued(it) => Seat::Gate {
                size: it.body.len(),
            },
            Phase::Waiting(it) | Phase::Claiming(it) | Phase::Asking(it) => Seat::Key(Place {
                id: it.id,
                since: it.since,
                leads: !matches!(self.phase, Phase::Waiting(_)),
            }),
            Phase::Replaying(it) => Seat::Outbox(it.body),
            Phase::Running(it) => (it.permit.as_ref()).map_or(Seat::None, |it| owner(it.id, false)),
            Phase::Reserving(it) => owner(it.permit.id, false),
            Phase::Verifying(it) => owner(it.permit.id, true),
            Phase::Settling(it) => owner(it.permit.id, false),
        }
    }
}

impl Seat {
    fn place(self) -> Option<Place> {
        match self {
            Self::Key(place) => Some(place),
            _ => None,
        }
    }
}

pub struct Books {
    pub shared: Shared,
    pub budget: Budget,
    pub gate: Gate,
    pub key_queues: KeyQueues,
    pub outbox: Outbox,
    pub origin_checks: OriginChecks,
    /// No exchange's deadline is before this.
    pub earliest: Option<Millis>,
}

impl Books {
    pub fn new(shared: Shared) -> Self {
        Self {
            budget: Budget::new(&shared.config),
            gate: Gate::new(&shared.config),
            shared,
            key_queues: KeyQueues::default(),
            outbox: Outbox::default(),
            origin_checks: OriginChecks::default(),
            earliest: None,
        }
    }

    /// `more` is how many more bytes the exchange may hold afterwards.
    pub fn step(&mut self, now: Millis, exchange: &mut Exchange, input: Input, more: usize) {
        let (before, room) = (exchange.seat(), exchange.bodies() + more);
        let mut next = Some(input);
        while let Some(input) = next {
            if let Input::Turn = input {
                self.count_turn(exchange);
            }
            let step = &mut Step {
                now,
                party: &mut exchange.party,
                shared: &mut self.shared,
                room,
            };
            let phase = std::mem::replace(&mut exchange.phase, Phase::Done);
            exchange.phase = phase.step(step, &mut exchange.capture, input);
            next = self.without_waiting(exchange, before);
        }
        let is_claiming = matches!(exchange.phase, Phase::Claiming(_) | Phase::Reserving(_));
        if let Some(slot) = exchange.slot.take_if(|_| !is_claiming) {
            self.gate.release(slot);
        }
        let holding = exchange.holding();
        let request = Some((exchange.arrival, exchange.party.stream));
        self.budget
            .update(exchange.party.caller, request, exchange.charged, holding);
        exchange.charged = holding;
        self.reseat(now, exchange, before);
        self.earliest = self
            .earliest
            .into_iter()
            .chain(exchange.phase.deadline())
            .min();
        self.follow_backlog();
    }

    /// Charges the writes that have joined the backlog, and frees those that have left it.
    pub fn follow_backlog(&mut self) {
        if self.shared.backlog.movements.is_empty() {
            return;
        }
        for movement in std::mem::take(&mut self.shared.backlog.movements) {
            let (write, joins) = match movement {
                Movement::Joined(write) => (write, true),
                Movement::Left(write) => (write, false),
            };
            let (caller, bytes) = write.charge;
            let [old, new] = if joins { [0, bytes] } else { [bytes, 0] }.map(Holding::pinned);
            self.budget.update(caller, None, old, new);
            if let Some(id) = write.key {
                self.shared.note_key_in_use(id, joins);
            }
        }
    }

    /// The input for an exchange that has just come to a queue in which it need not wait.
    fn without_waiting(&self, exchange: &Exchange, before: Seat) -> Option<Input<'static>> {
        match exchange.seat() {
            seat if seat == before => None,
            Seat::Gate { size } => {
                let is_open = self.gate.len() == 0 && self.gate.has_room_for(size);
                (is_open && exchange.ready_size(&self.budget).is_some()).then_some(Input::Turn)
            }
            Seat::Key(place) if !place.leads => {
                (!self.key_queues.exists(&place.id)).then_some(Input::Alone)
            }
            Seat::Outbox(body) if self.outbox.is_open_to(body) => Some(Input::Turn),
            Seat::Outbox(body) => {
                let room = self
                    .budget
                    .free()
                    .min(self.budget.headroom(exchange.party.caller));
                (self.outbox.cost_of(body) > room).then_some(Input::Evicted)
            }
            _ => None,
        }
    }

    fn count_turn(&mut self, exchange: &mut Exchange) {
        match exchange.seat() {
            Seat::Gate { size } => {
                let expected = self.budget.last_fetched(exchange.party.caller);
                exchange.slot = Some(self.gate.admit(size, expected));
            }
            Seat::Outbox(body) => self.outbox.count_sent(body),
            _ => {}
        }
    }

    fn reseat(&mut self, now: Millis, exchange: &Exchange, before: Seat) {
        let (after, arrival) = (exchange.seat(), exchange.arrival);
        let Party { stream, caller, .. } = exchange.party;
        if after == before {
            return;
        }
        self.key_queues
            .update(now, stream, before.place(), after.place());
        match before {
            Seat::Gate { size } => self.gate.leave(caller, size, arrival),
            Seat::Outbox(body) => self.outbox.leave(caller, body, arrival, &mut self.budget),
            Seat::Owner { id, .. } => self.shared.note_key_in_use(id, false),
            Seat::Key(_) | Seat::None => {}
        }
        match after {
            Seat::Gate { size } => self.gate.enter(caller, size, arrival, stream),
            Seat::Outbox(body) => {
                self.outbox
                    .enter(caller, body, arrival, stream, &mut self.budget)
            }
            Seat::Owner { id, verifying } => {
                self.shared.note_key_in_use(id, true);
                if verifying && let Path::Detached(to) = &exchange.party.path {
                    let headers = &exchange.party.headers;
                    self.origin_checks
                        .ask(now, &mut self.shared, &to.cluster, stream, headers);
                }
            }
            Seat::Key(_) | Seat::None => {}
        }
    }
}
