//! A write that wins a key if it is applied.

use super::asking::BY_LOOKUP;
use crate::config::OnDoubt;
use crate::exchange::interface::Counter;
use crate::exchange::permit::{Displaced, Permit};
use crate::exchange::step::Step;
use crate::exchange::transition::Transition;
use crate::model::{Action, Event, Happened, Millis, Question, Record, RecordId, State};
use crate::store::{Command, NEVER, Prior};

pub struct Bid {
    pub permit: Box<Permit>,
    pub prior: Option<Prior>,
    /// An earlier try failed, and may land yet.
    pub in_doubt: bool,
    after_lookup: bool,
}

/// What a bid replaces.
pub enum Predecessor<'a> {
    None,
    Marker(&'a Record),
    /// A record that the policy lets run again, and the time that it has left.
    Doubtful(&'a Record, Millis),
    /// The service has said so.
    NotRun(&'a Question),
}

impl Bid {
    /// `record` is the running record of a first attempt.
    pub fn new(step: &mut Step, id: RecordId, mut record: Record, before: &Predecessor) -> Self {
        let (earlier, prior, left) = match *before {
            Predecessor::None => (None, None, None),
            Predecessor::Marker(it) => (Some(it), Some(Prior::new(&it.stamp_bytes(), NEVER)), None),
            Predecessor::Doubtful(it, left) => {
                let prior = Prior::unless_leased(&it.stamp_bytes(), it.ttl);
                (Some(it), Some(prior), Some(left))
            }
            Predecessor::NotRun(Question { record, left, .. }) => {
                let prior = Prior::new(&record.stamp_bytes(), *left);
                (Some(record), Some(prior), Some(*left))
            }
        };
        if let Some(earlier) = earlier {
            // A marker already has the next run's number.
            record.attempt = earlier.attempt.saturating_add(left.is_some().into());
        }
        let attempt = Event::new(Happened::Running, step.unix_time(), record.run());
        let history = &mut record.details_mut().history;
        if let Some(earlier) = earlier {
            history.clone_from(&earlier.details.history);
            history.note_lapse();
        }
        let after_lookup = matches!(before, Predecessor::NotRun(_));
        if after_lookup {
            history.add(Event::of_lookup(Action::Release, BY_LOOKUP, attempt.at));
        }
        history.add(attempt);
        // What the service has said still holds if this run is withdrawn. But where reruns are
        // allowed, any run but the first may have replaced one that happened.
        let policy = step.policy();
        let rules = [policy.on_unknown_outcome, policy.on_oversized_response];
        let was_first = earlier.is_some_and(|it| it.attempt == 1);
        let stays_free = after_lookup && (was_first || !rules.contains(&OnDoubt::Rerun));
        let displaced = earlier.zip(left).map(|(earlier, left)| {
            let mut put_back = if stays_free { &record } else { earlier }.clone();
            if stays_free {
                put_back.stamp.state = State::Released;
            }
            Box::new(Displaced {
                record: put_back,
                expires_at: step.now + left.min(earlier.ttl),
                unknown_for: earlier.unknown_for(left).unwrap_or_default(),
            })
        });
        Self {
            permit: Box::new(Permit::new(step, id, record, displaced)),
            prior,
            in_doubt: false,
            after_lookup,
        }
    }

    pub fn command(&self) -> Command {
        let running = self.permit.running.clone();
        match &self.prior {
            Some(prior) => Command::Swap(running, Some(prior.clone())),
            None => Command::Create(running),
        }
    }

    /// A swap, because it starts the lease anew if the first try did land.
    pub fn repeat(&mut self, step: &Step) -> Command {
        self.in_doubt = true;
        self.permit.schedule_renewal(step);
        let running = self.permit.running.clone();
        let prior = (self.prior.clone()).unwrap_or_else(|| Prior::new(&running.value, NEVER));
        Command::Swap(running, Some(prior))
    }

    pub fn won(self, step: &mut Step) -> Transition {
        if self.after_lookup {
            step.count(Counter::LookupNotRun);
        }
        Transition::Won(self.permit)
    }
}
