//! The headers that name a run to the service, which keeps them to answer lookups.

use super::digest::{FieldHasher, to_hex};
use super::{Record, RecordId};

pub const RECORD_HEADER: &str = "idempotency-record";
pub const RUN_HEADER: &str = "idempotency-run";
pub const FINGERPRINT_HEADER: &str = "idempotency-fingerprint";
pub const OPERATION_HEADER: &str = "idempotency-operation";

/// Removed from every client's request once the filter sends ids. Servers that follow CGI read an
/// underscore as a hyphen.
pub const ID_HEADERS: [&str; 8] = [
    RECORD_HEADER,
    RUN_HEADER,
    FINGERPRINT_HEADER,
    OPERATION_HEADER,
    "idempotency_record",
    "idempotency_run",
    "idempotency_fingerprint",
    "idempotency_operation",
];

pub type RunIds = Vec<(&'static str, String)>;

impl Record {
    /// Empty unless the service is told the run's id. `reservation` is that of a random key, which
    /// is the same under any credentials.
    pub fn run_ids(&self, id: RecordId, reservation: Option<RecordId>) -> RunIds {
        let Some(run) = self.run() else {
            return Vec::new();
        };
        let credentials = self.details.credentials.as_ref();
        let mut fingerprint = FieldHasher::new("request and credentials");
        fingerprint.field(&self.fingerprint);
        fingerprint.field(credentials.map_or(&[], |digest| digest));
        let mut ids = vec![
            (RECORD_HEADER, to_hex(&id.0)),
            (RUN_HEADER, to_hex(&run.0)),
            (FINGERPRINT_HEADER, to_hex(&fingerprint.finish())),
        ];
        ids.extend(reservation.map(|operation| (OPERATION_HEADER, to_hex(&operation.0))));
        ids
    }
}
