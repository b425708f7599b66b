//! What a record tells an operator of its attempts.

use crate::harness::*;

/// Such as `unknown 504 status`, oldest first.
fn attempts(world: &World) -> Vec<String> {
    let record = world.record();
    let events = record.details.history.events().iter();
    let lines = events.map(|event| {
        let words = [
            Some(event.what.name().into()),
            event.status.map(|status| status.to_string()),
            event.cause.map(|cause| cause.name().into()),
        ];
        Vec::from_iter(words.into_iter().flatten()).join(" ")
    });
    lines.collect()
}

#[test]
fn each_attempt_is_kept_with_the_cause_of_its_doubt() {
    let mut world = World::detached(json!({"on_unknown_outcome": "rerun", "lease": "3s"}));
    world.serve(post("k"), 429, "slow down");
    world.serve(post("k"), 504, "late");
    let reset = world.send(post("k"));
    world.origin_fails(reset, "UC", 1);
    let redirected = world.send(post("k"));
    world.service_answers_with(redirected, 404, &[("idempotency-proxy-redirects", "1")], "");
    world.send(post("k"));
    world.wait(FORWARD_TIMEOUT + 10 * SECOND);
    world.send(post("k"));
    world.freeze_proxy();
    world.wait(4 * SECOND);
    world.serve(post("k").via_other_proxy(), 201, "paid");
    let expected = [
        "freed 429",
        "unknown 504 status",
        "unknown 503 reset",
        "unknown 404 redirect",
        "unknown timeout",
        "unknown lapsed-lease",
        "completed 201",
    ];
    assert_eq!(attempts(&world), expected);
}

#[test]
fn a_hang_up_and_the_lookup_that_settled_it_are_kept() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    let mut world = World::inline(json!({"lookup": lookup}));
    let first = world.send(post("k"));
    world.hang_up(first);
    world.send(post("k"));
    world.lookup_answers("not-run", "");
    assert_eq!(attempts(&world), ["unknown hang-up", "release", "running"]);
}
