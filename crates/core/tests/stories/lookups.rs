//! The service is asked about a run whose outcome is unknown.

use serde_json::Value;

use crate::harness::*;

const UNKNOWN: &str = "502 outcome-unknown";

fn world(not_run_after: Value) -> World {
    let lookup =
        json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": not_run_after});
    World::detached(json!({"lease": "3s", "lookup": lookup}))
}

fn lose(world: &mut World) -> Client {
    let first = world.send(post("k"));
    world.origin_fails(first, "UC", 1);
    first
}

#[test]
fn a_run_that_completed_is_replayed_and_stored() {
    let mut world = world(json!("60s"));
    let first = lose(&mut world);
    let retry = world.send(post("k").via_other_proxy());
    let run = world.header_sent(first, "idempotency-run").unwrap();
    assert_eq!(world.paths_asked(), [format!("/outcomes/{run}")]);
    world.lookup_answers("completed", "paid");
    assert_eq!(world.seen_by(retry), "201 paid, replayed");
    assert_eq!(world.ask(post("k")), "201 paid, replayed");
    assert_eq!((world.runs(), world.counted("lookup-completed")), (1, 1));
}

#[test]
fn many_retries_on_one_worker_share_one_lookup_and_one_of_them_runs() {
    let mut world = world(json!(null));
    let first = lose(&mut world);
    let retries = world.send_at_once((0..20).map(|_| post("k")));
    assert_eq!(world.paths_asked().len(), 1);
    world.lookup_answers("not-run", "");
    world.wait(100);
    assert_eq!(
        (
            world.runs(),
            world.how_many_see(&retries, "409 in-progress")
        ),
        (2, 19)
    );
    assert_eq!(
        world.header_sent(retries[0], "idempotency-attempt"),
        Some("2")
    );
    let runs = [first, retries[0]].map(|client| world.header_sent(client, "idempotency-run"));
    assert_ne!(runs[0], runs[1]);
}

#[test]
fn of_two_proxies_that_are_told_not_run_one_runs() {
    let mut world = world(json!(null));
    lose(&mut world);
    world.send(post("k"));
    let other = world.send(post("k").via_other_proxy());
    world.lookup_answers("not-run", "");
    world.lookup_answers("not-run", "");
    assert_eq!(
        (world.runs(), world.seen_by(other)),
        (2, "409 in-progress".into())
    );
}

#[test]
fn not_run_is_believed_only_if_it_was_asked_late_enough() {
    let mut world = world(json!("10s"));
    lose(&mut world);
    world.wait(9 * SECOND);
    let early = world.send(post("k"));
    world.wait(1500);
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(early), UNKNOWN);
    let later = world.send(post("k"));
    world.lookup_answers("not-run", "");
    assert!(world.is_sent(later));
}

#[test]
fn an_answer_is_void_once_the_owner_has_renewed_its_lease() {
    let mut world = world(json!(null));
    let first = world.send(post("k"));
    world.freeze_proxy();
    world.wait(4 * SECOND);
    let retry = world.send(post("k").via_other_proxy());
    world.thaw_proxy();
    world.wait(10);
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(retry), "409 in-progress");
    world.service_answers(first, 201, "paid");
    assert_eq!(
        (world.runs(), world.ask(post("k"))),
        (1, "201 paid, replayed".into())
    );
}

#[test]
fn any_other_answer_or_none_leaves_the_outcome_unknown() {
    let mut world = world(json!(null));
    lose(&mut world);
    for outcome in ["unknown", "", "not_run"] {
        let retry = world.send(post("k"));
        world.lookup_answers(outcome, "");
        assert_eq!(world.seen_by(retry), UNKNOWN);
    }
    let retry = world.send(post("k"));
    world.wait(10 * SECOND);
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(retry), UNKNOWN);
    assert_eq!((world.runs(), world.counted("lookup-failed")), (1, 4));
}

#[test]
fn a_key_that_the_service_called_free_stays_free_if_its_next_run_is_not_sent() {
    let mut world = world(json!(null));
    lose(&mut world);
    let unsent = world.send(post("k"));
    world.lookup_answers("not-run", "");
    world.origin_fails(unsent, "UF", 1);
    let retry = world.send(post("k"));
    assert_eq!(world.header_sent(retry, "idempotency-attempt"), Some("2"));
    assert_eq!(world.counted("lookup-not-run"), 1);
}

#[test]
fn where_reruns_are_allowed_only_a_first_run_that_was_called_free_stays_free() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    for (lost_runs, is_free) in [(1, true), (2, false)] {
        let mut world =
            World::detached(json!({"lookup": lookup, "on_oversized_response": "rerun"}));
        lose(&mut world);
        for flags in ["UC", "UF"].into_iter().skip(2 - lost_runs) {
            let next = world.send(post("k"));
            world.lookup_answers("not-run", "");
            world.origin_fails(next, flags, 1);
        }
        let other = world.send(post("k").body("another payment"));
        assert_eq!(world.is_sent(other), is_free);
    }
}

#[test]
fn an_answer_about_one_run_lets_no_waiter_rerun_over_the_next() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}", "not_run_after": null});
    let mut world = World::detached(
        json!({"lookup": lookup, "on_concurrent": "wait", "on_unknown_outcome": "rerun"}),
    );
    lose(&mut world);
    let retries = world.send_at_once([post("k"), post("k")]);
    world.lookup_answers("not-run", "");
    world.origin_fails(retries[0], "UC", 1);
    world.wait(SECOND);
    assert_eq!(
        (world.runs(), world.seen_by(retries[1])),
        (2, UNKNOWN.into())
    );
}

#[test]
fn only_the_service_that_ran_it_can_deny_it() {
    let lookup = json!({"cluster": "service", "services": ["canary"], "path": "/outcomes/{run}",
        "not_run_after": null});
    for (cluster, is_believed) in [("service", true), ("canary", true), ("other", false)] {
        let mut world = World::inline(json!({"lookup": lookup}));
        world.serve(post("k").routed_to(cluster), 504, "late");
        let retry = world.send(post("k"));
        world.lookup_answers("not-run", "");
        assert_eq!(world.is_sent(retry), is_believed, "{cluster}");
        assert_eq!(world.has_logged("lookup.services"), !is_believed);
    }
}

#[test]
fn the_cluster_that_the_origin_chose_counts_and_completed_is_believed_of_any() {
    let mut world = world(json!(null));
    let first = world.send(post("k"));
    world.service_answers_with(first, 504, &[("idempotency-proxy-cluster", "other")], "");
    for (outcome, expected) in [("not-run", UNKNOWN), ("completed", "201 paid, replayed")] {
        let retry = world.send(post("k"));
        world.lookup_answers(outcome, "paid");
        assert_eq!(world.seen_by(retry), expected);
    }
}

#[test]
fn not_run_is_not_believed_of_a_run_that_was_made_with_no_lookup() {
    let mut world = world(json!(null));
    world.reconfigure_other_proxy(json!({"send_ids": true}));
    world.serve(post("k").via_other_proxy(), 504, "late");
    let retry = world.send(post("k"));
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(retry), UNKNOWN);
    assert!(world.has_logged("made with no lookup"));
}

#[test]
fn every_5xx_is_asked_about_and_only_after_a_500_is_not_run_believed_at_once() {
    for (status, runs_at_once) in [(500, true), (501, false), (503, false)] {
        let mut world = world(json!("60s"));
        world.serve(post("k"), status, "oops");
        let retry = world.send(post("k"));
        assert!(!world.is_sent(retry));
        world.lookup_answers("not-run", "");
        assert_eq!(world.is_sent(retry), runs_at_once, "{status}");
    }
}

#[test]
fn a_500_that_may_be_the_origins_own_waits_like_any_other_status() {
    let mut world = world(json!("60s"));
    world.origin = Origin::LacksItsMapper;
    world.serve(post("k"), 500, "oops");
    let retry = world.send(post("k"));
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(retry), UNKNOWN);
}

#[test]
fn a_500_says_nothing_of_the_run_after_it() {
    let mut world = world(json!("60s"));
    world.serve(post("k"), 500, "oops");
    let second = world.send(post("k"));
    world.lookup_answers("not-run", "");
    world.origin_fails(second, "UC", 1);
    let third = world.send(post("k"));
    world.lookup_answers("not-run", "");
    assert_eq!(world.seen_by(third), UNKNOWN);
}
