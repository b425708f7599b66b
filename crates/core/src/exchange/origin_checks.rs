//! Asks an origin whether it marks Envoy's own replies. Without the marks, a connection lost in
//! mid-request would read as the service's 503, and free the key.
//!
//! The question is a request that Envoy refuses by itself, before any route. It is asked anew
//! whenever the answer matters, because a control plane can change the origin at any time.

use std::sync::Arc;

use super::interface::Purpose;
use super::phase::OriginCheckResult;
use super::shared::Shared;
use super::step::{Delivery, RequestContext};
use crate::model::{
    Callout, Headers, Millis, PROXY_FLAGS_HEADER, Reply, Request, Response, StreamId,
};

/// Envoy's answer to an upgrade that it does not know. A service ignores one.
const UPGRADE_REFUSED: u16 = 403;

/// At most one for each origin.
#[derive(Default)]
pub struct OriginChecks(Vec<Check>);

struct Check {
    cluster: Arc<str>,
    serial: u64,
    deadline: Millis,
    waiting: Vec<StreamId>,
}

impl OriginChecks {
    /// Starts a check of the request's origin, or joins the one that is out.
    pub fn ask(&mut self, now: Millis, shared: &mut Shared, request: &RequestContext) {
        let Delivery::Detached(origin) = &request.delivery else {
            return;
        };
        let (cluster, stream) = (&origin.cluster, request.stream);
        if let Some(check) = self.0.iter_mut().find(|check| check.cluster == *cluster) {
            return check.waiting.push(stream);
        }
        let mut headers = Headers::from_iter([
            (":method", "OPTIONS"),
            (":path", "/.well-known/idempotency-origin-check"),
            ("connection", "upgrade"),
            ("upgrade", "idempotency-origin-check"),
        ]);
        let authority = request.headers.get(":authority");
        headers.push(":authority", authority.unwrap_or_default());
        let timeout = shared.loop_monitor.store_timeout(now);
        let callout = Callout {
            cluster: Arc::clone(cluster),
            request: Request {
                headers,
                body: Vec::new(),
            },
            timeout,
        };
        self.0.push(Check {
            cluster: Arc::clone(cluster),
            serial: shared.out.call_out(Purpose::OriginCheck, callout),
            deadline: now + timeout,
            waiting: vec![stream],
        });
    }

    pub fn overdue(&self, now: Millis) -> Option<u64> {
        let check = self.0.iter().find(|check| check.deadline <= now)?;
        Some(check.serial)
    }

    /// The answer, and who waits for it.
    pub fn on_reply(&mut self, serial: u64, reply: &Reply) -> (OriginCheckResult, Vec<StreamId>) {
        let result = match reply {
            Reply::Answered(response) => read(response),
            _ => OriginCheckResult::Unanswered,
        };
        let ended = self.0.extract_if(.., |check| check.serial == serial);
        (result, ended.flat_map(|check| check.waiting).collect())
    }
}

fn read(response: &Response) -> OriginCheckResult {
    let has = |name| response.headers.get(name).is_some();
    match response.status {
        _ if has(PROXY_FLAGS_HEADER) => OriginCheckResult::Reliable,
        UPGRADE_REFUSED => OriginCheckResult::Unmarked,
        // An Envoy would have refused it, so `forward` leads straight to the service.
        _ if has("x-envoy-upstream-service-time") => OriginCheckResult::Reliable,
        _ => OriginCheckResult::Unanswered,
    }
}
