//! The built module writes format 3, which the released one cannot read.

use serde_json::json;

use crate::fleet::{Fleet, operation};
use crate::support::{Config, Gate, Reply};

/// The release would take over any record that it could.
async fn fleet() -> Fleet {
    let bold = json!({"fail_open": true, "on_unknown_outcome": "rerun", "lease": "1s"});
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    let careful = json!({"lookup": lookup, "on_unknown_outcome": "refuse"});
    Fleet::differing(|it| it.settings(bold), |it: Config| it.settings(careful)).await
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_release_refuses_format_3_in_every_state_and_never_runs_it() {
    let fleet = fleet().await;
    let ([released, built], service) = (fleet.envoys(), &fleet.stack.upstream);
    for status in [201, 504, 429] {
        let ((path, request), gate) = (operation(""), Gate::default());
        service.once(&path, Reply::status(status).wait(&gate));
        let running = request.begin(built.port);
        service.wait_for(&path, 1).await;
        released
            .send(&request)
            .await
            .assert_problem(503, "record-unreadable");
        gate.open();
        running.response().await.assert_fresh(status);
        let retry = released.send(&request).await;
        retry.assert_problem(503, "record-unreadable");
        assert_eq!(service.runs(&path), 1);
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_lookup_cannot_deny_a_run_of_the_release() {
    let fleet = fleet().await;
    let ([released, built], service) = (fleet.envoys(), &fleet.stack.upstream);
    service.handle(|_| Reply::status(404).header("idempotency-outcome", "not-run"));
    let [paid, lost, busy] = [201, 504, 429].map(|status| {
        let (path, request) = operation("");
        service.once(&path, Reply::status(status).body("first"));
        service.on(&path, Reply::status(201));
        request
    });
    let first = released.send(&paid).await;
    built.send(&paid).await.assert_replay_of(&first);
    released.send(&lost).await.assert_fresh(504);
    built
        .send(&lost)
        .await
        .assert_problem(502, "outcome-unknown");
    released.send(&busy).await.assert_fresh(429);
    built.send(&busy).await.assert_fresh(201);
    let runs = 4;
    assert_eq!(service.total(), runs + 1, "with one lookup");
}
