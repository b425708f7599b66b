//! `Idempotency-Outcome`, `send_ids` and `lookup`.

use futures_util::future::join_all;
use serde_json::json;

use crate::site::{Site, outcome, under};
use crate::support::{Config, Gate, Reply, Request, Seen, Setup, Shared, suite};

const OUTCOME: &str = "idempotency-outcome";
const RUN: &str = "idempotency-run";
const RECORD: &str = "idempotency-record";

suite!(asking {
    setups: {
        redis: Setup::REDIS,
        #[tag(slow)]
        memory_inline: Setup::MEMORY.inline(),
        #[tag(long)]
        cluster: Setup::CLUSTER,
    },
    tests: { lookups: [
        the_services_word_wins_over_the_status_lists,
        a_client_cannot_speak_for_the_service_or_the_filter,
        a_completed_run_is_replayed_from_one_lookup,
        of_many_retries_after_not_run_one_runs,
        any_other_answer_leaves_it_unknown_for_now,
        only_the_same_request_with_a_run_id_is_looked_up,
    ] },
});

fn with_lookups(config: Config) -> Config {
    let lookup = |not_run_after| {
        json!({"cluster": "service", "path": "/outcomes/{run}", "timeout": "20s",
               "token_env": "LOOKUP_TOKEN", "not_run_after": not_run_after})
    };
    let hasty = json!({"cluster": "service", "path": "/outcomes/{run}", "timeout": "200ms"});
    let settings = json!({"lookup": lookup(json!(null)), "routes": [
        under("/cautious", json!({"lookup": lookup(json!("1h"))})),
        under("/hasty", json!({"lookup": hasty})),
        under("/plain", json!({"lookup": null, "send_ids": false})),
    ]});
    config
        .patient()
        .env("LOOKUP_TOKEN", "s3cret")
        .settings(settings)
}

async fn stack(setup: Setup) -> Shared {
    setup.shared(with_lookups).await
}

/// A request that the service took and hung up on, and the path of its lookup.
async fn lose(site: Site<'_>) -> (String, Request, String) {
    let (path, request) = site.operation();
    let request = request.header("authorization", "Bearer ann");
    site.stack.upstream.once(&path, Reply::status(201).reset());
    site.send(&request).await.assert_fresh(503);
    let run = &site.stack.upstream.seen(&path)[0];
    let lookup = format!("/outcomes/{}", run.header(RUN).unwrap_or("none"));
    (path, request, lookup)
}

pub async fn the_services_word_wins_over_the_status_lists(setup: Setup) {
    let stack = stack(setup).await;
    let site = Site::public(&stack, "/plain");
    for (status, word, expected) in [
        (500, "Completed", "replayed"),
        (504, "completed", "replayed"),
        (200, "NOT-RUN", "ran"),
        (502, "not-run", "ran"),
        (201, "unknown", "502 outcome-unknown"),
        (500, "maybe", "502 outcome-unknown"),
    ] {
        let (path, request) = site.operation();
        let reply = Reply::status(status).header(OUTCOME, word).body("first");
        stack.upstream.once(&path, reply);
        let (first, retry) = (site.send(&request).await, site.send(&request).await);
        first.assert_fresh(status);
        assert_eq!(outcome(&retry), expected, "{status} {word}");
        assert_eq!([first.header(OUTCOME), retry.header(OUTCOME)], [None; 2]);
    }
}

pub async fn a_client_cannot_speak_for_the_service_or_the_filter(setup: Setup) {
    let stack = stack(setup).await;
    let site = Site::public(&stack, "");
    let forge = |request: Request| {
        let names = [RUN, RECORD, "idempotency_run"].into_iter();
        names.fold(request, |request, name| request.header(name, "forged"))
    };
    let (path, keyed) = site.operation();
    for request in [
        keyed.header(OUTCOME, "not-run"),
        Request::post(&path),
        Request::get(&path),
    ] {
        site.send(&forge(request)).await.assert_fresh(201);
    }
    let seen = stack.upstream.seen(&path);
    let lengths = |seen: &Seen| [RUN, RECORD, OUTCOME].map(|it| seen.header(it).map(str::len));
    assert_eq!(lengths(&seen[0]), [Some(32), Some(64), None]);
    assert_eq!([lengths(&seen[1]), lengths(&seen[2])], [[None; 3]; 2]);
    assert!(
        !seen
            .iter()
            .flat_map(|it| it.headers.values())
            .any(|it| it == "forged")
    );

    for target in ["/outcomes/1", "//Outcomes/%31/?a"] {
        assert_eq!(site.send(&Request::get(target)).await.status, 404);
    }
    assert_eq!(stack.upstream.runs("/outcomes/1"), 0);
}

pub async fn a_completed_run_is_replayed_from_one_lookup(setup: Setup) {
    let stack = stack(setup).await;
    let (site, gate) = (Site::public(&stack, "/cautious"), Gate::default());
    let (path, request, lookup) = lose(site).await;
    let reply = Reply::status(202)
        .header(OUTCOME, "completed")
        .header("location", "/paid/7");
    let reply = reply.header("set-cookie", "a=1").wait(&gate).body("paid");
    stack.upstream.on(&lookup, reply);
    let request = request.header("x-private", "1");
    let retries: Vec<_> = (0..10).map(|_| request.begin(site.port)).collect();
    stack.upstream.wait_for(&lookup, 1).await;
    gate.open();

    let mut responses = join_all(retries.into_iter().map(|it| it.response())).await;
    responses.push(site.send(&request).await);
    for it in responses {
        assert_eq!(
            (it.status, it.replayed(), it.text()),
            (202, true, "paid".into())
        );
        let headers = ["location", OUTCOME, "set-cookie"].map(|name| it.header(name));
        assert_eq!(headers, [Some("/paid/7"), None, None]);
    }
    let ([run], [asked]) = (
        &stack.upstream.seen(&path)[..],
        &stack.upstream.seen(&lookup)[..],
    ) else {
        panic!("expected one run and one lookup");
    };
    assert_eq!(
        [RUN, RECORD].map(|it| asked.header(it)),
        [RUN, RECORD].map(|it| run.header(it))
    );
    let others = ["authorization", "x-private", "idempotency-key"].map(|it| asked.header(it));
    assert_eq!(others, [Some("Bearer s3cret"), None, None]);
    assert_eq!((asked.method.as_str(), asked.body.len()), ("GET", 0));
    assert!(!stack.envoy.log().contains("s3cret"));
}

pub async fn of_many_retries_after_not_run_one_runs(setup: Setup) {
    let stack = stack(setup).await;
    let site = Site::public(&stack, "");
    let (path, request, lookup) = lose(site).await;
    stack
        .upstream
        .on(&lookup, Reply::status(404).header(OUTCOME, "not-run"));
    let responses = join_all((0..10).map(|_| request.send_until_settled(site.port))).await;
    assert!(responses.iter().all(|it| it.status == 201));
    assert_eq!(responses.iter().filter(|it| !it.replayed()).count(), 1);
    let [first, second] = &stack.upstream.seen(&path)[..] else {
        panic!("expected two runs");
    };
    assert_eq!(second.header("idempotency-attempt"), Some("2"));
    assert_eq!(first.header(RECORD), second.header(RECORD));
    assert_ne!(first.header(RUN), second.header(RUN));
}

pub async fn any_other_answer_leaves_it_unknown_for_now(setup: Setup) {
    let stack = stack(setup).await;
    let not_run = Reply::status(404).header(OUTCOME, "not-run");
    for (prefix, reply, wait) in [
        ("", Reply::status(200), 1..=1),
        ("", Reply::status(404), 1..=1),
        ("", not_run.clone().reset(), 1..=1),
        ("/hasty", not_run.clone().wait(&Gate::default()), 1..=1),
        ("/cautious", not_run, 3000..=3600),
    ] {
        let site = Site::public(&stack, prefix);
        let (path, request, lookup) = lose(site).await;
        stack.upstream.on(&lookup, reply);
        let retry = site.send(&request).await;
        retry.assert_problem(502, "outcome-unknown");
        let seconds: u64 = retry.header("retry-after").unwrap().parse().unwrap();
        assert!(wait.contains(&seconds), "{prefix}: {seconds}");
        stack.upstream.wait_for(&lookup, 1).await;
        assert_eq!(stack.upstream.runs(&path), 1);
    }
}

pub async fn only_the_same_request_with_a_run_id_is_looked_up(setup: Setup) {
    let stack = stack(setup).await;
    let site = Site::public(&stack, "");
    let (_, request, lookup) = lose(site).await;
    site.send(&request.body("changed"))
        .await
        .assert_problem(422, "key-reused");
    assert_eq!(stack.upstream.runs(&lookup), 0);

    let (path, request, lookup) = lose(Site::public(&stack, "/plain")).await;
    let retry = site.send(&request).await;
    retry.assert_problem(502, "outcome-unknown");
    assert_eq!(
        (retry.header("retry-after"), lookup.as_str()),
        (None, "/outcomes/none")
    );
    assert_eq!(stack.upstream.seen(&path)[0].header(RECORD), None);
}

#[tokio::test]
async fn an_unknown_outcome_is_logged_once_with_its_request() {
    let stack = Setup::MEMORY.start(|config| config).await;
    stack.upstream.on("/pay", Reply::status(504));
    let request = Request::post("/pay?card=SECRET").key("SECRET");
    stack.send(&request).await;
    stack
        .send(&request)
        .await
        .assert_problem(502, "outcome-unknown");
    let line = stack.envoy.wait_for_log("outcome unknown for record").await;
    let seen = &stack.upstream.seen("/pay")[0];
    let (record, id) = (
        seen.header(RECORD).unwrap(),
        seen.header("x-request-id").unwrap(),
    );
    let end = format!(
        r#"{record}: the upstream answered 504; method="POST" path="/pay" request_id="{id}""#
    );
    assert!(line.ends_with(&end), "{line}");
    assert_eq!(stack.envoy.log().matches("outcome unknown for").count(), 1);
}

#[support::tag(slow)]
#[tokio::test]
async fn a_record_is_of_format_3_and_stays_small_whatever_the_settings() {
    let keys = json!([{"id": "2026-12", "env": "RECORD_KEY"}]);
    for settings in [
        json!({"send_ids": false}),
        json!({"label": {"header": "x-customer"}, "protection": {"mode": "encrypt", "keys": keys}}),
    ] {
        let edit = |config: Config| {
            config
                .env("RECORD_KEY", &"a1".repeat(32))
                .settings(settings)
        };
        let stack = Setup::REDIS.start(edit).await;
        let reply = Reply::status(201).header("content-type", "application/json");
        stack
            .upstream
            .on("/v1/payment_intents", reply.body(vec![b'x'; 200]));
        let request = Request::post("/v1/payment_intents").host("payments.example.com");
        let request = request.key("k").header("x-customer", "cus_NffrFeUfNV2Hib");
        stack.send(&request).await.assert_fresh(201);
        let record: Vec<u8> = stack.redis().command(&["GET", &stack.redis().keys()[0]]);
        assert_eq!(record[0], 3);
        assert!((200..750).contains(&record.len()), "{}", record.len());
    }
}
