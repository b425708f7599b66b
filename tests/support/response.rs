//! A whole response, and assertions about it.

use std::fmt;

use bytes::Bytes;
use hyper::HeaderMap;
use serde_json::Value;

/// Headers that belong to one hop or one sending, and so may differ in a replay.
const NOT_REPLAYED: [&str; 8] = [
    "connection",
    "content-length",
    "date",
    "idempotent-replayed",
    "keep-alive",
    "set-cookie",
    "transfer-encoding",
    "x-envoy-upstream-service-time",
];

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Every line of that name, in order.
    pub fn header_lines(&self, name: &str) -> Vec<&[u8]> {
        self.headers
            .get_all(name)
            .iter()
            .map(|value| value.as_bytes())
            .collect()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn replayed(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    /// The `code` of one of the filter's problems.
    pub fn code(&self) -> Option<String> {
        if self.header("content-type") != Some("application/problem+json") {
            return None;
        }
        self.json()["code"].as_str().map(String::from)
    }

    /// Asserts that this is neither a replay nor one of the filter's problems.
    #[track_caller]
    pub fn assert_fresh(&self, status: u16) -> &Response {
        assert_eq!(
            (self.status, self.replayed(), self.code()),
            (status, false, None),
            "{self:?}"
        );
        self
    }

    #[track_caller]
    pub fn assert_replay_of(&self, first: &Response) {
        assert!(
            self.replayed() && !first.replayed(),
            "{first:?} and then {self:?}"
        );
        assert!(
            self.status == first.status && self.body == first.body,
            "{first:?} and then {self:?}"
        );
        assert_eq!(self.end_to_end_headers(), first.end_to_end_headers());
        assert!(!self.headers.contains_key("set-cookie"), "{self:?}");
    }

    /// Asserts that this is a well-formed problem with that code, and returns it.
    #[track_caller]
    pub fn assert_problem(&self, status: u16, code: &str) -> Value {
        assert_eq!(
            (self.status, self.code().as_deref()),
            (status, Some(code)),
            "{self:?}"
        );
        let problem = self.json();
        for text in ["/type", "/title", "/detail", "/error/message"] {
            let text = problem.pointer(text).and_then(Value::as_str);
            assert!(text.is_some_and(|text| !text.is_empty()), "{problem}");
        }
        assert_eq!(problem["status"], status);
        assert_eq!(problem["error"]["type"], "idempotency_error");
        assert_eq!(problem["error"]["code"], code);
        assert!(!self.replayed(), "{self:?}");
        problem
    }

    fn end_to_end_headers(&self) -> HeaderMap {
        let mut headers = self.headers.clone();
        for name in NOT_REPLAYED {
            headers.remove(name);
        }
        headers
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(600)]);
        write!(
            f,
            "{} {:?} {} bytes: {start}",
            self.status,
            self.headers,
            self.body.len()
        )
    }
}
