//! The wiring of `envoy/filters/trace.yaml`, fitted to the user's tracer and keys.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_norway::Value;

use super::{Hop, yaml};
use crate::envoy::{CLUSTERS, LISTENERS, Message};
use crate::settings::Settings;

/// The name of its filter, its listener and its cluster.
pub const TRACE: &str = "idempotency_trace";
const SCRIPT: &str = "typed_config.default_source_code.inline_string";
const W3C: [&str; 2] = ["traceparent", "tracestate"];
/// The headers that a tracer sends besides those, by a part of its config's type.
const OWN_HEADERS: [(&str, &str); 4] = [
    (
        "Zipkin",
        "x-b3-traceid x-b3-spanid x-b3-parentspanid x-b3-sampled",
    ),
    (
        "Datadog",
        "x-datadog-trace-id x-datadog-parent-id x-datadog-sampling-priority x-datadog-tags",
    ),
    ("XRay", "x-amzn-trace-id"),
    ("SkyWalking", "sw8"),
];

static PARTS: LazyLock<Value> =
    LazyLock::new(|| yaml!(include_str!("../../../../envoy/filters/trace.yaml")));

pub fn filter(settings: &Settings) -> Value {
    let rules = settings.active().map(|policy| &policy.key_rule);
    // If one key is in no header, the script takes any request for a keyed one.
    let headers: Option<BTreeSet<_>> = rules.map(|rule| rule.headers().next()).collect();
    let quoted = headers.iter().flatten().map(|name| format!("\"{name}\""));
    let keys = Vec::from_iter(quoted).join(", ");
    let mut filter = PARTS.list("http_filters")[0].clone();
    let script = filter.text(SCRIPT).replace("\"idempotency-key\"", &keys);
    filter.set(SCRIPT, script);
    filter
}

pub fn tag_outcome(manager: &mut Value) {
    let tags = manager.list_mut("tracing.custom_tags");
    tags.extend_from_slice(PARTS.list("custom_tags"));
}

/// The listener that echoes the headers of every tracer in this config.
pub fn hop(config: &Value) -> Hop {
    let types = config.descendants().map(Value::type_name);
    let tracers: String = types.filter(|name| name.contains("trace")).collect();
    let is_used = |(tracer, _): &(&str, &str)| tracers.contains(tracer);
    let own = OWN_HEADERS.into_iter().filter(is_used);
    let own = own.flat_map(|(_, names)| names.split(' '));
    let echo = |name| {
        let (key, value) = (format!("echo-{name}"), format!("%REQ({name})%"));
        yaml!("{header: {key: $key, value: $value}}", key, value)
    };
    let mut hop = Hop {
        listener: PARTS.list(LISTENERS)[0].clone(),
        cluster: PARTS.list(CLUSTERS)[0].clone(),
    };
    let echoes = hop.manager().at_mut("route_config.response_headers_to_add");
    *echoes = W3C.into_iter().chain(own).map(echo).collect();
    hop
}
