//! A response goes only to a retry with the first request's credentials, or from the same named caller.

use serde_json::json;

use crate::held::MODES;
use crate::standard::{begin_held, operation};
use crate::support::{Reply, Request, Setup, Stack, random_uuid, unique};
use crate::users::{self, bearing, signed_in, with};

/// Asserts that `first` runs and is replayed, and that each of the others gets nothing of it.
async fn assert_kept_from(stack: &Stack, path: &str, first: &Request, others: &[Request]) {
    let response = stack.send(first).await;
    response.assert_fresh(201);
    for other in others {
        let refusal = stack.send(other).await;
        refusal.assert_problem(422, "caller-mismatch");
    }
    stack.send(first).await.assert_replay_of(&response);
    assert_eq!(stack.upstream.runs(path), 1, "{first:?}");
}

#[tokio::test]
async fn a_credential_that_is_not_the_caller_keeps_a_response_from_others() {
    let stack = users::stack(Setup::REDIS).await;
    let headers = "X-Auth-Token X-Goog-Api-Key X-Tenant-Id Stripe-Account X-Org X-Forwarded-User \
        X-Shopify-Shop-Domain";
    for mode in MODES {
        for name in headers.split_whitespace() {
            let (path, request) = operation(mode);
            let others = [with(&request, name, "b"), request.clone()];
            assert_kept_from(&stack, &path, &with(&request, name, "a"), &others).await;
        }
        for name in ["sessionid", "PHPSESSID", "connect.sid"] {
            let (path, request) = operation(mode);
            let request = request.header("x-api-key", "the web app's");
            let of = |user| with(&request, "cookie", &format!("theme=dark; {name}={user}"));
            assert_kept_from(&stack, &path, &of("a"), &[of("b"), request.clone()]).await;
        }
    }
}

#[tokio::test]
async fn one_user_in_two_tenants_does_not_get_the_other_tenants_response() {
    let stack = users::stack(Setup::REDIS).await;
    let (path, request) = operation("");
    let ann = |tenant| signed_in(&request, "ann").header("tenant", tenant);
    assert_kept_from(&stack, &path, &ann("a"), &[ann("b")]).await;
    assert!(stack.send(&ann("a")).await.replayed());
}

#[tokio::test]
async fn what_changes_with_each_attempt_does_not_stop_a_replay() {
    let stack = users::stack(Setup::REDIS).await;
    let (path, request) = operation("");
    let attempt = || {
        let names = "X-CSRF-Token X-Auth-Nonce X-Auth-Signature X-Amz-Date traceparent X-Request-Id \
            X-Stainless-Retry-Count User-Agent";
        let cookies = format!("_ga={}; sid=1; csrftoken={}", unique(""), unique(""));
        let request = signed_in(&request, "ann").header("cookie", cookies);
        (names.split_whitespace()).fold(request, |it, name| it.header(name, unique("v")))
    };
    let first = stack.send(&attempt()).await;
    stack.send(&attempt()).await.assert_replay_of(&first);
    assert_eq!(stack.upstream.runs(&path), 1);
}

#[tokio::test]
async fn two_users_who_pick_one_key_each_get_their_own_run() {
    let stack = users::stack(Setup::REDIS).await;
    let (path, request) = operation("");
    let users = [
        with(&request, "authorization", "Bearer a"),
        with(&request, "authorization", "Bearer b"),
        with(&request, "cookie", "sid=c"),
        signed_in(&request, "d"),
        signed_in(&request, "e"),
    ];
    for user in &users {
        let first = stack.send(user).await;
        let retry = stack.send(user).await;
        retry.assert_replay_of(first.assert_fresh(201));
    }
    assert_eq!(stack.upstream.runs(&path), users.len());
}

#[tokio::test]
async fn claims_that_no_filter_verifies_do_not_make_everybody_one_caller() {
    let claims = json!({"caller": [{"jwt_claim": "iss"}, {"jwt_claim": "sub"}]});
    let stack = Setup::MEMORY.start(|it| it.settings(claims)).await;
    let (path, request) = operation("");
    let others = [signed_in(&request, "bob"), request.clone()];
    assert_kept_from(&stack, &path, &signed_in(&request, "ann"), &others).await;
}

#[tokio::test]
async fn a_named_caller_is_replayed_whatever_its_other_credentials() {
    let stack = users::stack(Setup::REDIS).await;
    for prefix in ["/shop", "/shared"] {
        let request = operation(prefix).1.header("x-shop", "1");
        let first = stack.send(&with(&request, "x-auth-token", "a")).await;
        let retry = stack.send(&with(&request, "x-auth-token", "b")).await;
        retry.assert_replay_of(&first);
    }
}

#[tokio::test]
async fn a_running_request_and_an_unknown_outcome_tell_others_nothing() {
    let stack = users::stack(Setup::REDIS).await;
    for prefix in ["", "/wait"] {
        let (path, request) = operation(prefix);
        let of = |user| with(&request, "x-auth-token", user);
        let (first, gate) = begin_held(&stack, &path, &of("a")).await;
        let refusal = stack.send(&of("b")).await;
        refusal.assert_problem(422, "caller-mismatch");
        gate.open();
        first.response().await.assert_fresh(201);
    }
    let (path, request) = operation("");
    stack.upstream.once(&path, Reply::status(504));
    stack.send(&with(&request, "x-auth-token", "a")).await;
    let refusal = stack.send(&with(&request, "x-auth-token", "b")).await;
    refusal.assert_problem(422, "caller-mismatch");
}

#[tokio::test]
async fn first_takes_a_jwt_or_else_the_session_cookie() {
    let stack = users::stack(Setup::REDIS).await;
    let (path, request) = operation("/either");
    let app = |user| signed_in(&request, user).header("cookie", unique("sid=any"));
    let browser = |user| {
        with(
            &request,
            "cookie",
            &format!("{}=1; sid={user}", unique("token")),
        )
    };
    for user in ["ann", "bob"] {
        for (first, retry) in [(app(user), app(user)), (browser(user), browser(user))] {
            let first = stack.send(&first).await;
            let retry = stack.send(&retry).await;
            retry.assert_replay_of(first.assert_fresh(201));
        }
    }
    assert_eq!(stack.upstream.runs(&path), 4);
}

#[tokio::test]
async fn an_address_counts_without_its_port_and_names_nobody() {
    let stack = users::stack(Setup::REDIS).await;
    // Each request has a connection of its own, and so another port.
    let (path, request) = operation("/address");
    let of = |user| with(&request, "authorization", user);
    assert_kept_from(&stack, &path, &of("Bearer a"), &[of("Bearer b")]).await;
}

#[tokio::test]
async fn a_number_that_envoy_has_rounded_is_no_caller() {
    let stack = users::stack(Setup::REDIS).await;
    let (path, request) = operation("/number");
    let of = |user: i64| bearing(&request, json!({"sub": "app", "user": user}));
    for user in [1 << 53, (1 << 53) + 1, -(1 << 53)] {
        let refusal = stack.send(&of(user)).await;
        refusal.assert_problem(403, "caller-missing");
    }
    for user in [(1 << 53) - 1, (1 << 53) - 2] {
        stack.send(&of(user)).await.assert_fresh(201);
    }
    assert_eq!(stack.upstream.runs(&path), 2);
}

#[tokio::test]
async fn neither_the_store_nor_the_log_holds_a_credential() {
    let stack = Setup::REDIS.start(|it| it.patient()).await;
    let request = Request::post("/pay").key(random_uuid());
    for secret in ["first-s3cret", "second-s3cret"] {
        let cookie = format!("sid={secret}");
        let request = with(&request, "x-auth-token", secret).header("cookie", cookie);
        stack.send(&request).await;
    }
    for key in stack.redis().keys() {
        let value: Vec<u8> = stack.redis().command(&["GET", &key]);
        assert_eq!(memchr::memmem::find(&value, b"s3cret"), None);
    }
    assert_eq!(stack.envoy.metric("caller_mismatch").await, 1);
    assert!(!stack.envoy.log().contains("s3cret"));
}
