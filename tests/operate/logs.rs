//! The record id leads from the access log and Envoy's log to the record.

use serde_json::json;

use crate::scrape::payment;
use crate::support::{Gate, Reply, Setup, suite};

suite!(log_lines {
    setups: { detached: Setup::REDIS, #[tag(slow)] inline: Setup::REDIS.inline() },
    tests: { logs: [the_access_log_names_each_outcome_and_its_record, each_unknown_outcome_is_logged_once] },
});

pub async fn the_access_log_names_each_outcome_and_its_record(setup: Setup) {
    let settings = json!({"max_response_size": 100});
    let stack = setup
        .start(|config| config.patient().settings(settings))
        .await;
    let large = Reply::status(200).body(vec![0; 101]);
    for (path, reply, first, retry) in [
        ("/paid", Reply::status(201), "stored", "replayed"),
        ("/failed", Reply::status(500), "released", "released"),
        ("/large", large, "marked-not-kept", "response-not-kept"),
        (
            "/lost",
            Reply::status(504),
            "marked-unknown",
            "outcome-unknown",
        ),
        (
            "/reset",
            Reply::status(200).reset(),
            "marked-unknown",
            "outcome-unknown",
        ),
    ] {
        stack.upstream.on(path, reply);
        let known = stack.redis().keys();
        stack.send(&payment(path)).await;
        stack.send(&payment(path)).await;
        let mut keys = stack.redis().keys();
        keys.retain(|key| !known.contains(key));
        let record = keys[0].strip_prefix("idempotency:").unwrap();

        // Lines come in order, so this one follows both.
        stack.send(&payment(&format!("{path}-end"))).await;
        stack.envoy.wait_for_log(&format!("{path}-end ")).await;
        let log = stack.envoy.log();
        let endings: Vec<_> = (log.lines())
            .filter(|line| line.contains(&format!("POST {path} ")))
            .map(|line| line.split_once(" outcome=").unwrap().1)
            .collect();
        let expected = [first, retry].map(|outcome| format!("{outcome} record={record}"));
        assert_eq!(endings, expected);
    }
}

pub async fn each_unknown_outcome_is_logged_once(setup: Setup) {
    let mut stack = setup
        .start(|config| config.patient().settings(json!({"lease": "2s"})))
        .await;
    let never = Gate::default();
    stack
        .upstream
        .on("/killed", Reply::status(201).wait(&never));
    let client = payment("/killed").begin(stack.envoy.port);
    stack.upstream.wait_for("/killed", 1).await;
    stack.envoy.restart().await;
    drop(client);
    let port = stack.envoy.port;
    payment("/killed").send_until_settled(port).await;

    // Many at once, since a throttle would hide all but the first.
    let mut paths = vec!["/killed".to_string()];
    for number in 0..6 {
        let path = format!("/lost/{number}");
        let replies = [Reply::status(504), Reply::status(201).reset()];
        stack.upstream.on(&path, replies[number % 2].clone());
        stack.send(&payment(&path)).await;
        paths.push(path);
    }
    let mut records = Vec::new();
    for path in &paths {
        stack.send(&payment(path)).await;
        let retry = stack.send(&payment(path)).await;
        let problem = retry.assert_problem(502, "outcome-unknown");
        records.push(problem["record"].as_str().unwrap().to_string());
    }

    stack.send(&payment("/end")).await.assert_fresh(201);
    stack.envoy.wait_for_log("POST /end ").await;
    let log = stack.envoy.log();
    let in_log: Vec<_> = (log.lines())
        .filter_map(|line| line.split_once("outcome unknown for record "))
        .map(|(_, rest)| rest.split_once(": ").unwrap().0)
        .collect();
    assert_eq!(in_log, records);
}
