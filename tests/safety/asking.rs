//! When a lookup is made, whose answer is believed, and how the lookup and its replay look.

use serde_json::json;

use crate::standard::operation;
use crate::support::{Config, Reply, Request, Setup, Shared, Stack, is_native};

const OUTCOME: &str = "idempotency-outcome";

async fn stack() -> Shared {
    Setup::REDIS.shared(configure).await
}

/// The cluster `ledger` is another service, as far as Envoy knows.
fn configure(config: Config) -> Config {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "timeout": "20s"});
    let hasty = |services| {
        json!({"cluster": "service", "path": "/outcomes/{run}", "timeout": "20s",
               "not_run_after": null, "services": services})
    };
    let mut settings = json!({"lookup": lookup, "routes": [
        {"match": {"path": "/inline/{id}"}, "forward": null},
        {"match": {"path": "/{service}/unlisted/{id}"}, "lookup": hasty(json!([]))},
        {"match": {"path": "/{service}/listed/{id}"}, "lookup": hasty(json!(["ledger"]))},
    ]});
    if is_native() {
        settings["route_headers"] = json!(true);
    }
    let split =
        json!({"clusters": [{"name": "service", "weight": 0}, {"name": "ledger", "weight": 1}]});
    let added = json!([{"header": {"key": "x-frame-options", "value": "DENY"}}]);
    (config.patient().settings(settings))
        .edit(|root| {
            let clusters = root["static_resources"]["clusters"].as_array_mut().unwrap();
            let mut ledger = clusters
                .iter()
                .find(|it| it["name"] == "service")
                .cloned()
                .unwrap();
            ledger["name"] = json!("ledger");
            clusters.push(ledger);
        })
        // It believes the load balancer before it.
        .edit_http(|manager| manager["xff_num_trusted_hops"] = json!(1))
        .route(json!({"match": {"prefix": "/ledger"}, "route": {"cluster": "ledger"}}))
        .route(json!({"match": {"prefix": "/split"}, "route": {"weighted_clusters": split}}))
        .edit_routes(|it| it["virtual_hosts"][0]["response_headers_to_add"] = added.clone())
}

/// Sends a request that the service answers with `reply`, and returns the path of its lookup.
async fn fail(stack: &Stack, path: &str, request: &Request, reply: Reply) -> String {
    stack.upstream.once(path, reply);
    assert!(stack.send(request).await.status >= 500);
    let run = &stack.upstream.seen(path)[0];
    format!("/outcomes/{}", run.header("idempotency-run").unwrap())
}

fn completed() -> Reply {
    Reply::status(201).header(OUTCOME, "completed").body("paid")
}

fn not_run() -> Reply {
    Reply::status(404).header(OUTCOME, "not-run")
}

#[tokio::test]
async fn a_service_that_charged_and_then_answered_500_is_asked_and_replayed() {
    let stack = stack().await;
    for prefix in ["", "/inline"] {
        let (path, request) = operation(prefix);
        let lookup = fail(&stack, &path, &request, Reply::status(500)).await;
        stack.upstream.on(&lookup, completed());
        let retry = request.send_until_settled(stack.envoy.port).await;
        assert_eq!(
            (retry.status, retry.replayed(), retry.text()),
            (201, true, "paid".into())
        );
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[tokio::test]
async fn not_run_is_believed_at_once_only_after_the_services_own_500() {
    let stack = stack().await;
    for (status, runs) in [(500, 2), (501, 1), (502, 1), (503, 1), (504, 1)] {
        let (path, request) = operation("");
        let lookup = fail(&stack, &path, &request, Reply::status(status)).await;
        stack.upstream.on(&lookup, not_run());
        let retry = stack.send(&request).await;
        assert_eq!(stack.upstream.runs(&lookup), 1, "{status}");
        assert_eq!(stack.upstream.runs(&path), runs, "{status}: {retry:?}");
    }
}

#[tokio::test]
async fn only_the_service_that_ran_a_request_can_deny_it() {
    let stack = stack().await;
    for (prefix, is_believed) in [
        ("/service/unlisted", true),
        ("/ledger/unlisted", false),
        ("/split/unlisted", false),
        ("/ledger/listed", true),
        ("/split/listed", true),
    ] {
        let (path, request) = operation(prefix);
        let lookup = fail(&stack, &path, &request, Reply::status(201).reset()).await;
        stack.upstream.on(&lookup, not_run());
        let retry = stack.send(&request).await;
        if is_believed {
            retry.assert_fresh(201);
        } else {
            retry.assert_problem(502, "outcome-unknown");
            assert_eq!(stack.upstream.runs(&path), 1, "{prefix}");
        }
    }
    let (path, request) = operation("/ledger/unlisted");
    let lookup = fail(&stack, &path, &request, Reply::status(201).reset()).await;
    stack.upstream.on(&lookup, completed());
    assert!(stack.send(&request).await.replayed());
}

#[tokio::test]
async fn a_run_from_before_the_lookup_was_set_cannot_be_denied() {
    let before = Setup::REDIS.start(|it| it.patient()).await;
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    let after = (before.config.clone()).settings(json!({"lookup": lookup}));
    let after = after.start().await;
    let (path, request) = operation("");
    let lookup = fail(&before, &path, &request, Reply::status(201).reset()).await;
    before.upstream.on(&lookup, not_run());
    let retry = after.send(&request).await;
    retry.assert_problem(502, "outcome-unknown");
    assert_eq!([&path, &lookup].map(|it| before.upstream.runs(it)), [1, 1]);
}

#[tokio::test]
async fn a_lookup_and_its_replay_look_like_the_run_and_its_response() {
    let stack = stack().await;
    for prefix in ["", "/inline"] {
        let (path, request) = operation(prefix);
        // As a load balancer that ends TLS says it.
        let request = request.header("x-forwarded-proto", "https");
        let lookup = fail(&stack, &path, &request, Reply::status(500)).await;
        stack.upstream.on(&lookup, completed());
        for _ in 0..2 {
            let replay = request.send_until_settled(stack.envoy.port).await;
            assert!(replay.replayed(), "{replay:?}");
            assert_eq!(
                replay.header_lines("x-frame-options"),
                [b"DENY"],
                "{prefix}"
            );
        }
        for seen in [&path, &lookup].map(|it| stack.upstream.seen(it)) {
            assert_eq!(seen[0].header("x-forwarded-proto"), Some("https"));
        }
    }
}
