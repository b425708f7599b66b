//! Observe mode: every request passes as if there were no filter.

use serde_json::{Value, json};

use crate::scrape::{Counters, payment, scrape, unkeyed, wait_for_idle_gauges};
use crate::support::{
    Config, Fault, Gate, PATIENCE, Raw, Reply, Request, Setup, Stack, eventually, suite, wait_until,
};

const BARE: Setup = Setup::REDIS.placed("neither flag nor reader", |store| {
    store.shipped_config().without_flag()
});

suite!(observing {
    setups: {
        redis: Setup::REDIS,
        bare: BARE,
        #[tag(slow)]
        memory: Setup::MEMORY,
        #[tag(slow, wasm_only)]
        reader: Setup::REDIS.reader_in_shared_vm(),
    },
    tests: { observe: [counts_what_it_would_have_done_and_does_none_of_it] },
});

suite!(observing_redis {
    setups: { flag: Setup::REDIS, bare: BARE },
    tests: { observe: [holds_nothing_for_a_store_that_is_down_or_hangs] },
});

fn observing(config: Config, settings: Value) -> Config {
    let config = config.patient().settings(settings);
    config.settings(json!({"mode": "observe"}))
}

async fn assert_runs(stack: &Stack, request: &Request, status: u16) {
    let before = stack.upstream.total();
    stack.send(request).await.assert_fresh(status);
    assert_eq!(stack.upstream.total(), before + 1);
}

pub async fn counts_what_it_would_have_done_and_does_none_of_it(setup: Setup) {
    let settings = json!({"routes": [
        {"match": {"path": "/strict"}, "require_key": true, "require_caller": true},
        {"match": {"path": "/small"}, "max_request_size": 100, "max_response_size": 100},
        {"match": {"path": "/stalled"}, "body_timeout": "200ms"},
        {"match": {"path": "/wait"}, "on_concurrent": "wait", "max_wait": "1h"},
        {"match": {"path": "/hook"}, "key_from_body": "/amount"},
    ]});
    let stack = setup.start(|config| observing(config, settings)).await;
    let mut counters = Counters::from_zero(&stack.envoy).await;
    stack.upstream.on("/failing", Reply::status(500));
    stack.upstream.on("/lost", Reply::status(504));
    let large = Reply::status(201).body(vec![0; 101]);
    stack.upstream.on("/small", large);

    for (request, status, outcome) in [
        (payment("/pay"), 201, "stored"),
        (payment("/pay"), 201, "replayed"),
        (payment("/pay").body("changed"), 201, "key_reused"),
        (unkeyed("/hook"), 201, "stored"),
        (unkeyed("/hook"), 201, "replayed"),
        (payment("/failing"), 500, "released"),
        (payment("/lost"), 504, "marked_unknown"),
        (payment("/lost"), 504, "outcome_unknown"),
        (payment("/small"), 201, "marked_not_kept"),
        (payment("/small"), 201, "response_not_kept"),
        (
            payment("/small").body(vec![0; 101]),
            201,
            "request_too_large",
        ),
        (
            payment("/small").chunks([vec![0; 101]]),
            201,
            "request_too_large",
        ),
        (unkeyed("/strict"), 201, "key_missing"),
        (unkeyed("/pay").key("k".repeat(256)), 201, "key_invalid"),
        (Request::post("/strict").key("k"), 201, "caller_missing"),
    ] {
        assert_runs(&stack, &request, status).await;
        counters.rose(&[&format!("observed_{outcome}")]).await;
        wait_for_idle_gauges(&stack.envoy).await;
    }

    let head = ["Idempotency-Key: k", "X-API-Key: a", "Content-Length: 4"];
    let mut slow = Raw::post(stack.envoy.port, "/stalled", &head).await;
    counters.rose(&["observed_body_timeout"]).await;
    slow.write("late").await;
    slow.response().await.assert_fresh(201);

    for (path, outcome) in [("/reject", "in_progress"), ("/wait", "waited")] {
        let gate = Gate::default();
        stack.upstream.once(path, Reply::status(201).wait(&gate));
        let first = payment(path).begin(stack.envoy.port);
        stack.upstream.wait_for(path, 1).await;
        assert_runs(&stack, &payment(path), 201).await;
        counters.rose(&[&format!("observed_{outcome}")]).await;
        gate.open();
        first.response().await.assert_fresh(201);
        counters.rose(&["observed_stored"]).await;
    }
    wait_for_idle_gauges(&stack.envoy).await;
    assert!(!stack.envoy.log().contains("outcome unknown"));
}

pub async fn holds_nothing_for_a_store_that_is_down_or_hangs(setup: Setup) {
    // A request that waited for the store would outlast the test's patience.
    let timeout = 10.0 * PATIENCE.as_secs_f64();
    let stack = setup
        .start(|config| observing(config, json!({})).store_timeout(timeout))
        .await;
    let mut counters = Counters::from_zero(&stack.envoy).await;

    // The store hangs after the claim, so that it is the completion that gets no answer.
    let gate = Gate::default();
    let reply = Reply::status(201).wait(&gate).body("paid");
    stack.upstream.on("/claimed", reply);
    let claimed = payment("/claimed").begin(stack.envoy.port);
    wait_until("the claim", || !stack.redis().keys().is_empty()).await;
    // Redis answers in order, so once this one is stored the claim's reply has passed too.
    assert_runs(&stack, &payment("/later"), 201).await;
    counters.rose(&["observed_stored"]).await;
    stack.redis().fault(Fault::Blackhole);
    gate.open();
    assert_eq!(claimed.response().await.text(), "paid");
    for _ in 0..3 {
        assert_runs(&stack, &payment("/hanging"), 201).await;
    }
    eventually("all four to be in flight", async || {
        (scrape(&stack.envoy).await["in_flight"] == 4.0).then_some(())
    })
    .await;

    stack.redis().fault(Fault::Disconnect);
    counters.rose(&["observed_store_unavailable"; 3]).await;
    assert_runs(&stack, &payment("/down"), 201).await;
    counters.rose(&["observed_store_unavailable"]).await;

    stack.redis().fault(Fault::None);
    counters.rose(&["observed_stored"]).await;
    wait_for_idle_gauges(&stack.envoy).await;
}

#[tokio::test]
async fn both_sides_see_what_they_would_without_the_filter() {
    let stack = BARE.start(|config| observing(config, json!({}))).await;
    let without_filter = stack.config.clone().edit_http(|manager| {
        manager["http_filters"].as_array_mut().unwrap().remove(0);
    });
    let plain = without_filter.start().await;
    let bytes: Vec<u8> = (0..=255).collect();
    let reply = Reply::status(201)
        .header("set-cookie", "a=b")
        .header("x-name", b"caf\xe9")
        .body(bytes.repeat(12_000));
    stack.upstream.on("/pay", reply);

    // Enforcing would strip the first two headers, and refuse the larger body.
    let request = payment("/pay")
        .header("idempotency-attempt", "7")
        .header("x-envoy-retry-on", "reset")
        .header("x-name", b"caf\xe9");
    for body in [bytes.clone(), bytes.clone(), bytes.repeat(12_000)] {
        let request = request.clone().body(body);
        let mut sides = Vec::new();
        for envoy in [&plain, &stack.envoy] {
            let mut response = envoy.send(&request).await;
            let mut seen = stack.upstream.seen("/pay").pop().unwrap();
            seen.headers.remove("x-request-id");
            response.headers.remove("date");
            response.headers.remove("x-envoy-upstream-service-time");
            let bodies = (seen.body, response.body);
            sides.push(((seen.headers, response.status, response.headers), bodies));
        }
        assert_eq!(sides[0].0, sides[1].0);
        assert!(sides[0].1 == sides[1].1, "a body differs");
    }
}

#[tokio::test]
async fn requests_and_responses_stream() {
    let stack = Setup::REDIS.start(|it| observing(it, json!({}))).await;
    let head = ["Idempotency-Key: k", "Content-Length: 4"];
    let mut upload = Raw::post(stack.envoy.port, "/upload", &head).await;
    stack.upstream.wait_for("/upload", 1).await;
    upload.write("body").await;
    upload.response().await.assert_fresh(201);

    let gate = Gate::default();
    let events = Reply::status(200).chunk("one").wait(&gate).chunk("two");
    stack.upstream.on("/events", events);
    let mut response = payment("/events").stream(stack.envoy.port).await;
    assert_eq!(response.chunk().await.unwrap().unwrap(), "one");
    gate.open();
    assert_eq!(response.rest().await.unwrap(), "two");
}

#[support::tag(slow)]
#[tokio::test]
async fn one_route_is_enforced_on_records_of_its_own_while_the_rest_are_observed() {
    let mut stack = Setup::REDIS
        .start(|config| observing(config.reloadable(), json!({})))
        .await;
    stack
        .upstream
        .once("/pay", Reply::status(201).body("MARKER"));
    assert_runs(&stack, &payment("/pay"), 201).await;
    wait_for_idle_gauges(&stack.envoy).await;
    let key = stack.redis().keys().remove(0);
    let value: Vec<u8> = stack.redis().command(&["GET", &key]);
    assert!(!value.is_empty() && !String::from_utf8_lossy(&value).contains("MARKER"));

    let enforce = json!({"routes": [{"match": {"path": "/pay"}, "mode": "enforce"}]});
    stack.envoy.reload(|it| it.settings(enforce)).await;
    let mut counters = Counters::from_zero(&stack.envoy).await;
    let first = stack.send(&payment("/pay")).await;
    stack.send(&payment("/pay")).await.assert_replay_of(&first);
    assert_eq!(stack.upstream.runs("/pay"), 2);
    counters
        .rose(&["observed_stored", "stored", "replayed"])
        .await;
    assert_eq!(stack.redis().keys().len(), 2);
    assert_eq!(stack.redis().command::<Vec<u8>>(&["GET", &key]), value);

    for outcome in ["observed_stored", "observed_replayed"] {
        assert_runs(&stack, &payment("/refund"), 201).await;
        counters.rose(&[outcome]).await;
    }
}

#[tokio::test]
async fn the_access_log_has_what_would_have_happened() {
    let stack = Setup::MEMORY.start(|it| observing(it, json!({}))).await;
    for (number, (path, reply, outcome)) in [
        ("/pay", Reply::status(201).body("paid"), "stored"),
        ("/pay", Reply::status(202), "replayed"),
        ("/empty", Reply::status(204), "stored"),
        ("/chunked", Reply::status(200).chunk("one"), "stored"),
        ("/failing", Reply::status(500), "released"),
        ("/lost", Reply::status(504), "marked-unknown"),
        ("/lost", Reply::status(203), "outcome-unknown"),
    ]
    .into_iter()
    .enumerate()
    {
        // The memory store answers on Envoy's next turn, and so before the service.
        stack.upstream.once(path, reply);
        stack.send(&payment(path)).await;
        let line = || {
            let log = stack.envoy.log();
            let mut lines = log.lines().filter(|line| line.contains(" outcome="));
            lines.nth(number).map(String::from)
        };
        let line = eventually("the access log", async || line()).await;
        let (start, record) = line.split_once(" record=").unwrap();
        assert!(start.ends_with(&format!("=observed:{outcome}")), "{line}");
        assert_eq!(record.len(), 64, "{line}");
    }
}
