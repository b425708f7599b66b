//! One keyed request's state machine: which phase takes which input, and what follows.

use super::capture::Capture;
use super::ending::Ending;
use super::interface::{Counter, Event};
use super::permit::Permit;
use super::phase::{
    Asked, Claim, Marks, Queued, Reading, Replay, Reserving, Run, Settlement, answer_detached,
};
use super::reservation::Reservation;
use super::step::{Client, Path, Step};
use super::transition::Transition;
use super::verdict::{Finding, Stored};
use crate::model::{Code, Millis, Reply};
use crate::store::{StoreResult, Ticket};

pub enum Phase {
    /// The body is arriving.
    Reading(Box<Reading>),
    /// It waits to be admitted.
    Queued(Box<Queued>),
    /// Another request holds the key, or is asking the store about it.
    Waiting(Box<Claim>),
    /// A store call will say whether it may run.
    Claiming(Box<Claim>),
    /// The service is being asked what became of an earlier run.
    Asking(Box<Claim>),
    /// It holds its record, and needs its random key's reservation too.
    Reserving(Box<Reserving>),
    /// The stored response waits for its turn.
    Replaying(Box<Replay>),
    /// It may have reached the service.
    Running(Box<Run>),
    /// The origin is being asked whether its answer can be believed.
    Verifying(Box<Settlement>),
    /// The record's last write is on its way.
    Settling(Box<Settlement>),
    Done,
}

pub enum Input<'a> {
    Headers {
        has_room: bool,
    },
    Stream(Event),
    /// What it was waiting for is free.
    Turn,
    /// No other request on this worker wants its record.
    Alone,
    /// It must give its memory to another request.
    Evicted,
    /// The result of its own claim call.
    Found(&'a Finding),
    /// The result of another request's claim call on the same record.
    Overheard(&'a Finding),
    /// The reply to its own lookup.
    LookedUp(Reply),
    /// Another request's lookup has ended, and the next is worth making this much later.
    Asked(Asked),
    /// The result of any other store call.
    Store(Ticket, &'a StoreResult),
    /// The reply to the callout with this serial.
    Reply(u64, Reply),
    Marks(Marks),
    /// Its deadline has come.
    Clock,
}

impl Phase {
    /// `capture` is apart from the phase, because an observed response can end before its claim.
    pub fn step(mut self, step: &mut Step, capture: &mut Capture, input: Input) -> Self {
        let mut transition = match self.copy_response(step, capture, input) {
            Some(input) => self.take(step, input),
            None => Transition::Stay,
        };
        loop {
            if let (Self::Running(run), Transition::Stay) = (&mut self, &transition) {
                transition = match capture.take_ending() {
                    Some(ending) => Transition::Ended(ending),
                    None => run.on_messages(step, capture.messages()),
                };
            }
            if let Transition::Stay = transition {
                return self;
            }
            (self, transition) = self.follow(step, transition);
        }
    }

    /// The protocol. Each row gives the next phase, and what that phase says at once.
    #[rustfmt::skip]
    fn follow(self, step: &mut Step, transition: Transition) -> (Self, Transition) {
        use Phase::*;
        use Transition::*;
        match (self, transition) {
            (Reading(it),    Received)               => (queued(step, *it), Stay),
            (Queued(it),     Identified(identity))   => (Waiting(Claim::new(step, *identity, it.body).into()), Stay),
            (Queued(it),     NoKey)                  => running(Run::unkeyed(step, it.body)),

            (Waiting(it) | Claiming(it) | Asking(it), Called)
                                                     => (Claiming(it), Stay),
            (Waiting(it) | Claiming(it) | Asking(it), Wait)
                                                     => (Waiting(it), Stay),
            (Claiming(it),   Asked)                  => (Asking(it), Stay),
            (Waiting(_)  | Claiming(_), Replay(it))  => (replaying(step, it), Stay),
            (Waiting(it) | Claiming(it), FailOpen)   => fail_open(step, *it),
            (Claiming(mut it), Won(permit))          => match it.reservation.take() {
                Some(reservation)                    => reserving(step, it.body, permit, reservation),
                None                                 => run_permitted(step, it.body, permit),
            },
            (Reserving(it),  Reserved)               => run_permitted(step, it.body, it.permit),
            (Reserving(it),  Yield(problem))         => settling(Settlement::before_refusal(it.permit, problem), step),

            (Running(it),    Ended(ending))          => end_run(step, *it, ending),
            (Settling(it),   Unverified)             => (Verifying(it), Stay),
            (Verifying(it) | Settling(it), Written)  => (Settling(it), Stay),

            (_,              Refuse(problem))        => { step.refuse(&problem); (Done, Stay) }
            (_,              Finish)                 => (Done, Stay),
            // No phase says any other.
            (phase,          _)                      => (phase, Stay),
        }
    }

    fn take(&mut self, step: &mut Step, input: Input) -> Transition {
        use Input::*;
        use Phase::*;
        match (self, input) {
            (Reading(it), Headers { has_room }) => it.on_headers(step, has_room),
            (Reading(it), Stream(Event::RequestBody(chunk))) => it.on_body(step, chunk),
            (Reading(_), Stream(Event::RequestEnd)) => Transition::Received,
            (Reading(it), Clock) => it.on_timeout(step),

            (Queued(it), Turn) => it.on_turn(step),
            (Queued(_) | Replaying(..), Clock) => {
                Transition::refuse(step.overloaded("more arrive than this worker can serve"))
            }

            (Waiting(it), Alone) => it.on_alone(step),
            (Waiting(it), Turn) => it.on_turn(step),
            (Waiting(it), Overheard(finding)) => it.on_overheard(step, finding),
            (Waiting(it), Clock) => it.refuse(Code::InProgress),
            (Waiting(it), Asked(asked)) => {
                it.asked = Some(asked);
                Transition::Stay
            }
            (Claiming(it), Found(finding)) => it.on_found(step, finding),
            (Claiming(it), Store(ticket, result)) => {
                if let Some(reservation) = &mut it.reservation {
                    reservation.on_store(step, ticket, result);
                }
                Transition::Stay
            }
            (Asking(it), LookedUp(reply)) => it.on_lookup(step, reply),

            (Reserving(it), Store(ticket, result)) if it.awaits(ticket) => {
                it.on_result(step, Some(result))
            }
            (Reserving(it), Clock) => it.on_result(step, None),

            (Replaying(it), Turn) => it.on_turn(step),

            (Running(it), Reply(serial, reply)) if serial == it.serial => it.on_reply(step, reply),
            (Running(it), Store(ticket, result)) => it.on_renewed(step, ticket, result),
            (Running(it), Clock) => it.on_clock(step),

            (Verifying(it), Marks(marks)) => it.on_marks(step, marks),
            (Settling(it), Store(ticket, result))
                if it.write.as_ref().is_some_and(|it| it.0.ticket == ticket) =>
            {
                it.on_result(step, Some(result))
            }
            (Settling(it), Clock) => it.on_result(step, None),

            // These have claimed nothing. The others must leave their record right.
            (Reading(_) | Queued(_) | Waiting(_) | Replaying(..), Evicted) => {
                Transition::refuse(step.overloaded("memory_budget is used up"))
            }
            (Reading(_), Stream(Event::ClientLeft)) => Transition::Finish,
            (Queued(_) | Waiting(_) | Replaying(..), Stream(Event::ClientLeft))
                if step.client() == Client::Gone =>
            {
                Transition::Finish
            }

            // Late or repeated, and meant for a phase that is over.
            _ => Transition::Stay,
        }
    }

    /// Takes the events of a response that streams through, and returns any other input.
    fn copy_response<'a>(
        &self,
        step: &mut Step,
        capture: &mut Capture,
        input: Input<'a>,
    ) -> Option<Input<'a>> {
        let is_inline = !matches!(step.party.path, Path::Detached(_));
        let has_gone_on = step.client() == Client::Watched || matches!(self, Self::Running(_));
        match input {
            Input::Stream(Event::ResponseHead(head, responder)) => {
                capture.start(step, head, responder)
            }
            Input::Stream(Event::ResponseBody(chunk)) => capture.append(chunk, step.room),
            Input::Stream(Event::ResponseTrailers(lines, declared)) => {
                capture.add_trailers(lines, declared, step.room)
            }
            Input::Stream(Event::ResponseEnd) => capture.finish(),
            Input::Stream(Event::ClientLeft) => {
                if is_inline && has_gone_on {
                    capture.cut_short();
                }
                if step.client() == Client::Held {
                    step.party.client = Client::Gone;
                }
                return Some(input);
            }
            other => return Some(other),
        }
        None
    }

    pub fn deadline(&self) -> Option<Millis> {
        match self {
            Self::Reading(it) => Some(it.deadline()),
            Self::Queued(it) => Some(it.deadline),
            Self::Waiting(it) => Some(it.wait_until),
            Self::Claiming(it) => it.call.map(|call| call.deadline),
            Self::Asking(it) => it.asking.as_ref().map(|lookup| lookup.deadline),
            Self::Reserving(it) => it.deadline(),
            Self::Replaying(it) => Some(it.deadline),
            Self::Running(it) => it.deadline(),
            Self::Settling(it) => it.write.as_ref().map(|write| write.0.deadline),
            // The check has the deadline.
            Self::Verifying(_) | Self::Done => None,
        }
    }
}

fn queued(step: &Step, reading: Reading) -> Phase {
    Phase::Queued(Queued::new(step, reading.arrival, reading.body.bytes).into())
}

fn replaying(step: &Step, stored: Stored) -> Phase {
    Phase::Replaying(Replay::new(step, stored).into())
}

fn fail_open(step: &mut Step, claim: Claim) -> (Phase, Transition) {
    step.conclude(Counter::FailedOpen);
    let ids = claim.record.run().map(|run| (claim.id, run));
    running(Run::keyed(step, claim.body, ids, None))
}

fn reserving(
    step: &mut Step,
    body: Vec<u8>,
    permit: Box<Permit>,
    reservation: Reservation,
) -> (Phase, Transition) {
    let mut reserving = Box::new(Reserving::new(step, body, permit, reservation));
    let transition = reserving.on_start(step);
    (Phase::Reserving(reserving), transition)
}

fn run_permitted(step: &mut Step, body: Vec<u8>, permit: Box<Permit>) -> (Phase, Transition) {
    if step.client() == Client::Gone {
        return settling(Settlement::after_run(step, permit, Ending::unsent()), step);
    }
    let ids = permit.record.run().map(|run| (permit.id, run));
    running(Run::keyed(step, body, ids, Some(permit)))
}

fn running(run: Run) -> (Phase, Transition) {
    let transition = run.on_start();
    (Phase::Running(run.into()), transition)
}

fn end_run(step: &mut Step, run: Run, ending: Ending) -> (Phase, Transition) {
    let Some(permit) = run.permit else {
        answer_detached(step, ending.response, ending.responder, None);
        return (Phase::Done, Transition::Stay);
    };
    settling(Settlement::after_run(step, permit, ending), step)
}

fn settling(mut settlement: Settlement, step: &mut Step) -> (Phase, Transition) {
    let transition = settlement.on_start(step);
    (Phase::Settling(settlement.into()), transition)
}
