//! The write that wins a key if it is applied: a running record, and what that may replace.

use super::lookup::BY_LOOKUP;
use crate::config::OnDoubt;
use crate::exchange::interface::Counter;
use crate::exchange::permit::{Displaced, Permit};
use crate::exchange::step::Step;
use crate::exchange::transition::Transition;
use crate::model::{Action, Event, Happened, Millis, Question, Record, RecordId, State};
use crate::store::{self, NEVER, Prior};

pub struct ClaimWrite {
    pub permit: Box<Permit>,
    pub prior: Option<Prior>,
    /// An earlier try failed, and may land yet.
    pub in_doubt: bool,
    after_lookup: bool,
}

/// What a claim replaces.
pub enum Predecessor<'a> {
    None,
    /// A released record.
    Marker(&'a Record),
    /// A record that the policy lets run again, and the time that it has left.
    Doubtful(&'a Record, Millis),
    /// A record whose run, the service has said, did not happen.
    NotRun(&'a Question),
}

impl ClaimWrite {
    /// `record` is the running record of a first attempt.
    pub fn new(step: &mut Step, id: RecordId, mut record: Record, before: &Predecessor) -> Self {
        let (earlier, prior, left) = match *before {
            Predecessor::None => (None, None, None),
            Predecessor::Marker(marker) => {
                let prior = Prior::new(&marker.stamp_bytes(), NEVER);
                (Some(marker), Some(prior), None)
            }
            Predecessor::Doubtful(record, left) => {
                let prior = Prior::unless_leased(&record.stamp_bytes(), record.ttl);
                (Some(record), Some(prior), Some(left))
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
        // If this claim is withdrawn, the key stays free, since the service said that the earlier run
        // did not happen. But where reruns are allowed, a run before that one may have.
        let policy = step.policy();
        let rules = [policy.on_unknown_outcome, policy.on_oversized_response];
        let was_first = earlier.is_some_and(|earlier| earlier.attempt == 1);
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

    pub fn command(&self) -> store::Command {
        let running = self.permit.running.clone();
        match &self.prior {
            Some(prior) => store::Command::Swap(running, Some(prior.clone())),
            None => store::Command::Create(running),
        }
    }

    /// The command for another try. It is a swap, so that it renews the lease if the first did land.
    pub fn repeat(&mut self, step: &Step) -> store::Command {
        self.in_doubt = true;
        self.permit.schedule_renewal(step);
        let running = self.permit.running.clone();
        let prior = (self.prior.clone()).unwrap_or_else(|| Prior::new(&running.value, NEVER));
        store::Command::Swap(running, Some(prior))
    }

    pub fn won(self, step: &mut Step) -> Transition {
        if self.after_lookup {
            step.count(Counter::LookupNotRun);
        }
        Transition::Won(self.permit)
    }
}
