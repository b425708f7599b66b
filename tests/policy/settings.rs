//! Each setting changes one result: given at the top level, inherited by a route, and given by a
//! route. The same probe without the setting must give the other result.

use serde_json::{Value, json};

use crate::probes::*;
use crate::site::{Site, merged, under, with_listener};
use crate::support::{Config, Setup, free_port};

struct Case {
    name: &'static str,
    setting: Value,
    /// Other top-level settings that it needs in order to show.
    given: Value,
}

/// Each case gets two listeners: one with the setting at the top level, one with it in a route.
fn configure(config: Config) -> Config {
    let base = config.patient().cluster("nothing_listens", free_port());
    cases().into_iter().fold(base.clone(), |config, case| {
        let routes = json!({"routes": [under("/route", case.setting.clone())]});
        let in_route = merged(case.given.clone(), &routes);
        let routes = json!({"routes": [under("/route", json!({}))]});
        let at_top = merged(merged(case.given, &case.setting), &routes);
        let config = with_listener(config, &base, &format!("{}_route", case.name), in_route);
        with_listener(config, &base, &format!("{}_top", case.name), at_top)
    })
}

async fn check(name: &str, probe: impl AsyncFn(Site<'_>) -> String, without: &str, with: &str) {
    let stack = Setup::REDIS.shared(configure).await;
    let at = |listener, prefix| probe(Site::new(&stack, &format!("{name}_{listener}"), prefix));
    let (outside_route, in_route, top_level, inherited) = tokio::join!(
        at("route", ""),
        at("route", "/route"),
        at("top", ""),
        at("top", "/route"),
    );
    assert_ne!(without, with);
    assert_eq!(outside_route, without, "without the setting");
    assert_eq!(in_route, with, "in a route");
    assert_eq!(top_level, with, "at the top level");
    assert_eq!(inherited, with, "inherited by a route");
}

macro_rules! settings {
    ($($name:ident: $setting:tt $(given $given:tt)?,
        $probe:ident($($argument:expr),*): $without:literal => $with:literal;)+) => {
        fn cases() -> Vec<Case> {
            vec![$(Case {
                name: stringify!($name),
                setting: json!($setting),
                given: [$(json!($given),)? json!({})][0].clone(),
            }),+]
        }

        $(#[tokio::test]
        async fn $name() {
            let probe = async |site: Site<'_>| $probe(site, $($argument),*).await;
            check(stringify!($name), probe, $without, $with).await;
        })+
    };
}

settings! {
    mode_off_passes_everything: {"mode": "off"},
        retry(): "replayed" => "ran";
    mode_enforce_turns_it_back_on: {"mode": "enforce"} given {"mode": "off"},
        retry(): "ran" => "replayed";
    forward_outlives_the_client: {"forward": {"cluster": "idempotency_origin"}} given {"forward": null},
        hang_up(): "502 outcome-unknown" => "replayed";
    a_null_forward_is_inline: {"forward": null},
        hang_up(): "replayed" => "502 outcome-unknown";
    methods_leave_others_alone: {"methods": ["post"]},
        retry_of("PUT"): "replayed" => "ran";
    methods_can_add_one: {"methods": ["Purge"]},
        retry_of("PURGE"): "ran" => "replayed";
    header_names_the_key: {"header": "X-Request-KEY"},
        key_in_another_header(): "ran" => "replayed";
    header_replaces_the_usual_one: {"header": "X-Request-Key"},
        retry(): "replayed" => "ran";
    key_from_body_reads_the_key: {"key_from_body": "/id"},
        key_in_the_body(): "ran" => "replayed";
    a_null_key_from_body_reads_the_header: {"key_from_body": null} given {"key_from_body": "/id"},
        retry(): "ran" => "replayed";
    require_key_refuses_a_request_without_one: {"require_key": true},
        no_key(): "ran" => "400 key-missing";
    caller_outlasts_a_new_token: {"caller": [{"header": "X-User"}]},
        changed_header("authorization"): "ran" => "replayed";
    an_empty_caller_is_one_space: {"caller": []},
        changed_header("cookie"): "ran" => "replayed";
    a_null_caller_is_the_default_rule: {"caller": null} given {"caller": []},
        changed_header("x-api-key"): "replayed" => "ran";
    require_caller_refuses_the_anonymous: {"require_caller": true},
        one_request(): "ran" => "403 caller-missing";
    key_scope_separates_endpoints: {"key_scope": "endpoint"},
        changed_path(): "422 key-reused" => "ran";
    key_scope_separates_hosts: {"key_scope": "endpoint"},
        changed_host(): "422 key-reused" => "ran";
    fingerprint_json_ignores_order: {"fingerprint": "json"},
        changed_body(r#"{"a":1,"b":2}"#, r#"{ "b": 2, "a": 1 }"#): "422 key-reused" => "replayed";
    fingerprint_none_ignores_the_body: {"fingerprint": "none"},
        changed_body("one", "two"): "422 key-reused" => "replayed";
    fingerprint_ignore_takes_the_host: {"fingerprint_ignore": ["host"]},
        changed_host(): "422 key-reused" => "replayed";
    fingerprint_ignore_takes_the_query: {"fingerprint_ignore": ["query"]},
        changed_query(): "422 key-reused" => "replayed";
    fingerprint_ignore_replaces_the_whole_list: {"fingerprint_ignore": ["query"]},
        changed_boundary(): "replayed" => "422 key-reused";
    an_ignored_host_leaves_the_key_scope: {"fingerprint_ignore": ["host"]} given {"key_scope": "endpoint"},
        changed_host(): "ran" => "replayed";
    mismatch_status_is_the_status_of_key_reused: {"mismatch_status": 409},
        changed_body("one", "two"): "422 key-reused" => "409 key-reused";
    on_concurrent_holds_the_retry: {"on_concurrent": "wait"},
        overlap(6): "409 in-progress" => "replayed";
    max_wait_holds_it_for_longer: {"max_wait": "2m"} given {"on_concurrent": "wait"},
        overlap(16): "409 in-progress" => "replayed";
    ttl_is_the_expiry: {"ttl": "2 days"},
        hours_kept(): "24" => "48";
    lease_adds_to_a_running_record: {"lease": 90},
        lease_in_half_minutes(): "1" => "3";
    body_timeout_ends_a_slow_upload: {"body_timeout": 0.5},
        slow_body(): "ran" => "408 body-timeout";
    store_statuses_keep_a_class: {"store_statuses": ["5xx"]},
        status(500): "ran" => "replayed";
    store_statuses_release_the_rest: {"store_statuses": [200]},
        status(201): "replayed" => "ran";
    skip_statuses_win_over_stored_ones: {"skip_statuses": [402]},
        status(402): "replayed" => "ran";
    null_skip_statuses_skip_nothing: {"skip_statuses": null},
        status(404): "ran" => "replayed";
    unknown_statuses_win_over_both_lists: {"unknown_statuses": [429]},
        status(429): "ran" => "502 outcome-unknown";
    empty_unknown_statuses_release_a_504: {"unknown_statuses": []},
        status(504): "502 outcome-unknown" => "ran";
    replay_header_names_the_mark: {"replay_header": "X-Cached"},
        replay_marks(): "idempotent-replayed: true" => "x-cached: true";
    a_null_replay_header_leaves_no_mark: {"replay_header": null},
        replay_marks(): "idempotent-replayed: true" => "";
    max_request_size_refuses_more: {"max_request_size": "1KiB"},
        request_of(1025): "ran" => "413 request-too-large";
    max_response_size_keeps_no_more: {"max_response_size": 1024},
        response_of(1025): "replayed" => "410 response-not-kept";
    on_oversized_response_runs_again: {"on_oversized_response": "rerun"} given {"max_response_size": 8},
        response_of(9): "410 response-not-kept" => "ran";
    on_unknown_outcome_runs_again: {"on_unknown_outcome": "rerun"},
        lost_connection(): "502 outcome-unknown" => "ran";
    fail_open_runs_without_the_store: {"fail_open": true}
        given {"store": {"redis": {"cluster": "nothing_listens", "topology": "single"}}},
        one_request(): "503 store-unavailable" => "ran";
}

#[tokio::test]
async fn docs_url_and_namespace_show_in_problems_and_store_keys() {
    let settings = json!({"docs_url": "https://example.com/errors/", "namespace": "shop:eu"});
    let add = |config: Config| {
        let base = config.patient();
        with_listener(base.clone(), &base, "named", settings)
    };
    let stack = Setup::REDIS.start(add).await;
    let (usual, named) = (Site::public(&stack, ""), Site::new(&stack, "named", ""));
    assert_eq!(problem_type(usual).await, "about:blank");
    assert_eq!(
        problem_type(named).await,
        "https://example.com/errors/key-invalid"
    );
    assert_eq!(store_prefix(usual).await, "idempotency:");
    assert_eq!(store_prefix(named).await, "shop:eu:");

    let (_, request) = usual.operation();
    assert_eq!(usual.outcome(&request).await, "ran");
    assert_eq!(named.outcome(&request).await, "ran");
}
