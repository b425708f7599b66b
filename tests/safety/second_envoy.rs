//! Another Envoy stands between ours and the service, and turns each failure into a 503.

use serde_json::{Value, json};

use crate::common::assert_unknown_after_one_run;
use crate::held::{self, MODES};
use crate::standard::operation;
use crate::support::{Config, Envoy, Reply, Request, Setup, Stack, free_port};

const PLAIN_PROXY: &str = r#"
admin: { address: { socket_address: { address: 127.0.0.1, port_value: 0 } } }
static_resources:
  listeners:
    - name: public
      address: { socket_address: { address: 127.0.0.1, port_value: 0 } }
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: sidecar
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: service } }]
                http_filters:
                  - name: router
                    typed_config: { "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router }
"#;

/// Nothing listens behind a path with `down` in it, and those with `retry` are tried twice.
async fn behind_a_second_envoy() -> (Stack, Envoy) {
    let mut stack = Setup::MEMORY.start(held::with_routes).await;
    let route = |word: &str, action: Value| json!({"match": {"safe_regex": {"regex": format!(".*{word}.*")}}, "route": action});
    let retries = json!({"retry_on": "connect-failure,reset"});
    let second = Config::from_yaml(PLAIN_PROXY)
        .cluster("service", stack.upstream.port)
        .cluster("down", free_port())
        .route(route("down", json!({"cluster": "down"})))
        .route(route(
            "retry",
            json!({"cluster": "down", "retry_policy": retries}),
        ))
        .start()
        .await;
    let config = stack.config.clone();
    stack.envoy = config
        .replace_port(stack.upstream.port, second.port)
        .start()
        .await;
    (stack, second)
}

#[tokio::test]
async fn its_503_frees_the_key_only_if_it_proves_that_nothing_was_sent() {
    let (stack, _second) = behind_a_second_envoy().await;
    for mode in MODES {
        let (path, request) = operation(mode);
        stack.upstream.once(&path, Reply::status(201).reset());
        let first = stack.send(&request).await;
        assert!(
            first
                .assert_fresh(503)
                .text()
                .contains("connection termination")
        );
        assert_unknown_after_one_run(&stack, &path, &request).await;

        let (path, request) = operation(mode);
        stack
            .upstream
            .once(&path, Reply::status(503).body("closed for maintenance"));
        stack.send(&request).await.assert_fresh(503);
        request
            .send_until_settled(stack.envoy.port)
            .await
            .assert_fresh(201);

        let failing = |word| Request::post(&format!("{mode}/{word}")).key(format!("{mode}{word}"));
        for _ in 0..2 {
            let refused = failing("down").send_until_settled(stack.envoy.port).await;
            assert!(
                refused
                    .assert_fresh(503)
                    .text()
                    .contains("connection failure")
            );
        }
        let retried = stack.send(&failing("retry")).await;
        assert!(retried.assert_fresh(503).text().contains("retried"));
        let retry = failing("retry").send_until_settled(stack.envoy.port).await;
        retry.assert_problem(502, "outcome-unknown");
    }
}
