//! Puts a keyed request's outcome and record in the user's access logs.

use serde_norway::Value;

use crate::envoy::Message;

/// A field's name, and its value.
type Field = (&'static str, &'static str);

const STATES: [&str; 2] = ["wasm.idempotency.outcome", "wasm.idempotency.record"];
const OUTCOME: [Field; 2] = [
    ("outcome", "%FILTER_STATE(wasm.idempotency.outcome:PLAIN)%"),
    ("record", "%FILTER_STATE(wasm.idempotency.record:PLAIN)%"),
];
const OF_ORIGIN: [Field; 3] = [
    ("upstream_host", "%UPSTREAM_HOST%"),
    ("response_flags", "%RESPONSE_FLAGS%"),
    ("origin_of", "%REQ(IDEMPOTENCY-RECORD)%"),
];
/// What Envoy logs when it is given no format.
const DEFAULT: &str = "[%START_TIME%] \"%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%\" \
    %RESPONSE_CODE% %RESPONSE_FLAGS% %BYTES_RECEIVED% %BYTES_SENT% %DURATION% \
    %RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% \"%REQ(X-FORWARDED-FOR)%\" \"%REQ(USER-AGENT)%\" \
    \"%REQ(X-REQUEST-ID)%\" \"%REQ(:AUTHORITY)%\" \"%UPSTREAM_HOST%\"\n";
const TEXTS: [&str; 3] = [
    "log_format.text_format_source.inline_string",
    "log_format.text_format",
    "format",
];
const OBJECTS: [&str; 3] = ["log_format.json_format", "json_format", "typed_json_format"];

/// Returns notes for the user.
pub fn show_outcome(manager: &mut Value) -> Vec<String> {
    let note = |log: &mut Value| {
        let config = log.at_mut("typed_config");
        let is_sent = config.has("common_config");
        if is_sent {
            let listed = config.list_mut("common_config.filter_state_objects_to_log");
            let states = STATES.map(Value::from).into_iter();
            let missing: Vec<_> = states.filter(|state| !listed.contains(state)).collect();
            listed.extend(missing);
        }
        match (is_sent || add_fields(config, &OUTCOME), log.text("name")) {
            (true, name) => format!("access log {name} now has the outcome and the record"),
            (false, name) => format!("add {} to the access log {name} yourself", OUTCOME[0].1),
        }
    };
    let logs = manager.items_mut("access_log");
    logs.iter_mut().map(note).collect()
}

/// Only the origin knows where a detached request went.
pub fn copy_to_origin(origin: &mut Value, public: &Value) -> Option<String> {
    let mut logs = public
        .has("access_log")
        .then(|| public.list("access_log").to_vec())?;
    for log in &mut logs {
        add_fields(log.at_mut("typed_config"), &OF_ORIGIN);
    }
    origin.set("access_log", logs);
    let note =
        "the origin logs a second line for a keyed request, with its upstream host and flags";
    Some(note.into())
}

/// False if the format is not in the config.
fn add_fields(config: &mut Value, fields: &[Field]) -> bool {
    let texts = config.descendants().filter_map(Value::as_str);
    let mut present: String = texts.collect();
    if let Some(object) = OBJECTS.iter().find(|path| config.has(path)) {
        for (name, value) in fields.iter().filter(|(_, value)| !present.contains(value)) {
            let name = format!("idempotency_{name}");
            config.at_mut(object)[name] = (*value).into();
        }
        return true;
    }
    let kinds = ["FileAccessLog", "StdoutAccessLog", "StderrAccessLog"];
    let is_plain = kinds.iter().any(|kind| config.type_name().ends_with(kind));
    let (path, format) = match TEXTS.iter().find(|path| config.has(path)) {
        Some(path) => (*path, config.text(path)),
        None if is_plain && !config.has("log_format.text_format_source") => (TEXTS[0], DEFAULT),
        None => return false,
    };
    present += format;
    let missing = fields.iter().filter(|(_, value)| !present.contains(value));
    let line = format.trim_end_matches(['\r', '\n']);
    let end = &format[line.len()..];
    let format = match line.strip_suffix('}').filter(|_| line.starts_with('{')) {
        Some(open) => {
            let members =
                missing.map(|(name, value)| format!(r#","idempotency_{name}":"{value}""#));
            format!("{open}{}}}{end}", members.collect::<String>())
        }
        None => {
            let pairs = missing.map(|(name, value)| format!(" {name}={value}"));
            format!("{line}{}{end}", pairs.collect::<String>())
        }
    };
    config.set(path, format);
    true
}
