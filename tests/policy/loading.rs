//! Settings as people and control planes write them.

use serde_json::json;

use crate::probes::{changed_body, no_key, status};
use crate::site::Site;
use crate::support::Setup;

/// Istio keeps `pluginConfig` as a protobuf Struct: keys get sorted, so `routes` comes before
/// settings that it inherits, and every number becomes a double.
#[support::tag(wasm_only)]
#[tokio::test]
async fn settings_work_as_istio_writes_them() {
    let text = concat!(
        r#"{"max_request_size":1.048576e+06,"mismatch_status":409.0,"routes":[{"fingerprint":"json","#,
        r#""match":{"path":"/a\u0026b/{*rest}"},"require_key":true}],"skip_statuses":[402],"ttl":86400}"#
    );
    let stack = Setup::MEMORY.start(|it| it.raw_settings(text)).await;
    let site = Site::public(&stack, "/a&b");
    assert_eq!(no_key(site).await, "400 key-missing");
    assert_eq!(changed_body(site, "[1]", "[ 1 ]").await, "replayed");
    assert_eq!(changed_body(site, "[1]", "[2]").await, "409 key-reused");
    assert_eq!(status(site, 402).await, "ran");
}

#[tokio::test]
async fn settings_work_with_quoted_numbers_and_any_letter_case() {
    let settings = json!({
        "require_key": "True", "mismatch_status": "400", "store_statuses": ["2XX", "500"],
        "fingerprint": "JSON", "methods": ["Post"], "ttl": "1 day", "max_request_size": "1 mb",
    });
    let stack = Setup::MEMORY.start(|it| it.settings(settings)).await;
    let site = Site::public(&stack, "");
    assert_eq!(no_key(site).await, "400 key-missing");
    assert_eq!(changed_body(site, "[1]", "[ 1 ]").await, "replayed");
    assert_eq!(changed_body(site, "[1]", "[2]").await, "400 key-reused");
    assert_eq!(status(site, 500).await, "replayed");
}
