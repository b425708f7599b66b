//! Steps one exchange, then brings the worker's queues and memory budget into line with its phase.
//! No phase touches a queue itself, so none can forget to leave one.

use super::backlog::Backlog;
use super::capacity::{AdmissionQueue, KeyQueues, ReplayQueue};
use super::origin_checks::OriginChecks;
use super::protocol::{Input, Phase};
use super::shared::Shared;
use super::state::{Exchange, Position};
use super::step::Step;
use crate::model::Millis;

pub struct Scheduler {
    pub shared: Shared,
    pub backlog: Backlog,
    pub admission_queue: AdmissionQueue,
    pub key_queues: KeyQueues,
    pub replay_queue: ReplayQueue,
    pub origin_checks: OriginChecks,
    /// No exchange's deadline is before this.
    pub next_deadline: Option<Millis>,
}

impl Scheduler {
    pub fn new(shared: Shared) -> Self {
        Self {
            admission_queue: AdmissionQueue::new(&shared.config),
            shared,
            backlog: Backlog::default(),
            key_queues: KeyQueues::default(),
            replay_queue: ReplayQueue::default(),
            origin_checks: OriginChecks::default(),
            next_deadline: None,
        }
    }

    /// `granted` is how many more bytes the exchange may hold afterwards.
    pub fn step(&mut self, now: Millis, exchange: &mut Exchange, input: Input, granted: usize) {
        let (before, allowance) = (exchange.position(), exchange.body_bytes() + granted);
        let mut next = Some(input);
        while let Some(input) = next {
            if let Input::Turn = input {
                self.count_turn(exchange);
            }
            let step = &mut Step {
                now,
                request: &mut exchange.request,
                shared: &mut self.shared,
                backlog: &mut self.backlog,
                allowance,
            };
            let phase = std::mem::replace(&mut exchange.phase, Phase::Done);
            exchange.phase = phase.step(step, &mut exchange.capture, input);
            next = self.immediate_input(exchange, before);
        }
        let is_claiming = matches!(exchange.phase, Phase::Claiming(_) | Phase::Reserving(_));
        if let Some(share) = exchange.window_share.take_if(|_| !is_claiming) {
            self.admission_queue.release(share);
        }
        let (budget, charge) = (&mut self.shared.budget, exchange.charge());
        budget.recharge(exchange.queue_entry(), exchange.charged, charge);
        exchange.charged = charge;
        self.reposition(now, exchange, before);
        let deadlines = [self.next_deadline, exchange.phase.deadline()];
        self.next_deadline = deadlines.into_iter().flatten().min();
    }

    /// The next input for an exchange that has just come to a queue, if it need not or cannot wait.
    fn immediate_input(&self, exchange: &Exchange, before: Position) -> Option<Input<'static>> {
        match exchange.position() {
            position if position == before => None,
            Position::AdmissionQueue { body_size } => {
                let is_open = self.admission_queue.can_skip(body_size);
                (is_open && exchange.size_if_ready(&self.shared).is_some()).then_some(Input::Turn)
            }
            Position::KeyQueue(position) if !position.leads => {
                (!self.key_queues.exists(&position.id)).then_some(Input::Alone)
            }
            Position::ReplayQueue(body) if self.replay_queue.can_skip(body) => Some(Input::Turn),
            Position::ReplayQueue(body) => {
                let available = self.shared.budget.free_for(exchange.request.caller);
                (self.replay_queue.cost_of(body) > available).then_some(Input::Evicted)
            }
            _ => None,
        }
    }

    /// Counts an exchange's turn against the limits of its queue.
    fn count_turn(&mut self, exchange: &mut Exchange) {
        match exchange.position() {
            Position::AdmissionQueue { body_size } => {
                let expected = self.shared.budget.last_fetched(exchange.request.caller);
                exchange.window_share = Some(self.admission_queue.admit(body_size, expected));
            }
            Position::ReplayQueue(body) => self.replay_queue.count_sent(body),
            _ => {}
        }
    }

    fn reposition(&mut self, now: Millis, exchange: &Exchange, before: Position) {
        let (after, entry, shared) = (
            exchange.position(),
            exchange.queue_entry(),
            &mut self.shared,
        );
        if after == before {
            return;
        }
        (self.key_queues).update(
            now,
            entry.stream,
            before.in_key_queue(),
            after.in_key_queue(),
        );
        match before {
            Position::AdmissionQueue { body_size } => self.admission_queue.leave(entry, body_size),
            Position::ReplayQueue(body) => self.replay_queue.leave(entry, body, &mut shared.budget),
            Position::Owner { id, .. } => shared.note_key_in_use(id, false),
            Position::KeyQueue(_) | Position::None => {}
        }
        match after {
            Position::AdmissionQueue { body_size } => self.admission_queue.enter(entry, body_size),
            Position::ReplayQueue(body) => self.replay_queue.enter(entry, body, &mut shared.budget),
            Position::Owner { id, verifying } => {
                shared.note_key_in_use(id, true);
                if verifying {
                    self.origin_checks.ask(now, shared, &exchange.request);
                }
            }
            Position::KeyQueue(_) | Position::None => {}
        }
    }
}
