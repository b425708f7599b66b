//! A panic fails its own request, and nothing else. It needs the build that has planted ones.

use serde_json::{Value, json};

use crate::support::{Config, Request, repo_path, unique};
use crate::{SHIPPED, Slow};

const PLANTED: &str = "dist/planted/libidempotency.so";

fn planted(config: Config) -> Config {
    assert!(repo_path(PLANTED).exists(), "`make test-native` builds it");
    config.patient().edit(|root| {
        let text = root.to_string().replace("dist/libidempotency.so", PLANTED);
        *root = serde_json::from_str::<Value>(&text).unwrap();
    })
}

#[support::tag(long)]
#[tokio::test]
#[ignore = "make test-native"]
async fn a_panic_in_any_hook_resets_its_request_and_spares_the_others() {
    let edit = |config| {
        planted(config)
            .settings(json!({"caller": []}))
            .expecting_panics()
    };
    let stack = SHIPPED.start(edit).await;
    let slow = Slow::new(&stack, "", 10);
    let _client = slow.request().begin(stack.envoy.port);
    stack.upstream.wait_for(&slow.path, 1).await;

    for (place, ran) in [
        ("request-headers", false),
        ("request-body", false),
        ("resume", false),
        ("response-headers", true),
    ] {
        let path = unique("/op");
        let request = Request::post(&path).key(&path).body("{}");
        let struck = request.clone().header(&format!("x-panic-in-{place}"), "1");
        assert!(struck.try_send(stack.envoy.port).await.is_err(), "{place}");
        assert_eq!(stack.upstream.runs(&path), usize::from(ran), "{place}");
        let retry = request.send_until_settled(stack.envoy.port).await;
        assert!(
            retry.status == 201 || retry.code().as_deref() == Some("outcome-unknown"),
            "{place}: {retry:?}"
        );
        assert!(stack.upstream.runs(&path) <= 1, "{place}");
    }
    slow.assert_survives(&stack).await;
    stack.envoy.wait_until_idle().await;
    assert_eq!(stack.envoy.log().matches("panicked at").count(), 4);
}
