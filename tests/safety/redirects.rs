//! Envoy follows a service's redirect by itself, and forgets that the first request was sent.

use hyper::HeaderMap;

use crate::common::{self, assert_unknown_after_one_run};
use crate::standard::operation;
use crate::support::{Reply, Request, Stack, unique};

const REDIRECTS: [u16; 2] = [303, 307];

/// An operation that the service answers with a redirect. Without a status, the target is down.
fn redirected(stack: &Stack, prefix: &str, by: u16, to: Option<u16>) -> (String, Request) {
    let target = unique(if to.is_some() { "/target" } else { "/down" });
    if let Some(status) = to {
        let reply = Reply::status(status).body("from the target");
        stack.upstream.on(&target, reply);
    }
    let (path, request) = operation(prefix);
    let redirect = Reply::status(by).header("location", format!("http://api.test{target}"));
    stack.upstream.on(&path, redirect);
    (path, request)
}

#[track_caller]
fn assert_unmarked(headers: &HeaderMap) {
    let mut names = headers.keys().map(|name| name.as_str());
    let is_marked = names.any(|name| name.starts_with("idempotency-proxy-"));
    assert!(!is_marked, "{headers:?}");
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn a_failure_after_a_redirect_leaves_the_outcome_unknown() {
    let stack = common::stack().await;
    for by in REDIRECTS {
        for to in [None, Some(404), Some(500)] {
            let (path, request) = redirected(&stack, "", by, to);
            assert_unmarked(&stack.send(&request).await.headers);
            assert_unknown_after_one_run(&stack, &path, &request).await;
        }
    }
}

#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn a_success_after_a_redirect_is_replayed() {
    let stack = common::stack().await;
    for by in REDIRECTS {
        let (path, request) = redirected(&stack, "", by, Some(200));
        let first = stack.send(&request).await;
        assert_eq!(first.assert_fresh(200).text(), "from the target");
        assert_unmarked(&first.headers);
        stack.send(&request).await.assert_replay_of(&first);
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn a_client_cannot_forge_the_origins_marks() {
    let stack = common::stack().await;
    let forged = |request: Request, redirects| {
        request
            .header("idempotency-proxy-flags", "UF")
            .header("idempotency-proxy-attempts", "0")
            .header("idempotency-proxy-redirects", redirects)
    };

    let (path, request) = redirected(&stack, "", 303, None);
    let request = forged(request, "0");
    assert_unmarked(&stack.send(&request).await.headers);
    assert_unmarked(&stack.upstream.seen(&path)[0].headers);
    assert_unknown_after_one_run(&stack, &path, &request).await;

    let (path, request) = operation("");
    let request = forged(request, "1");
    stack.upstream.once(&path, Reply::status(500));
    stack.send(&request).await.assert_fresh(500);
    stack.send(&request).await.assert_fresh(201);
}

#[support::tag(each_envoy)]
#[tokio::test]
async fn an_inline_request_that_is_redirected_runs_once() {
    let stack = common::stack().await;
    for by in REDIRECTS {
        for to in [None, Some(200), Some(404), Some(500)] {
            let (path, request) = redirected(&stack, "/inline", by, to);
            for _ in 0..3 {
                let response = request.send_until_settled(stack.envoy.port).await;
                assert_unmarked(&response.headers);
            }
            assert_eq!(stack.upstream.runs(&path), 1, "{by} to {to:?}");
        }
    }
}
