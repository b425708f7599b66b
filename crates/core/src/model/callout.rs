//! An HTTP call that the filter makes by itself.

use std::sync::Arc;

use super::{Millis, Request, Response};

#[derive(Debug)]
pub struct Callout {
    pub cluster: Arc<str>,
    pub request: Request,
    pub timeout: Millis,
}

impl Callout {
    /// Envoy times a callout out by itself. Our own deadline, this much later, is a backstop.
    pub const GRACE: Millis = 1000;

    // The two reasons for which Envoy refuses to start one.
    pub const NO_CLUSTER: &str = "no cluster of that name";
    pub const NO_ENDPOINT: &str = "no healthy endpoint, or an open circuit breaker";
}

/// What came of a callout.
#[derive(Debug)]
pub enum Reply {
    Answered(Response),
    /// Reset, timed out, or over the proxy's size limit.
    Broken,
    /// The proxy refused to make the call, for this reason.
    NotSent(&'static str),
}
