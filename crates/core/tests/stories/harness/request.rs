//! What a client sends, and what it has got back.

use idempotency_core::model::caller::JWT_PAYLOAD;
use idempotency_core::model::{Headers, Properties, Response, UnreadableProperty, Value};
use serde_json::json;

pub const KIB: usize = 1 << 10;
/// A random key.
pub const UUID: &str = "3f2b8c1e-7d4a-4e6b-9a15-0c8d2e7f6b41";

pub struct Request {
    pub(super) proxy: usize,
    pub(super) headers: Headers,
    pub(super) body: Vec<u8>,
    pub(super) is_finished: bool,
    pub(super) facts: Facts,
}

/// What Envoy knows of a request.
pub(super) struct Facts {
    cluster: &'static str,
    subject: Option<&'static str>,
}

impl Properties for Facts {
    fn get(&self, path: &[&str]) -> Result<Option<Value>, UnreadableProperty> {
        let claims = (self.subject).map(|subject| json!({"iss": "id", "sub": subject}));
        let found = match (path, path.strip_prefix(&JWT_PAYLOAD)) {
            (["xds", "cluster_name"], _) => Some(json!(self.cluster)),
            (_, Some([])) => claims,
            (_, Some([name])) => claims.map(|claims| claims[*name].clone()),
            _ => None,
        };
        Ok(found.as_ref().map(Value::of_json))
    }
}

/// Alice's payment, through the first of two proxies.
pub fn post(key: impl ToString) -> Request {
    let headers = [
        (":method", "POST"),
        (":authority", "shop"),
        (":path", "/payments"),
        ("authorization", "alice"),
        ("idempotency-key", &key.to_string()),
    ];
    Request {
        proxy: 0,
        headers: headers.into_iter().collect(),
        body: "pay 10".into(),
        is_finished: true,
        facts: Facts {
            cluster: "service",
            subject: None,
        },
    }
}

pub fn bytes(count: usize) -> Vec<u8> {
    vec![b'x'; count]
}

impl Request {
    pub fn by(self, caller: &str) -> Self {
        self.without("authorization").with("authorization", caller)
    }

    /// With a JWT that Envoy has verified and removed.
    pub fn verified_as(mut self, subject: &'static str) -> Self {
        self.facts.subject = Some(subject);
        self.without("authorization")
    }

    pub fn to(self, path: &str) -> Self {
        self.without(":path").with(":path", path)
    }

    pub fn routed_to(mut self, cluster: &'static str) -> Self {
        self.facts.cluster = cluster;
        self
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push(name, value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// The end of its body never comes.
    pub fn unfinished(mut self) -> Self {
        self.is_finished = false;
        self
    }

    pub fn via_other_proxy(mut self) -> Self {
        self.proxy = 1;
        self
    }
}

/// Such as `201 paid`, `201 paid, replayed`, `201 <5000 bytes>` or `409 in-progress`.
pub(super) fn describe(response: &Response) -> String {
    let Response {
        status,
        headers,
        body,
        ..
    } = response;
    let text = match headers.get("content-type") {
        Some(b"application/problem+json") => {
            let problem: serde_json::Value = serde_json::from_slice(body).unwrap();
            problem["code"].as_str().unwrap().into()
        }
        _ if body.len() > 40 => format!("<{} bytes>", body.len()),
        _ => String::from_utf8(body.to_vec()).unwrap(),
    };
    let mark = (headers.get("idempotent-replayed")).map_or("", |_| ", replayed");
    format!("{status} {text}").trim_end().to_owned() + mark
}
