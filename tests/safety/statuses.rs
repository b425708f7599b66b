//! Statuses that the lists do not judge as they seem to.

use crate::common::{self, assert_unknown_after_one_run};
use crate::held::MODES;
use crate::standard::operation;
use crate::support::Reply;

#[tokio::test]
async fn a_status_in_no_class_leaves_the_outcome_unknown() {
    let stack = common::stack().await;
    for mode in MODES {
        for status in [600, 999] {
            let (path, request) = operation(mode);
            stack.upstream.on(&path, Reply::status(status));
            stack.send(&request).await;
            assert_unknown_after_one_run(&stack, &path, &request).await;
        }
    }
}

#[tokio::test]
async fn a_stored_status_that_is_also_skipped_loads_and_the_log_says_so() {
    let stack = common::stack().await;
    let line = stack.envoy.wait_for_log("store_statuses[1]").await;
    assert!(line.contains("skip_statuses"), "{line}");
    stack
        .send(&operation("/conflicts").1)
        .await
        .assert_fresh(201);
}

fn requests_for_another_try() -> Vec<Reply> {
    let challenges = ["www-authenticate", "payment-required"];
    let challenges = challenges.map(|name| Reply::status(402).header(name, "x402"));
    let statuses = [407, 412, 417, 421, 426, 428].map(Reply::status);
    statuses.into_iter().chain(challenges).collect()
}

#[tokio::test]
async fn a_client_that_does_as_the_service_asks_runs() {
    let stack = common::stack().await;
    for mode in MODES {
        for reply in requests_for_another_try() {
            let (path, request) = operation(mode);
            stack.upstream.once(&path, reply);
            let asked = stack.send(&request).await;
            let request = request.header("if-match", "\"2\"").header("x-payment", "1");
            let retry = request.send_until_settled(stack.envoy.port).await;
            assert_eq!((retry.status, retry.replayed()), (201, false), "{asked:?}");
        }
    }
}

#[tokio::test]
async fn a_declined_card_is_replayed_and_so_is_what_a_users_own_list_leaves_out() {
    let stack = common::stack().await;
    let left_out = requests_for_another_try().into_iter();
    let left_out = left_out.map(|reply| ("/own-list", reply));
    for (prefix, reply) in left_out.chain([("", Reply::status(402))]) {
        let (path, request) = operation(prefix);
        stack.upstream.once(&path, reply);
        let first = stack.send(&request).await;
        stack.send(&request).await.assert_replay_of(&first);
    }
}
