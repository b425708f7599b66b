//! A client that follows a redirect sends the same key with another request. Each request of such a
//! chain has a record of its own, whose id is derived from the one before. This walks the chain.

use crate::exchange::reservation::Reservation;
use crate::exchange::step::Step;
use crate::model::redirect::Redirected;
use crate::model::{Record, RecordId};
use crate::store::{self, NEVER, Prior};

const MAX_REDIRECTS: u8 = 5;

#[derive(Default)]
pub struct Redirects {
    passed: u8,
    /// The last redirect's `Location` is not this request's target. So the request may be answered
    /// from the next record, but may not claim it.
    pub led_elsewhere: bool,
    /// One of the redirects answered a request for this same path, and so holds this request's
    /// reservation.
    shares_reservation: bool,
}

impl Redirects {
    /// Passes the redirect that is stored under `id`. `None` if the chain is too long.
    pub fn pass(
        &mut self,
        step: &mut Step,
        (id, found): (RecordId, &Record),
        hop: Redirected,
        ours: &Record,
        reservation: Option<&mut Reservation>,
    ) -> Option<RecordId> {
        if self.passed == MAX_REDIRECTS {
            return None;
        }
        (self.passed, self.led_elsewhere) = (self.passed + 1, hop == Redirected::Elsewhere);
        // The next record is found only through this one, which must therefore outlast it.
        let life = 2 * ours.ttl + step.policy().lease;
        let prior = Prior::new(&found.stamp_bytes(), NEVER);
        let write = step.shared.seal(&id, found, life);
        step.submit(id, store::Command::Swap(write, Some(prior)));

        let next = id.after_redirect();
        self.shares_reservation |= found.details.path == ours.details.path;
        if let Some(reservation) = reservation {
            reservation.redirects.push(id);
            if !self.shares_reservation {
                reservation.holder.record = Some(next);
            }
        }
        Some(next)
    }
}
