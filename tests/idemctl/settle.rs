//! `idemctl settle`.

use serde_json::{Value, json};

use crate::support::{Reply, Request, Setup, Stack, Upstream};
use crate::tool::{Tool, lost_request, on};

/// Loses a request, and has the service give this answer to its lookup.
async fn lose(stack: &Stack, path: &str, answer: Reply) -> (Request, String) {
    let lost = lost_request(stack, path).await;
    let seen = &stack.upstream.seen(path)[0];
    let run = seen.header("idempotency-run").unwrap_or_default();
    stack.upstream.on(&format!("/outcomes/{run}"), answer);
    lost
}

fn ask(stack: &Stack, options: &str) -> Tool {
    let url = format!("http://127.0.0.1:{}/outcomes/{{run}}", stack.upstream.port);
    on(
        stack,
        &format!("settle --json --timeout 30 --ask {url} {options}"),
    )
}

fn settle(stack: &Stack, options: &str) -> Tool {
    ask(stack, &format!("--service service {options}"))
}

fn says(status: u16, word: &str) -> Reply {
    Reply::status(status).header("Idempotency-Outcome", word)
}

fn result(report: &Value, record: &str) -> String {
    let mut rows = report.as_array().unwrap().iter();
    let row = rows.find(|it| it["record"] == record).unwrap();
    let words = ["result", "cause"].map(|it| row[it].as_str().unwrap_or_default());
    words.join(" ").trim().into()
}

#[support::tag(slow)]
#[tokio::test]
async fn each_unknown_record_is_resolved_released_or_left_as_the_service_says() {
    let old = json!({"routes": [{"match": {"path": "/old"}, "send_ids": false}]});
    let stack = Setup::CLUSTER.start(|config| config.settings(old)).await;
    let ran = lose(&stack, "/ran", says(201, "completed").body("paid")).await;
    let not_run = lose(&stack, "/not-run", says(404, "not-run")).await;
    let silent = lose(&stack, "/silent", Reply::status(404)).await;
    let old = lose(&stack, "/old", says(404, "not-run")).await;

    let shown = settle(&stack, "--dry-run --not-run-after 0").run().json();
    assert_eq!(
        [&ran, &not_run].map(|it| result(&shown, &it.1)),
        ["would-resolve", "would-release"]
    );
    assert_eq!(
        on(&stack, "list --state unknown")
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );

    let first = settle(&stack, "").fails(1, "4 of 4 records").json();
    for (lost, expected) in [
        (&ran, "resolved"),
        (
            &not_run,
            "left the service says not-run, which can be believed in",
        ),
        (&silent, "left the service answered 404"),
        (&old, "left the service was not told a run id"),
    ] {
        assert!(result(&first, &lost.1).starts_with(expected), "{first}");
    }
    let replay = stack.send(&ran.0).await;
    assert_eq!(
        (replay.status, replay.replayed(), replay.text()),
        (201, true, "paid".into())
    );
    assert_eq!(replay.header("idempotency-outcome"), None);
    stack
        .send(&not_run.0)
        .await
        .assert_problem(502, "outcome-unknown");

    let cautious = json!({"lookup": {"cluster": "c", "path": "/o/{run}", "not_run_after": "9h"}});
    let by_config = settle(&stack, "--path /not-run --config -").input(cautious.to_string());
    let left = result(&by_config.run().json(), &not_run.1);
    assert!(
        left.contains("believed in 8h") || left.contains("believed in 9h"),
        "{left}"
    );

    let narrowed = settle(
        &stack,
        "--path /not-run --not-run-after 0 --token-env T --by cron",
    );
    assert_eq!(
        result(&narrowed.env("T", "s3cret").ok().json(), &not_run.1),
        "released"
    );
    stack.send(&not_run.0).await.assert_fresh(201);
    let runs = stack.upstream.seen("/not-run");
    assert_eq!(runs[1].header("idempotency-attempt"), Some("2"));
    let lookup = format!("/outcomes/{}", runs[0].header("idempotency-run").unwrap());
    let asked = stack.upstream.seen(&lookup).pop().unwrap();
    let headers = ["authorization", "idempotency-record"].map(|it| asked.header(it).unwrap());
    assert_eq!(headers, ["Bearer s3cret", &not_run.1]);
    let shown = on(&stack, &format!("inspect {}", not_run.1)).json();
    assert_eq!(shown["changes"][0]["by"], "cron");

    settle(&stack, "--token-env UNSET").fails(2, "--token-env");
    on(&stack, "settle --ask ftp://127.0.0.1/a/{run}").fails(2, "http://HOST:PORT");
}

#[tokio::test]
async fn only_the_service_that_ran_a_request_and_kept_its_id_can_deny_it() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}"});
    let routes = json!([{"match": {"path": "/unasked"}, "lookup": null}]);
    let ledger = json!({"match": {"prefix": "/ledger"}, "route": {"cluster": "ledger"}});
    let other = Upstream::start();
    let stack = Setup::REDIS
        .start(|config| {
            let config = config.cluster("ledger", other.port).route(ledger);
            config.settings(json!({"lookup": lookup, "routes": routes}))
        })
        .await;
    let results = |options: &str, record: &str| {
        let report = ask(&stack, &format!("--not-run-after 0 {options}")).run();
        result(&report.json(), record)
    };

    let asked = lose(&stack, "/asked", says(404, "not-run")).await;
    let unasked = lose(&stack, "/unasked", says(404, "not-run")).await;
    assert_eq!(results("--dry-run", &asked.1), "would-release");
    let left = results("--dry-run", &unasked.1);
    assert!(left.ends_with("--service service"), "{left}");

    stack.upstream.handle(|_| says(404, "not-run"));
    other.once("/ledger", Reply::status(504));
    let elsewhere = Request::post("/ledger").key("k");
    stack.send(&elsewhere).await.assert_fresh(504);
    let refusal = ask(&stack, "--not-run-after 0").fails(1, "3 of 3");
    let left = result(&refusal.json(), &asked.1);
    assert!(
        left.starts_with("left") && left.contains("(ledger, service)"),
        "{left}"
    );

    let report = settle(&stack, "--not-run-after 0").ok().json();
    assert_eq!(
        [&asked, &unasked].map(|it| result(&report, &it.1)),
        ["released"; 2]
    );
    let retry = stack.send(&elsewhere).await;
    retry.assert_problem(502, "outcome-unknown");
    assert_eq!(other.total(), 1);
}
