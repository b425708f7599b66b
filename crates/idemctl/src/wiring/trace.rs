//! The wiring of `envoy/filters/trace.yaml`, fitted to the user's tracer and keys.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_norway::Value;

use super::{Hop, template};
use crate::envoy::bootstrap::{CLUSTERS, LISTENERS};
use crate::envoy::message::Message;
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
    LazyLock::new(|| template(include_str!("../../../../envoy/filters/trace.yaml"), &[]));

pub fn filter(settings: &Settings) -> Value {
    let first_headers = settings
        .active()
        .map(|policy| policy.key_rule.headers().next());
    // If one key is in no header, the script takes any request for a keyed one.
    let headers: Option<BTreeSet<_>> = first_headers.collect();
    let quoted: Vec<_> = headers
        .iter()
        .flatten()
        .map(|name| format!("\"{name}\""))
        .collect();
    let mut filter = PARTS.list("http_filters")[0].clone();
    let script = filter
        .text(SCRIPT)
        .replace("\"idempotency-key\"", &quoted.join(", "));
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
    let used = OWN_HEADERS
        .iter()
        .filter(|(tracer, _)| tracers.contains(tracer));
    let headers = W3C
        .into_iter()
        .chain(used.flat_map(|(_, names)| names.split(' ')));
    let echo = |name| {
        let values = [
            format!("echo-{name}").into(),
            format!("%REQ({name})%").into(),
        ];
        template("{header: {key: $0, value: $1}}", &values)
    };
    let mut hop = Hop {
        listener: PARTS.list(LISTENERS)[0].clone(),
        cluster: PARTS.list(CLUSTERS)[0].clone(),
    };
    let echoes: Value = headers.map(echo).collect();
    hop.manager()
        .set("route_config.response_headers_to_add", echoes);
    hop
}
