//! The stack that the tests without faults or counters share.

use serde_json::json;

use crate::support::{Config, Request, Setup, Shared, Stack, free_port};

pub async fn stack() -> Shared {
    Setup::REDIS.shared(configure).await
}

fn configure(config: Config) -> Config {
    let follow = json!({"redirect_response_codes": [303, 307]});
    let config = config.patient().edit_routes(|table| {
        table["virtual_hosts"][0]["routes"][0]["route"]["internal_redirect_policy"] =
            follow.clone();
    });
    with_dead_cluster(config).settings(json!({"routes": [
        {"match": {"path": "/inline/{id}"}, "forward": null},
        {"match": {"path": "/own-list/{id}"}, "skip_statuses": [429]},
        {"match": {"path": "/conflicts/{id}"}, "store_statuses": ["2xx", 409]},
    ]}))
}

/// Nothing listens behind `/down`.
pub fn with_dead_cluster(config: Config) -> Config {
    let route = json!({"match": {"prefix": "/down"}, "route": {"cluster": "down"}});
    config.cluster("down", free_port()).route(route)
}

/// Asserts that the service has had `request` once, and that its retries are refused.
pub async fn assert_unknown_after_one_run(stack: &Stack, path: &str, request: &Request) {
    let retry = request.send_until_settled(stack.envoy.port).await;
    assert_eq!(stack.upstream.runs(path), 1, "{path}: {retry:?}");
    retry.assert_problem(502, "outcome-unknown");
}
