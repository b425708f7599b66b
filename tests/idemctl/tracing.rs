//! From what support knows to a record, and from there to its erasure.

use serde_json::{Value, json};

use crate::support::{Config, Gate, Reply, Request, Setup, Stack};
use crate::tool::{TempFile, lost_request, on};

const KEY: &str = "a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1";

fn labelled(config: Config) -> Config {
    let named =
        json!({"name": "pay", "match": {"prefix": "/payments"}, "route": {"cluster": "service"}});
    config.patient().route(named).settings(json!({
        "label": {"header": "X-Customer"},
        "on_oversized_response": "rerun",
    }))
}

fn payment(path: &str, key: &str, customer: &str) -> Request {
    let request = Request::post(path).key(key).header("x-customer", customer);
    request
        .header("authorization", "Bearer SECRET")
        .body("SECRET")
}

fn column(listed: &Value, name: &str) -> Vec<String> {
    let records = listed.as_array().unwrap().iter();
    let mut cells: Vec<_> = records
        .map(|record| record[name].as_str().unwrap().into())
        .collect();
    cells.sort();
    cells
}

fn stored(stack: &Stack, text: &str) -> bool {
    let records = stack.redis().keys().into_iter();
    let mut records = records.map(|key| stack.redis().command::<Vec<u8>>(&["GET", &key]));
    records.any(|record| memchr::memmem::find(&record, text.as_bytes()).is_some())
}

#[tokio::test]
async fn a_key_from_a_ticket_leads_to_its_customers_records_which_are_erased() {
    let stack = Setup::CLUSTER.start(labelled).await;
    stack
        .upstream
        .on("/payments", Reply::status(201).body("4242 4242"));
    let ticket = payment("/payments?token=SECRET", "SECRET-17", "ann");
    let others = [
        payment("/refunds", "r", "ann"),
        payment("/refunds", "s", "anna"),
    ];
    for request in others.iter().chain([&ticket]) {
        stack.send(request).await.assert_fresh(201);
    }
    assert!(stored(&stack, "4242") && !stored(&stack, "SECRET"));

    let found = on(&stack, "list --key SECRET-17").json()[0].take();
    let seen = &stack.upstream.seen("/payments")[0];
    let [run, id] = ["idempotency-run", "x-request-id"].map(|name| seen.header(name).unwrap());
    let names = [
        "run",
        "method",
        "host",
        "path",
        "route",
        "request_id",
        "label",
    ];
    let expected = [run, "POST", "api.test", "/payments", "pay", id, "ann"];
    assert_eq!(names.map(|name| found[name].as_str().unwrap()), expected);

    let erase = || on(&stack, "erase --label ann").args(&["--reason", "ticket 812"]);
    erase().input("n\n").fails(1, "nothing was changed");
    let erased = erase().env("USER", "support").input("y\n").json();
    assert_eq!(column(&erased, "state"), ["erased"; 2]);
    let after = on(
        &stack,
        &format!("inspect {}", found["record"].as_str().unwrap()),
    )
    .json();
    assert!(
        names
            .iter()
            .chain(&["status", "started_at"])
            .all(|field| after[field].is_null()),
        "{after}"
    );
    let change = &after["changes"][0];
    assert_eq!(
        ["action", "by", "reason"].map(|field| &change[field]),
        ["erase", "support", "ticket 812"]
    );
    assert!(change["at"].as_str().unwrap() >= found["started_at"].as_str().unwrap());
    let [before, after] =
        [&found, &after].map(|record| record["expires_in_seconds"].as_u64().unwrap());
    assert!((before - 600..=before).contains(&after));
    assert!(!stored(&stack, "4242") && !stored(&stack, "/payments"));

    for retry in [ticket.clone(), ticket.body("changed")] {
        stack
            .send(&retry)
            .await
            .assert_problem(410, "response-not-kept");
    }
    assert!(stack.send(&others[1]).await.replayed());
    assert_eq!(stack.upstream.total(), 3);
    erase().fails(3, "no readable record has that label");
}

#[tokio::test]
async fn erasing_leaves_what_is_unsettled_and_keeps_a_free_key_free() {
    let stack = Setup::REDIS.start(labelled).await;
    stack
        .upstream
        .on("/slow", Reply::status(201).wait(&Gate::default()));
    stack.upstream.on("/lost", Reply::status(504));
    stack.upstream.once("/busy", Reply::status(429));
    let request = |path| payment(path, path, "ann");
    let _running = request("/slow").begin(stack.envoy.port);
    stack.upstream.wait_for("/slow", 1).await;
    for path in ["/lost", "/busy", "/paid"] {
        stack.send(&request(path)).await;
    }
    let ran = on(&stack, "erase --label ann --yes --json").fails(1, "settle it first");
    assert!(ran.err.contains("it is running"), "{}", ran.err);
    assert_eq!(column(&ran.json(), "state"), ["erased", "released"]);
    assert_eq!(
        column(&on(&stack, "list --label ann").json(), "path"),
        ["/lost", "/slow"]
    );
    stack.send(&request("/busy")).await.assert_fresh(201);
    on(&stack, "erase --yes --label")
        .args(&[""])
        .fails(2, "empty");
}

#[support::tag(slow)]
#[tokio::test]
async fn each_filter_narrows_a_list_of_encrypted_records() {
    let protection = json!({"mode": "encrypt", "keys": [{"id": "k", "env": "RECORD_KEY"}]});
    let edit = |config| {
        labelled(config)
            .env("RECORD_KEY", KEY)
            .settings(json!({"protection": protection}))
    };
    let stack = Setup::REDIS.start(edit).await;
    stack.send(&payment("/payments", "a", "ann")).await;
    stack
        .send(&payment("/payments/7", "b", "bob").host("Shop.test:8443"))
        .await;
    stack.send(&payment("/payments-old", "c", "ann")).await;
    assert!(!stored(&stack, "/payments"));
    let file = TempFile::of(&stack.config);
    let list =
        |options| on(&stack, &format!("list --config {file} {options}")).env("RECORD_KEY", KEY);
    let all = ["/payments", "/payments-old", "/payments/7"];
    for (options, expected) in [
        (r#"--key "b""#, &all[2..]),
        ("--label ann", &all[..2]),
        ("--host SHOP.test", &all[2..]),
        ("--path /payments/ --label ann", &all[..1]),
        ("--since 2h --until 2999-01-01", &all[..]),
        ("--since 2999-01-01T00:00:00Z", &[]),
        ("--until 3600", &[]),
    ] {
        assert_eq!(column(&list(options).json(), "path"), expected, "{options}");
    }
    list("--since yesterday").fails(2, "such as 2h");
}

#[tokio::test]
async fn a_label_that_is_the_key_is_not_stored() {
    let stack = Setup::REDIS.start(labelled).await;
    let request = payment("/pay", "\"order-17\"", "order-17");
    stack.send(&request).await.assert_fresh(201);
    assert!(stored(&stack, "/pay") && !stored(&stack, "order-17"));
}

#[tokio::test]
async fn stored_text_never_reaches_a_terminal_as_codes() {
    let stack = Setup::REDIS.start(labelled).await;
    stack.send(&payment("/pay", "k", "\u{9b}2J\u{202e}")).await;
    let record = column(&on(&stack, "list").json(), "record").remove(0);
    let resolve = on(
        &stack,
        &format!("resolve {record} --status 204 --yes --reason"),
    );
    let text = resolve.args(&["a\n\x1b[31mb"]).ok().out;
    assert!(
        text.contains(r"\u{9b}2J\u{202e}") && text.contains(r"a\n\u{1b}[31mb"),
        "{text}"
    );
    let json = on(&stack, "list --json").ok();
    assert!(!(text + &json.out).contains(['\x1b', '\u{9b}']));
    assert_eq!(json.json()[0]["label"], "\u{9b}2J\u{202e}");
}

#[tokio::test]
async fn several_records_are_released_and_each_next_run_says_so() {
    let stack = Setup::REDIS.start(|config| config).await;
    let (first, second) = (
        lost_request(&stack, "/a").await,
        lost_request(&stack, "/b").await,
    );
    let ids = format!("{}\n{}\n", first.1, second.1);
    on(&stack, "release -").input(&ids).fails(2, "--yes");
    on(&stack, "release - --yes")
        .input(ids.clone() + "abc")
        .fails(2, "64 hex digits");
    let release = on(
        &stack,
        &format!("release - {} --yes --json --reason gone", "0".repeat(64)),
    );
    let released = release.input(&ids).fails(3, "there is no record").json();
    assert_eq!(column(&released, "state"), ["released"; 2]);
    stack.send(&first.0).await.assert_fresh(201);
    assert_eq!(
        stack.upstream.seen("/a")[1].header("idempotency-attempt"),
        Some("2")
    );
    let shown = on(&stack, &format!("inspect {}", first.1)).json();
    assert_eq!(
        [&shown["state"], &shown["changes"][0]["reason"]],
        ["completed", "gone"]
    );
}

#[tokio::test]
async fn the_history_has_each_attempt_and_why_its_outcome_is_unknown() {
    let rerun = json!({"on_unknown_outcome": "rerun"});
    let stack = Setup::REDIS
        .start(|config| config.patient().settings(rerun))
        .await;
    let request = Request::post("/pay").key("k");
    for reply in [
        Reply::status(429),
        Reply::status(201).reset(),
        Reply::status(504),
    ] {
        stack.upstream.once("/pay", reply);
        stack.send(&request).await;
    }
    let runs = stack.upstream.seen("/pay");
    let record = runs[0].header("idempotency-record").unwrap();
    on(&stack, &format!("resolve {record} --status 204 --yes")).ok();

    let shown = on(&stack, &format!("inspect {record}")).json();
    assert_eq!(shown["service"], "service");
    let history = &shown["history"];
    let events = history.as_array().unwrap().iter();
    let events: Vec<_> = events.map(|event| &event["what"]).collect();
    assert_eq!(events, ["freed", "unknown", "unknown", "resolve"]);
    assert_eq!(
        [&history[1]["cause"], &history[2]["cause"]],
        ["reset", "status"]
    );
    assert_eq!(history[2]["status"], 504);
    for (index, run) in runs.iter().enumerate() {
        assert_eq!(
            history[index]["run"],
            run.header("idempotency-run").unwrap()
        );
    }
}
