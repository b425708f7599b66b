//! A request's side of [the reservation](crate::model::Holder) that its random key needs.
//!
//! A request runs only if it holds its record and the reservation. They can be on different shards,
//! so no one command writes both. A fresh key sends the two together, and waits once. Anything else
//! is left to the Reserving phase.

use super::permit::{Permit, marker_life};
use super::step::{Call, Step};
use super::verdict::Finding;
use crate::model::{Holder, Millis, RecordId};
use crate::store::{Command, StoreError, StoreResult, Ticket, Write};

pub struct Reservation {
    pub id: RecordId,
    pub holder: Holder,
    /// The records of the redirects that led to this request. Their reservation is its own too.
    pub redirects: Vec<RecordId>,
    /// The write that went out with the claim.
    pub paired: Option<Paired>,
    /// The Unix time from which a rival's record may be gone, if the request is dated.
    pub expires_at: Option<Millis>,
}

pub struct Paired {
    pub call: Call,
    pub write: Write,
    pub finding: Option<Finding>,
    /// Whoever takes a reservation over first leaves a marker in its holder's record, which stops a
    /// claim that is still on its way. Past this time, such a marker could have come and gone.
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

    /// Under a new token, so that a swap on the one before it fails.
    pub fn seal(&self, step: &mut Step, holder: Holder, permit: &Permit) -> Write {
        let record = holder.to_record(step.shared.new_token(), permit.record.ttl);
        (step.shared).seal(&self.id, &record, permit.running.expires_in)
    }

    /// For a claim that is applied only if its record is absent.
    pub fn send_with_claim(&mut self, step: &mut Step, permit: &Permit) {
        let write = self.seal(step, self.holder, permit);
        self.paired = Some(Paired {
            call: step.call_to_claim(self.id, Command::Create(write.clone())),
            write,
            finding: None,
            trusted_until: step.now + marker_life(permit.record.ttl) / 2,
        });
    }

    /// Keeps the result of the paired write until the claim's is known.
    pub fn on_store(&mut self, step: &Step, ticket: Ticket, result: &StoreResult) {
        if let Some(paired) = &mut self.paired
            && paired.call.ticket == ticket
        {
            paired.finding = Some(finding(step, paired.call, &self.id, Some(result)));
        }
    }

    pub fn is_own(&self, holder: &Holder) -> bool {
        holder.record.is_some_and(|record| {
            self.holder.record == Some(record) || self.redirects.contains(&record)
        })
    }
}

/// What a call found. `None` is a timeout, and a reply that comes after that is no safer to act on.
pub fn finding(step: &Step, call: Call, id: &RecordId, result: Option<&StoreResult>) -> Finding {
    let result = match result {
        Some(result) if result.is_err() || step.now < call.deadline => result.clone(),
        _ => Err(StoreError::MaybeApplied),
    };
    match Finding::of(result, id, &step.shared.sealer) {
        Finding::Failed(_) if step.shared.pace.has_starved(step.now, call.made) => Finding::Starved,
        finding => finding,
    }
}
