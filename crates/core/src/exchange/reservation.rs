//! A request's side of [the reservation](crate::model::Holder) that its random key needs.
//!
//! A request runs only if it holds its record and the reservation. They can be on different shards,
//! so no one command writes both. A fresh key sends the two together, and waits once. Anything else
//! is left to the Reserving phase.

use super::operation::AwaitedOperation;
use super::permit::{Permit, marker_life};
use super::step::Step;
use crate::model::{Holder, Millis, RecordId};
use crate::store::{self, Memo, StoreResult, Ticket, Write};

pub struct Reservation {
    pub id: RecordId,
    pub holder: Holder,
    /// The records of the redirects that led to this request. Their reservation is its own too.
    pub redirects: Vec<RecordId>,
    /// The write that went out with the claim.
    pub paired: Option<PairedWrite>,
    /// The Unix time from which an earlier attempt's record may have expired, if the request is
    /// dated.
    pub expires_at: Option<Millis>,
}

pub struct PairedWrite {
    pub awaited: AwaitedOperation,
    pub write: Write,
    /// With the time when it came. Only a claim that wins has to open it.
    pub result: Option<(Millis, StoreResult)>,
    /// A rival that takes this reservation over leaves a marker in our record, which fails our claim.
    /// So winning the claim shows that the reservation is still ours, but only until this time:
    /// later, such a marker may have expired.
    pub trusted_until: Millis,
}

impl Reservation {
    pub fn new(id: RecordId, holder: Holder) -> Self {
        Self {
            id,
            holder,
            redirects: Vec::new(),
            paired: None,
            expires_at: None,
        }
    }

    /// Each write has a new token, so that a swap which expects the previous reservation fails.
    pub fn seal(&self, step: &mut Step, holder: Holder, permit: &Permit) -> Write {
        let record = holder.to_record(step.shared.new_token(), permit.record.ttl);
        Write {
            memo: Memo::of_reservation(&permit.record, holder),
            ..(step.shared).seal(&self.id, &record, permit.running.expires_in)
        }
    }

    /// Creates the reservation in the same round trip in which the claim creates the record.
    pub fn send_with_claim(&mut self, step: &mut Step, permit: &Permit) {
        let write = self.seal(step, self.holder, permit);
        self.paired = Some(PairedWrite {
            awaited: step.submit_for_claim(self.id, store::Command::Create(write.clone())),
            write,
            result: None,
            trusted_until: step.now + marker_life(permit.record.ttl) / 2,
        });
    }

    /// For any operation of its request. A primary may have lost the marker that a rival left, so
    /// the paired write proves nothing any more.
    pub fn on_postponed(&mut self, ticket: Ticket, deadline: Millis) {
        if let Some(paired) = &mut self.paired {
            paired.awaited.postpone(ticket, deadline);
            paired.trusted_until = 0;
        }
    }

    /// Keeps the result of the paired write until the claim's is known.
    pub fn on_store(&mut self, step: &Step, ticket: Ticket, result: &StoreResult) {
        if let Some(paired) = &mut self.paired
            && paired.awaited.ticket == ticket
        {
            paired.result = Some((step.now, result.clone()));
        }
    }

    pub fn is_own(&self, holder: &Holder) -> bool {
        holder.record.is_some_and(|record| {
            self.holder.record == Some(record) || self.redirects.contains(&record)
        })
    }
}
