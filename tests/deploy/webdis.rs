//! What is particular to the `webdis` store. The store suite runs on it too.

use crate::support::{Reply, Request, Setup, Webdis, noise, unique};
use crate::{assert_protects, assert_store_unavailable};

#[tokio::test]
async fn responses_that_look_like_webdis_syntax_are_replayed_exactly() {
    let stack = Setup::WEBDIS.start(|config| config).await;
    let texts = [
        "",
        "a/b/",
        "x.json",
        "?type=text/html",
        "a+b %2F%",
        "$-1\r\n",
        "\0",
    ];
    let bodies = texts.map(Vec::from).into_iter().chain([noise(1 << 20)]);
    for body in bodies {
        let path = unique("/file");
        stack
            .upstream
            .on(&path, Reply::status(200).body(body.clone()));
        let request = Request::post(&path).key(&path);
        let first = stack.send(&request).await;
        assert!(first.assert_fresh(200).body == body);
        stack.send(&request).await.assert_replay_of(&first);
    }
}

#[tokio::test]
async fn wrong_credentials_refuse_keyed_requests_and_stay_out_of_the_log() {
    let stack = Setup::WEBDIS
        .start(|config| config.process_env(Webdis::AUTH_VARIABLE, "idempotency:a-wrong-password"))
        .await;
    assert_store_unavailable(&stack.envoy, &stack.upstream).await;
    stack.envoy.wait_for_log("basic_auth_env").await;
    assert!(!stack.envoy.log().contains("a-wrong-password"));
    assert_eq!(stack.redis().keys(), [""; 0]);
}

#[tokio::test]
async fn records_outlive_webdis() {
    let mut stack = Setup::WEBDIS.start(|config| config).await;
    let request = Request::post("/pay").key("k").body("{}");
    let first = stack.send(&request).await;

    let webdis = stack.webdis.as_mut().unwrap();
    webdis.process.kill();
    assert_store_unavailable(&stack.envoy, &stack.upstream).await;
    webdis.process.respawn();
    let retry = crate::support::eventually("Webdis to answer", async || {
        Some(stack.send(&request).await).filter(|retry| retry.status != 503)
    });
    retry.await.assert_replay_of(&first);

    stack.redis().command::<()>(&["SCRIPT", "FLUSH"]);
    assert_protects(&stack.envoy, &stack.upstream).await;
}
