//! The memory store's bounds.

use serde_json::json;

use crate::standard::operation;
use crate::support::{Connection, Reply, Request, Response, Setup, Stack, noise};

const MAX_SIZE: usize = 256 * 1024;

async fn small_store() -> Stack {
    let routes = json!([{"match": {"path": "/brief/{id}"}, "ttl": "1s"}]);
    let settings = json!({"store": {"memory": {"max_size": MAX_SIZE}}, "routes": routes});
    Setup::MEMORY
        .start(|config| config.settings(settings))
        .await
}

/// Sends new keys until one is refused, and returns those that ran.
async fn fill(stack: &Stack) -> Vec<(Request, Response)> {
    let mut connection = Connection::open(stack.envoy.port, false).await.unwrap();
    let mut stored = Vec::new();
    // No record can be smaller than its id and its fingerprint.
    for _ in 0..MAX_SIZE / 32 {
        let (path, request) = operation("");
        let response = connection.send(&request).await.unwrap();
        if response.status != 201 {
            response.assert_problem(503, "overloaded");
            assert!(response.header("retry-after").is_some());
            assert_eq!(stack.upstream.runs(&path), 0);
            return stored;
        }
        stored.push((request, response));
    }
    panic!("the store took more records than fit in max_size");
}

#[support::tag(long)]
#[tokio::test]
async fn a_full_store_refuses_new_keys_and_forgets_nothing() {
    let mut stack = small_store().await;
    let stored = fill(&stack).await;
    assert!(stored.len() >= 100, "only {} records fit", stored.len());

    let mut connection = Connection::open(stack.envoy.port, false).await.unwrap();
    for (request, first) in &stored {
        let retry = connection.send(request).await.unwrap();
        if retry.replayed() {
            retry.assert_replay_of(first);
        } else {
            retry.assert_problem(410, "response-not-kept");
        }
    }
    assert_eq!(stack.upstream.total(), stored.len());
    stack
        .send(&Request::post("/unkeyed"))
        .await
        .assert_fresh(201);

    // The log warns of the one thing that does make it forget.
    stack.envoy.wait_for_log("restart").await;
    stack.envoy.restart().await;
    stack.send(&stored[0].0).await.assert_fresh(201);
}

#[tokio::test]
async fn responses_can_fill_the_store_and_their_room_comes_back() {
    const SIZE: usize = 16 * 1024;
    let stack = small_store().await;
    stack
        .upstream
        .handle(|_| Reply::status(201).body(noise(SIZE)));
    let is_kept = async |prefix| {
        let (_, request) = operation(prefix);
        let first = stack.send(&request).await;
        assert!(first.assert_fresh(201).body == noise(SIZE));
        let retry = stack.send(&request).await;
        if retry.replayed() {
            retry.assert_replay_of(&first);
        } else {
            retry.assert_problem(410, "response-not-kept");
        }
        retry.replayed()
    };

    for _ in 0..MAX_SIZE / SIZE {
        is_kept("/brief").await;
    }
    tokio::time::sleep(std::time::Duration::from_millis(1200)).await;

    let mut kept = 0;
    for _ in 0..2 * MAX_SIZE / SIZE {
        kept += usize::from(is_kept("").await);
    }
    // One less, since each response also has headers.
    assert_eq!(kept, MAX_SIZE / SIZE - 1);
}
