//! The built module writes format 2, and the released one format 1.

use serde_json::json;

use crate::fleet::{Fleet, operation};
use crate::support::{Config, Gate, Reply};

/// The release would take over any record that it could.
async fn fleet() -> Fleet {
    let bold = json!({"fail_open": true, "on_unknown_outcome": "rerun", "lease": "1s"});
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    let careful = json!({"lookup": lookup, "on_unknown_outcome": "refuse", "send_ids": true});
    Fleet::differing(|it| it.settings(bold), |it: Config| it.settings(careful)).await
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_release_acts_on_format_2_in_every_state() {
    let fleet = fleet().await;
    let ([released, built], service) = (fleet.envoys(), &fleet.stack.upstream);
    for (status, runs) in [(201, 1), (504, 2), (429, 2)] {
        let ((path, request), gate) = (operation(""), Gate::default());
        service.once(&path, Reply::status(status).wait(&gate));
        let running = request.begin(built.port);
        service.wait_for(&path, 1).await;
        released
            .send(&request)
            .await
            .assert_problem(409, "in-progress");
        gate.open();
        running.response().await.assert_fresh(status);
        let retry = request.send_until_settled(released.port).await;
        assert_eq!((retry.status, retry.replayed()), (201, runs == 1));
        assert_eq!(service.runs(&path), runs);
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn format_1_is_read_while_2_is_written_and_is_never_looked_up() {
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
    assert_eq!(service.total(), 4);
}
