//! The enums of Envoy's that we read or compare. Envoy takes a name in any letter case, or a number.

use serde_norway::Value;

use super::message::{is_spelling_of, number};

/// A field's name, and its values' names in the order of their numbers.
const ENUMS: [(&str, &str); 15] = [
    ("action", "ALLOW DENY LOG"),
    (
        "append_action",
        "APPEND_IF_EXISTS_OR_ADD ADD_IF_ABSENT OVERWRITE_IF_EXISTS_OR_ADD OVERWRITE_IF_EXISTS",
    ),
    (
        "cluster_not_found_response_code",
        "SERVICE_UNAVAILABLE NOT_FOUND INTERNAL_SERVER_ERROR",
    ),
    ("denominator", "HUNDRED TEN_THOUSAND MILLION"),
    ("dns_lookup_family", "AUTO V4_ONLY V6_ONLY V4_PREFERRED ALL"),
    (
        "forward_client_cert_details",
        "SANITIZE FORWARD_ONLY APPEND_FORWARD SANITIZE_SET ALWAYS_FORWARD_ONLY",
    ),
    (
        "headers_with_underscores_action",
        "ALLOW REJECT_REQUEST DROP_HEADER",
    ),
    (
        "internal_redirect_action",
        "PASS_THROUGH_INTERNAL_REDIRECT HANDLE_INTERNAL_REDIRECT",
    ),
    // The number 4 is not in use.
    (
        "lb_policy",
        "ROUND_ROBIN LEAST_REQUEST RING_HASH RANDOM - MAGLEV CLUSTER_PROVIDED LOAD_BALANCING_POLICY_CONFIG",
    ),
    ("op", "EQ GE LE NE"),
    ("priority", "DEFAULT HIGH"),
    (
        "protocol_selection",
        "USE_CONFIGURED_PROTOCOL USE_DOWNSTREAM_PROTOCOL",
    ),
    ("require_tls", "NONE EXTERNAL_ONLY ALL"),
    (
        "response_code",
        "MOVED_PERMANENTLY FOUND SEE_OTHER TEMPORARY_REDIRECT PERMANENT_REDIRECT",
    ),
    ("type", "STATIC STRICT_DNS LOGICAL_DNS EDS ORIGINAL_DST"),
];

/// The name that `written` stands for. `None` if the field is no enum, or has no such value.
pub fn variant(field: &str, written: &Value) -> Option<&'static str> {
    let field = field.into();
    let (_, names) = ENUMS
        .iter()
        .find(|(name, _)| is_spelling_of(&field, name))?;
    let mut names = names.split(' ');
    match (written, number(written)) {
        (Value::Null, _) => names.next(),
        (_, Some(number)) => names.nth(number.try_into().ok()?),
        (Value::String(text), _) => names.find(|name| name.eq_ignore_ascii_case(text)),
        _ => None,
    }
}
