//! A key that holds a random UUID names one operation, under whatever credentials it comes.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use crate::held::MODES;
use crate::support::{
    Gate, Pending, Reply, Request, Setup, eventually, random_uuid, suite, unique, wait_until,
};
use crate::users::{self, signed_in, with};

suite!(one_operation {
    setups: { redis: Setup::REDIS, memory: Setup::MEMORY, cluster: Setup::CLUSTER },
    tests: { random_keys: [
        a_retry_with_a_new_token_or_cookie_does_not_run,
        twenty_tokens_at_once_give_one_run,
        a_new_token_runs_after_the_old_one_was_refused,
        an_unknown_outcome_is_not_run_again_under_a_new_token,
        callers_who_are_known_to_differ_each_run,
        the_key_is_free_on_another_host_method_or_path,
    ] },
});

fn operation(prefix: &str) -> (String, Request) {
    let path = unique(&format!("{prefix}/op"));
    let request = Request::post(&path).key(random_uuid()).body("{}");
    (path, request)
}

fn bearer(request: &Request, token: &str) -> Request {
    with(request, "authorization", &format!("Bearer {token}"))
}

pub async fn a_retry_with_a_new_token_or_cookie_does_not_run(setup: Setup) {
    let stack = users::stack(setup).await;
    let version_7 = || random_uuid().replacen("-4", "-7", 1);
    for mode in MODES {
        for (key, name, old, new) in [
            (random_uuid(), "authorization", "Bearer a", "Bearer b"),
            (version_7(), "cookie", "sid=1; _ga=1", "sid=1; _ga=2"),
            (
                format!("stripe-node-retry-{}", random_uuid()),
                "x-api-key",
                "a",
                "b",
            ),
            (random_uuid().to_uppercase(), "cookie", "sid=1", "sid=2"),
            (random_uuid().replace('-', ""), "cookie", "sid=1", ""),
        ] {
            let path = unique(&format!("{mode}/op"));
            let request = Request::post(&path).key(&key).body("{}");
            let first = stack.send(&with(&request, name, old)).await;
            for retry in [request.clone(), request.clone().body("changed")] {
                let refusal = stack.send(&with(&retry, name, new)).await;
                refusal.assert_problem(422, "caller-mismatch");
            }
            let retry = stack.send(&with(&request, name, old)).await;
            retry.assert_replay_of(first.assert_fresh(201));
            assert_eq!(stack.upstream.runs(&path), 1, "{key}");
        }
    }
}

pub async fn twenty_tokens_at_once_give_one_run(setup: Setup) {
    const TOKENS: usize = 20;
    let stack = users::stack(setup).await;
    let ((path, request), gate) = (operation(""), Gate::default());
    stack.upstream.on(&path, Reply::status(201).wait(&gate));
    let copies: Vec<_> = (0..TOKENS)
        .map(|token| bearer(&request, &token.to_string()).begin(stack.envoy.port))
        .collect();
    wait_until("every copy to be answered or to run", || {
        copies.iter().filter(|it| it.is_finished()).count() + stack.upstream.runs(&path) >= TOKENS
    })
    .await;
    gate.open();
    let responses = join_all(copies.into_iter().map(Pending::response)).await;
    let (ran, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|it| it.status == 201);
    assert_eq!((ran.len(), stack.upstream.runs(&path)), (1, 1));
    for response in refused {
        response.assert_problem(422, "caller-mismatch");
    }
}

pub async fn a_new_token_runs_after_the_old_one_was_refused(setup: Setup) {
    let stack = users::stack(setup).await;
    for mode in MODES {
        let (path, request) = operation(mode);
        stack.upstream.once(&path, Reply::status(401));
        stack.send(&bearer(&request, "old")).await.assert_fresh(401);
        let first = stack.send(&bearer(&request, "new")).await;
        let retry = bearer(&request, "new")
            .send_until_settled(stack.envoy.port)
            .await;
        retry.assert_replay_of(first.assert_fresh(201));
        let late = stack.send(&bearer(&request, "old")).await;
        late.assert_problem(422, "caller-mismatch");
        assert_eq!(stack.upstream.runs(&path), 2);
    }
}

pub async fn an_unknown_outcome_is_not_run_again_under_a_new_token(setup: Setup) {
    let stack = users::stack(setup).await;
    let (path, request) = operation("");
    stack.upstream.once(&path, Reply::status(201).reset());
    stack.send(&bearer(&request, "a")).await.assert_fresh(503);
    let refusal = stack.send(&bearer(&request, "b")).await;
    refusal.assert_problem(422, "caller-mismatch");
    assert_eq!(stack.upstream.runs(&path), 1);
}

pub async fn callers_who_are_known_to_differ_each_run(setup: Setup) {
    let stack = users::stack(setup).await;
    type Of = fn(&Request, &str) -> Request;
    let shop: Of = |request, name| with(request, "x-shop", name);
    for (prefix, of) in [
        ("", signed_in as Of),
        ("/subject", signed_in),
        ("/shop", shop),
    ] {
        let (path, request) = operation(prefix);
        for user in ["ann", "bob"] {
            let first = stack.send(&of(&request, user)).await;
            let retry = stack.send(&of(&request, user)).await;
            retry.assert_replay_of(first.assert_fresh(201));
        }
        // This one may be either of them.
        let nameless = stack.send(&with(&request, "cookie", "sid=1")).await;
        nameless.assert_problem(422, "caller-mismatch");
        assert_eq!(stack.upstream.runs(&path), 2, "{prefix}");
    }
}

pub async fn the_key_is_free_on_another_host_method_or_path(setup: Setup) {
    let stack = users::stack(setup).await;
    let (key, path) = (random_uuid(), unique("/op"));
    for request in [
        Request::post(&path),
        Request::post(&path).host("other.test"),
        Request::new("PATCH", &path),
        Request::post(&format!("{path}/refund")),
    ] {
        let request = bearer(&request.key(&key), &unique("user"));
        stack.send(&request).await.assert_fresh(201);
    }
}

#[tokio::test]
async fn the_rule_holds_across_envoys() {
    let stack = Setup::CLUSTER.start(|it| it.patient()).await;
    let other = stack.config.start().await;
    for _ in 0..20 {
        let (path, request) = operation("");
        let [a, b] = ["a", "b"].map(|token| bearer(&request, token));
        let (a, b) = tokio::join!(stack.send(&a), other.send(&b));
        let mut statuses = [a.status, b.status];
        statuses.sort();
        assert_eq!((statuses, stack.upstream.runs(&path)), ([201, 422], 1));
    }
}

#[tokio::test]
async fn a_reservation_whose_record_was_never_written_does_not_strand_the_key() {
    let lease = json!({"lease": "1s"});
    let stack = Setup::REDIS.start(|it| it.patient().settings(lease)).await;
    let (path, request) = operation("");
    stack.send(&bearer(&request, "a")).await.assert_fresh(201);
    // What a crash between the two writes leaves.
    let record = stack.upstream.seen(&path)[0]
        .header("idempotency-record")
        .map(String::from);
    let key = format!("idempotency:{}", record.unwrap());
    assert_eq!(stack.redis().command::<u32>(&["DEL", &key]), 1);

    let ran = eventually("the lease to lapse", async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        Some(stack.send(&bearer(&request, "b")).await).filter(|it| it.code().is_none())
    });
    ran.await.assert_fresh(201);
    let late = stack.send(&bearer(&request, "a")).await;
    late.assert_problem(422, "caller-mismatch");
}

#[tokio::test]
async fn only_a_policy_that_needs_a_reservation_stores_one() {
    let routes = json!({"routes": [
        {"match": {"path": "/required/{id}"}, "caller": [{"header": "x-shop"}], "require_caller": true},
        {"match": {"path": "/shared/{id}"}, "caller": []},
    ]});
    let stack = Setup::REDIS.start(|it| it.patient().settings(routes)).await;
    let chosen = Request::post("/op").key("order-17");
    for (request, entries) in [
        (operation("").1, 2),
        (chosen, 1),
        (operation("/required").1, 1),
        (operation("/shared").1, 1),
    ] {
        let before = stack.redis().keys().len();
        stack
            .send(&request.header("x-shop", "1"))
            .await
            .assert_fresh(201);
        assert_eq!(stack.redis().keys().len() - before, entries);
    }
}

#[tokio::test]
async fn observing_counts_what_would_be_refused_and_lets_it_through() {
    let observe = json!({"mode": "observe"});
    let stack = Setup::REDIS
        .start(|it| it.patient().settings(observe))
        .await;
    let chosen = Request::post("/chosen").key("order-17");
    let cases = [(operation("").1, "authorization"), (chosen, "x-auth-token")];
    for (count, (request, name)) in (1..).zip(cases) {
        for user in ["a", "b"] {
            stack
                .send(&with(&request, name, user))
                .await
                .assert_fresh(201);
        }
        stack
            .envoy
            .wait_for_metric("observed.caller_mismatch", count)
            .await;
    }
}
