//! `idemctl release` and `idemctl resolve`, judged by what the client's retry gets.

use serde_json::json;

use crate::support::{Config, Gate, Reply, Request, Setup, Stack, eventually};
use crate::tool::{TempFile, idemctl, lost_request, on};

fn unchanged(config: Config) -> Config {
    config
}

fn state(stack: &Stack, record: &str) -> serde_json::Value {
    on(stack, &format!("inspect {record}")).json()["state"].take()
}

#[tokio::test]
async fn release_asks_first_and_lets_the_operation_run_once_more() {
    let stack = Setup::REDIS.shared(unchanged).await;
    let (request, record) = lost_request(&stack, "/release").await;
    let release = || on(&stack, &format!("release {record}"));
    for answer in ["", "n\n", "\n"] {
        release().input(answer).fails(1, "nothing was changed");
    }
    stack
        .send(&request)
        .await
        .assert_problem(502, "outcome-unknown");

    let released = release().input("Yes\r\n").json();
    assert!(released["expires_in_seconds"].as_u64().unwrap() > 80_000);
    assert_eq!(state(&stack, &record), "released");
    release().input("y\n").fails(3, "has been released");
    let second = stack.send(&request).await;
    stack
        .send(&request)
        .await
        .assert_replay_of(second.assert_fresh(201));
    assert_eq!(stack.upstream.runs("/release"), 2);
    let rerun = &stack.upstream.seen("/release")[1];
    assert_eq!(rerun.header("idempotency-attempt"), Some("2"));

    let from_a_stale_list = on(&stack, "release - --yes").input(record.clone());
    from_a_stale_list.fails(1, "release it alone");
    assert_eq!(state(&stack, &record), "completed");
}

#[tokio::test]
async fn resolve_keeps_the_fingerprint_and_replays_exact_bytes() {
    let stack = Setup::CLUSTER.start(unchanged).await;
    let (request, record) = lost_request(&stack, "/resolve").await;
    let bytes: Vec<u8> = (0..=255).collect();
    let resolve = format!("resolve {record} --status 202 --body - --yes -H Link:<a> -H Link:<b>");
    assert!(
        on(&stack, &resolve)
            .input(&bytes)
            .ok()
            .err
            .contains("no Content-Type")
    );

    let retry = stack.send(&request).await;
    assert_eq!(
        (retry.status, &retry.body[..], retry.replayed()),
        (202, &bytes[..], true)
    );
    assert_eq!(retry.header_lines("link"), [b"<a>", b"<b>"]);
    assert_eq!(
        (retry.header("content-length"), retry.header("content-type")),
        (Some("256"), None)
    );
    stack
        .send(&request.clone().body("other"))
        .await
        .assert_problem(422, "key-reused");

    // An operator can correct a slip.
    on(&stack, &format!("resolve {record} --status 204 --yes")).ok();
    let retry = stack.send(&request).await;
    assert_eq!((retry.status, retry.body.len()), (204, 0));
    assert_eq!(stack.upstream.runs("/resolve"), 1);
}

#[tokio::test]
async fn resolve_refuses_a_response_that_cannot_be_replayed() {
    let stack = Setup::REDIS.shared(unchanged).await;
    let (_, record) = lost_request(&stack, "/invalid").await;
    let resolve = |options: &str| on(&stack, &format!("resolve {record} {options}")).input("{}");
    for (options, cause) in [
        ("--yes --status 99", "200..600"),
        ("--yes --status 204 --body -", "cannot have a body"),
        ("--yes --status 200 --body missing.json", "missing.json"),
        (
            "--yes --status 200 --body - -H Content-Length:3",
            "the body has 2 bytes",
        ),
        (
            "--yes --status 200 -H Set-Cookie:a=b",
            "set-cookie is never replayed",
        ),
        ("--yes --status 200 -H Location", "Name: value"),
        ("--status 200 --body -", "--yes"),
    ] {
        resolve(options).fails(2, cause);
    }
    resolve("--yes --status 200")
        .args(&["-H", "A: b\r\n\r\nC: d"])
        .fails(2, "Name: value");
    let large = resolve("--yes --status 200 --body -").input(vec![0; (1 << 20) + 1]);
    large.fails(2, "max_response_size");
    assert_eq!(state(&stack, &record), "unknown");
}

#[tokio::test]
async fn a_live_lease_is_refused() {
    let stack = Setup::REDIS.shared(unchanged).await;
    let gate = Gate::default();
    stack
        .upstream
        .on("/live", Reply::status(201).wait(&gate).body("real"));
    let request = Request::post("/live").key("live");
    let first = request.begin(stack.envoy.port);
    stack.upstream.wait_for("/live", 1).await;
    let record = on(&stack, "inspect --key live").json()["record"].take();
    for change in ["release --yes", "resolve --status 200 --yes"] {
        on(&stack, change)
            .args(&[record.as_str().unwrap()])
            .fails(1, "may still be running");
    }
    gate.open();
    let first = first.response().await;
    stack.send(&request).await.assert_replay_of(&first);
}

#[tokio::test]
async fn a_record_that_changes_while_the_question_is_open_is_left_alone() {
    let stack = Setup::REDIS.shared(unchanged).await;
    let (request, record) = lost_request(&stack, "/race").await;
    let resolve = || drop(on(&stack, &format!("resolve {record} --status 202 --yes")).ok());
    let ran = on(&stack, &format!("release {record}")).agree_after(resolve);
    assert_eq!(ran.code, 1, "{}", ran.err);
    assert_eq!(stack.send(&request).await.status, 202);
}

#[tokio::test]
async fn an_owner_that_comes_back_late_changes_nothing() {
    let stack = Setup::REDIS
        .start(|config| config.settings(json!({"lease": "1s"})))
        .await;
    let gate = Gate::default();
    stack
        .upstream
        .on("/late", Reply::status(201).wait(&gate).body("late"));
    let requests = ["resolved", "released"].map(|key| Request::post("/late").key(key));
    let owners = requests
        .each_ref()
        .map(|request| request.begin(stack.envoy.port));
    stack.upstream.wait_for("/late", 2).await;
    stack.envoy.process.pause();
    let lapsed = async |key: &str| {
        let unknown = async || {
            let shown = on(&stack, &format!("inspect --key {key}")).json();
            (shown["state"] == "unknown").then(|| shown["record"].as_str().unwrap().to_owned())
        };
        eventually("the lease to lapse", unknown).await
    };
    let (resolved, released) = (lapsed("resolved").await, lapsed("released").await);

    // A renewal keeps the stamp, so only the store's own look at the lease can catch it.
    let key = format!("idempotency:{released}");
    let expire = |millis: &str| stack.redis().command::<()>(&["PEXPIRE", &key, millis]);
    let ran = on(&stack, &format!("release {released}")).agree_after(|| expire("90000000"));
    assert_eq!(ran.code, 1, "{}", ran.err);
    expire("80000000");

    on(&stack, &format!("resolve {resolved} --status 202 --yes")).ok();
    on(&stack, &format!("release {released} --yes")).ok();
    gate.open();
    stack.envoy.process.resume();
    for owner in owners {
        assert_eq!(owner.response().await.text(), "late");
    }
    stack.envoy.wait_for_metric("pending_writes", 0).await;
    assert_eq!(stack.send(&requests[0]).await.status, 202);
    assert_eq!(state(&stack, &released), "released");
}

#[support::tag(slow)]
#[tokio::test]
async fn protected_records_need_the_filters_config_and_keys() {
    let secret = idemctl("keygen").ok().out;
    let protection = json!({"mode": "encrypt", "keys": [{"id": "1", "env": "RECORD_KEY"}]});
    let protect = |config: Config| {
        config
            .settings(json!({"protection": protection}))
            .env("RECORD_KEY", secret.trim())
    };
    let stack = Setup::REDIS.start(protect).await;
    let (request, record) = lost_request(&stack, "/sealed").await;
    assert_eq!(state(&stack, &record), "unreadable");
    assert!(
        on(&stack, "list --state unknown")
            .ok()
            .err
            .contains("1 unreadable")
    );
    on(&stack, &format!("release {record} --yes")).fails(1, "--config");

    let file = TempFile::of(&stack.config);
    let run = |line: &str| on(&stack, &format!("{line} --config {file}"));
    run("list").fails(2, "RECORD_KEY");
    run("doctor").ok();
    let run = |line: &str| run(line).env("RECORD_KEY", &secret);
    run(&format!("resolve {record} --status 200 --body - --yes"))
        .input("private")
        .ok();
    assert_eq!(stack.send(&request).await.text(), "private");
    let stored: Vec<u8> = stack
        .redis()
        .command(&["GET", &format!("idempotency:{record}")]);
    assert!(!String::from_utf8_lossy(&stored).contains("private"));
    run(&format!("release {record} --yes")).ok();
    stack.send(&request).await.assert_fresh(201);
}

#[tokio::test]
async fn an_unreadable_record_is_listed_and_can_be_released_unless_it_may_be_running() {
    let stack = Setup::REDIS.start(unchanged).await;
    let (request, record) = lost_request(&stack, "/damaged").await;
    let key = format!("idempotency:{record}");
    let release = format!("release {record} --yes");

    stack.redis().command::<()>(&["SET", &key, "junk"]);
    stack
        .send(&request)
        .await
        .assert_problem(503, "record-unreadable");
    let listed = on(&stack, "list --state unreadable").json();
    assert!(listed[0]["cause"].as_str().unwrap().contains("damaged"));
    on(&stack, &format!("resolve {record} --status 200 --yes")).fails(1, "only be released");
    on(&stack, &release).ok();
    assert!(stack.redis().command::<i64>(&["PTTL", &key]) > 0);
    stack.send(&request).await.assert_fresh(201);

    let with_config = format!("{release} --config envoy/redis.yaml");
    stack
        .redis()
        .command::<()>(&["SET", &key, "\x01R0123456789abcdef?", "EX", "90000"]);
    on(&stack, &release).fails(1, "--config");
    on(&stack, &with_config).fails(1, "may still be running");
    stack.redis().command::<()>(&["EXPIRE", &key, "80000"]);
    on(&stack, &with_config).ok();

    stack.redis().command::<()>(&["DEL", &key]);
    stack.redis().command::<()>(&["LPUSH", &key, "not ours"]);
    assert_eq!(on(&stack, "list").json()[0]["state"], "unreadable");
    on(&stack, &release).fails(1, "use DEL");
}

#[tokio::test]
async fn no_command_holds_every_body_at_once() {
    const RECORDS: usize = 200;
    let labelled =
        |config: Config| (config.patient()).settings(json!({"label": {"header": "x-customer"}}));
    let stack = Setup::REDIS.start(labelled).await;
    let large = Reply::status(201).body(vec![b'x'; 1 << 20]);
    stack.upstream.on("/export", large);
    for key in 0..RECORDS {
        let request = Request::post("/export").key(format!("export-{key}"));
        let response = stack.send(&request.header("x-customer", "ann")).await;
        response.assert_fresh(201);
    }
    for (line, state) in [("list", "completed"), ("erase --label ann --yes", "erased")] {
        let records = on(&stack, line).memory_cap(128 << 20).json();
        let records = records.as_array().unwrap();
        assert_eq!(records.len(), RECORDS);
        assert!(records.iter().all(|record| record["state"] == state));
    }
}
