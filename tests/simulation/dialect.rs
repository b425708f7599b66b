//! How a seed's clients and service spell an operation: where its key is, and whether it is gRPC.

use idempotency_core::model::{Headers, Millis, Request, Response};

use crate::callers::Callers;
use crate::history::{Hop, Operation};
use crate::scenario::Scenario;

/// Where clocks are right, Unix time is this far ahead of true time.
pub const EPOCH: Millis = 784_111_776_000;
/// When every client says that it first sent its request, in true time and as a date.
pub const FIRST_SENT: (Millis, &str) = (1000, "Sun, 06 Nov 1994 08:49:37 GMT");
/// The bit of a payload that stands for other credentials.
pub const OTHER_CREDENTIALS: u8 = 2;
pub const ECHOED: &str = "x-trace";
pub const DROPPED: &str = "x-once";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keys {
    Header,
    Query,
    Form,
    /// Two members of a JSON body, which also has one that changes on each attempt.
    Members,
    /// A UUID that finds its record alone, sent with credentials that may change.
    Global,
}

impl Keys {
    pub fn settings(self) -> &'static str {
        match self {
            Self::Header => r#""key":null"#,
            Self::Query => r#""key":[{"query":"k"}]"#,
            Self::Form => r#""key":[{"form":"k"}]"#,
            Self::Members => {
                r#""key":[{"json":"/s"},{"json":"/i"}],"fingerprint":"json",
                "fingerprint_ignore":["/at"]"#
            }
            Self::Global => r#""key_scope":"global","key_format":"uuid""#,
        }
    }
}

impl Scenario {
    /// A record lasts until its date plus `ttl`.
    pub fn longest_ttl(&self) -> Millis {
        self.ttl + u64::from(self.first_sent) * FIRST_SENT.0
    }

    pub fn needs_body(&self) -> bool {
        self.grpc || matches!(self.keys, Keys::Form | Keys::Members)
    }

    /// Two callers pick one UUID only if the filter can know that they are two.
    fn key(&self, Operation { caller, key, .. }: Operation) -> String {
        let is_shared = self.callers != Callers::Tokens && self.keys != Keys::Global;
        let owner = if is_shared { 0 } else { caller };
        match self.random_keys {
            true => format!("{owner:08}-0000-4000-8000-{key:012}"),
            false => key.to_string(),
        }
    }

    pub fn path(&self, operation: Operation, payload: u8) -> String {
        let has_more = !operation.has_body && payload % 2 == 1;
        let slash = if operation.hop == Hop::Second {
            "/"
        } else {
            ""
        };
        let path = format!("/pay{slash}?{}", if has_more { "more" } else { "" });
        match self.keys {
            Keys::Query => format!("{path}&k=k%2D{}", self.key(operation)),
            _ => path,
        }
    }

    /// It has no credentials yet.
    pub fn request(&self, operation: Operation, payload: u8, number: usize) -> Request {
        let (key, variant) = (self.key(operation), payload % 2);
        let mut body = vec![b'a' + variant; 30];
        let mut headers = Headers::from_iter([
            (":method", if operation.observed { "PUT" } else { "POST" }),
            (":authority", "shop"),
            (":path", &self.path(operation, payload)),
            (ECHOED, &number.to_string()),
        ]);
        match self.keys {
            Keys::Header | Keys::Global => headers.push("idempotency-key", key),
            Keys::Query => {}
            Keys::Form => body = format!("pay={variant}&k=k+{key}").into(),
            Keys::Members => {
                body = format!(r#"{{"s":"/t","i":{key},"pay":{variant},"at":{number}}}"#).into()
            }
        }
        if self.first_sent {
            headers.push("first-sent", FIRST_SENT.1);
        }
        if self.grpc {
            headers.push("content-type", "application/grpc");
            frame(&mut body);
        }
        Request { headers, body }
    }

    /// Makes it a call's response, with a status that means the same.
    pub fn translate(&self, response: &mut Response) {
        if !self.grpc {
            return;
        }
        let http_status = std::mem::replace(&mut response.status, 200);
        let status = match http_status {
            ..400 => "0",
            400 => "3",
            502 | 504 | 600 => "14",
            _ => "16",
        };
        // After a message, no status would prove that nothing ran.
        if status == "16" || matches!(http_status, 502 | 504) {
            response.body = Default::default();
        }
        response.headers.remove("content-length");
        response.headers.push("content-type", "application/grpc");
        response.trailers = Headers::from_iter([("grpc-status", status), ("x-last", "1")]);
        frame(std::sync::Arc::make_mut(&mut response.body).as_mut_slice());
    }
}

/// Makes the bytes one message, and keeps their number.
fn frame(body: &mut [u8]) {
    if let Some(([flag, length @ ..], rest)) = body.split_first_chunk_mut::<5>() {
        (*flag, *length) = (0, (rest.len() as u32).to_be_bytes());
    }
}
