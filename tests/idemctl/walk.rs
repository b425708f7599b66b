//! The steps of docs/start.md and docs/runbook.md: from a plain Envoy config to a settled payment.

use serde_json::json;

use crate::support::{Config, Gate, Redis, Reply, Request, Upstream, eventually};
use crate::tool::{PLAIN, TempFile, idemctl};

#[support::tag(slow)]
#[tokio::test]
async fn a_payment_cut_short_by_a_crash_is_resolved_and_replayed() {
    let (upstream, redis) = (Upstream::start(), Redis::single().start().await);
    let address = format!("127.0.0.1:{}", redis.ports()[0]);
    let add = idemctl(&format!("add {PLAIN} --redis {address} --config -"));
    let added = add.input(json!({"lease": "3s"}).to_string()).ok().out;
    let file = TempFile::new(".yaml", &added);
    let run = |line: &str| {
        let tool = idemctl(line).env("IDEMCTL_REDIS", &redis.url());
        tool.env("IDEMCTL_CONFIG", &file.to_string())
    };
    run(&format!("check {file}")).ok();
    run("doctor").ok();
    let mut envoy = Config::from_yaml(&added)
        .upstream(upstream.port)
        .start()
        .await;

    upstream.on("/payments", Reply::status(201).wait(&Gate::default()));
    let payment = Request::post("/payments")
        .key("order-17")
        .body(r#"{"amount":2000}"#);
    let first = payment.begin(envoy.port);
    upstream.wait_for("/payments", 1).await;
    envoy.restart().await;
    assert!(first.result().await.is_err());

    let unknown = async || run("list --state unknown").json().get(0).cloned();
    let listed = eventually("the lease to lapse", unknown).await;
    let problem = envoy
        .send(&payment)
        .await
        .assert_problem(502, "outcome-unknown");
    assert_eq!(listed["record"], problem["record"]);
    assert_eq!(
        run("inspect --key order-17").json()["record"],
        problem["record"]
    );

    let paid = r#"{"id":"pay_1","amount":2000}"#;
    let record = listed["record"].as_str().unwrap();
    let body = TempFile::new(".json", paid);
    let resolve = run(&format!("resolve {record} --status 201 --body {body}"));
    resolve
        .args(&["--header", "Content-Type: application/json"])
        .input("y\n")
        .ok();

    let retry = envoy.send(&payment).await;
    assert_eq!(
        (retry.status, retry.text().as_str(), retry.replayed()),
        (201, paid, true)
    );
    assert_eq!(retry.header("content-type"), Some("application/json"));
    assert_eq!(upstream.runs("/payments"), 1);
    assert_eq!(run("list --state unknown").json(), json!([]));
}
