//! Why a config is refused. Serde's messages are rewritten here, to speak of settings and not of
//! Rust's types.

use std::fmt;

/// Why a config is refused: the setting's path, the fault, and the nearest valid name.
#[derive(Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub path: String,
    pub fault: String,
}

impl ConfigError {
    pub fn new(path: impl Into<String>, fault: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            fault: fault.into(),
        }
    }
}

impl From<serde_path_to_error::Error<serde_json::Error>> for ConfigError {
    fn from(error: serde_path_to_error::Error<serde_json::Error>) -> Self {
        // A line and column would point into JSON that Envoy or Istio generated.
        let message = error.inner().to_string();
        let (fault, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
        let path = error.path().to_string();
        // Serde reports `"store": "memory"` at `store.memory`, which the user never wrote.
        let path = match path.rsplit_once('.') {
            Some((owner, _)) if fault.starts_with("invalid type: unit variant") => owner,
            _ => &path,
        };
        let fault = suggestion(path, fault)
            .or_else(|| shape(path, fault).map(|shape| format!("expected {shape}")))
            .unwrap_or_else(|| fault.replace("expected a sequence", "expected a list"));
        Self::new(path, fault)
    }
}

/// How to write the value at `path`, where serde's own message would not help.
fn shape(path: &str, fault: &str) -> Option<&'static str> {
    let mistyped = fault.starts_with("invalid ");
    let last = path.rsplit('.').next()?;
    Some(match path {
        "store" => concat!(
            r#"exactly one of {"memory": {}} or {"redis": {"cluster": NAME, "topology": "single"}}; "#,
            r#"the native module takes {"redis": {"url": URL}}"#
        ),
        "store.memory" if mistyped => r#"an object such as {} or {"max_size": "64MiB"}"#,
        "store.redis" if mistyped => r#"an object such as {"cluster": NAME, "topology": "single"}"#,
        _ if last == "caller" && mistyped => r#"a list such as [{"header": NAME}]"#,
        _ if last.starts_with("caller[") || (last == "label" && !fault.contains("credential")) => {
            concat!(
                r#"exactly one of {"header": NAME}, {"cookie": NAME}, {"jwt_claim": NAME}, "#,
                r#"{"property": [NAME, ...]} or {"first": [SOURCE, ...]}"#
            )
        }
        _ => return None,
    })
}

/// Where a setting belongs, if it is known but was given at another level.
fn proper_place(path: &str, name: &str) -> Option<&'static str> {
    let in_route = path.starts_with("routes[") && path.split('.').count() == 2;
    match name {
        "role" | "store" | "store_timeout" | "namespace" | "protection" | "memory_budget"
        | "docs_url" | "route_headers" | "routes"
            if in_route =>
        {
            Some("only at the top level, not in a route")
        }
        "host" | "server_name" | "path" | "route_name" if in_route => {
            Some("only inside the route's `match`")
        }
        "replicas" => Some("only in store.redis, since the memory store cannot confirm a write"),
        _ => None,
    }
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn suggestion(path: &str, fault: &str) -> Option<String> {
    let (unknown, expected) = fault
        .strip_prefix("unknown ")?
        .rsplit_once("`, expected ")?;
    let (kind, given) = unknown.split_once(" `")?;
    if let Some(place) = proper_place(path, given) {
        return Some(format!("`{given}` can be set {place}"));
    }
    let valid: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&given.to_lowercase(), name);
    let nearest = valid
        .iter()
        .max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
    Some(if kind == "field" {
        format!("unknown setting `{given}`; did you mean `{nearest}`?")
    } else {
        let expected = shape(path, fault).unwrap_or(expected);
        format!("unknown value `{given}`; did you mean `{nearest}`? Expected {expected}")
    })
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = match self.path.as_str() {
            "" | "." => self.fault.clone(),
            path => format!("{path}: {}", self.fault),
        };
        // Names come from the user, and must not break a log line.
        f.write_str(&line.replace(char::is_control, "\u{FFFD}"))
    }
}

impl std::error::Error for ConfigError {}
