//! One random key is one operation, whatever credentials its retries have.

use crate::harness::*;

const MISMATCH: &str = "422 caller-mismatch";

fn with_token(token: &str) -> Request {
    post(UUID).by(token)
}

#[test]
fn a_fresh_key_costs_no_extra_round_trip() {
    let mut world = World::detached(json!({}));
    assert!(world.lets_through(post(UUID)));
    assert_eq!((world.redis.keys(), &world.redis.calls[..]), (2, &[2][..]));
}

#[test]
fn nothing_is_reserved_where_no_retry_could_get_another_record() {
    let one_list = json!({"caller": [{"header": "authorization"}], "require_caller": true});
    for (settings, key, entries) in [
        (one_list, UUID, 1),
        (json!({"caller": []}), UUID, 1),
        (
            json!({"key_scope": "global", "key_format": "uuid"}),
            UUID,
            1,
        ),
        (json!({}), "order-17", 1),
        (json!({"caller": [{"header": "authorization"}]}), UUID, 2),
    ] {
        let mut world = World::inline(settings.clone());
        world.serve(post(key), 201, "paid");
        assert_eq!(world.redis.keys(), entries, "{settings} {key}");
    }
}

#[test]
fn of_twenty_tokens_at_once_one_runs() {
    let mut world = World::detached(json!({}));
    let clients = world.send_at_once((0..20).map(|token| with_token(&token.to_string())));
    assert_eq!(
        (world.runs(), world.how_many_see(&clients, MISMATCH)),
        (1, 19)
    );
    world.service_answers(clients[0], 201, "paid");
    assert_eq!(world.ask(with_token("1").via_other_proxy()), MISMATCH);
    assert_eq!(world.ask(with_token("0")), "201 paid, replayed");
}

#[test]
fn a_new_token_runs_after_a_401_and_then_the_old_one_does_not() {
    let mut world = World::inline(json!({}));
    world.serve(with_token("old"), 401, "expired");
    assert_eq!(world.serve(with_token("new"), 201, "paid"), "201 paid");
    assert_eq!(world.ask(with_token("old")), MISMATCH);
    assert_eq!(world.ask(with_token("new")), "201 paid, replayed");
}

#[test]
fn callers_that_are_known_to_differ_each_get_their_run() {
    let mut world = World::inline(json!({}));
    for subject in ["ann", "bob", "cat"] {
        world.serve(post(UUID).verified_as(subject), 201, subject);
    }
    assert_eq!(
        world.ask(post(UUID).verified_as("ann")),
        "201 ann, replayed"
    );
    assert_eq!(world.ask(with_token("unverified")), MISMATCH);
}

#[test]
fn a_claim_that_lands_after_its_reservation_was_taken_over_does_not_run() {
    let mut world = World::inline(json!({}));
    world.redis_is(HoldingOneClaim);
    let late = world.send(with_token("old"));
    assert_eq!(world.redis.keys(), 1);
    assert!(world.lets_through(with_token("new").via_other_proxy()));
    world.redis_is(Up);
    assert_eq!((world.runs(), world.seen_by(late)), (1, MISMATCH.into()));
}

#[test]
fn a_claim_that_outlasts_the_marker_does_not_run_either() {
    let mut world = World::inline(json!({"ttl": "1s", "store_timeout": "5s"}));
    world.redis_is(HoldingOneClaim);
    let late = world.send(with_token("old"));
    assert!(world.lets_through(with_token("new").via_other_proxy()));
    world.wait(2 * SECOND);
    world.redis_is(Up);
    assert_eq!((world.runs(), world.seen_by(late)), (1, MISMATCH.into()));
}

#[test]
fn the_reservation_is_renewed_during_a_long_run() {
    let mut world = World::inline(json!({"ttl": "5s", "lease": "3s"}));
    let first = world.send(with_token("old"));
    world.wait(20 * SECOND);
    world.service_answers(first, 201, "paid");
    world.wait(4900);
    assert_eq!(world.ask(with_token("new")), MISMATCH);
    world.wait(200);
    assert!(world.lets_through(with_token("new")));
}

#[test]
fn observe_mode_counts_the_mismatch_and_lets_the_request_go() {
    let mut world = World::inline(json!({"mode": "observe"}));
    world.serve(with_token("old"), 201, "paid");
    assert_eq!(world.serve(with_token("new"), 201, "again"), "201 again");
    assert_eq!(world.counted("observed caller-mismatch"), 1);
}

#[test]
fn a_new_token_does_not_run_if_its_date_passes_while_it_is_reserving() {
    let settings = json!({"ttl": "10s", "first_sent_header": "first-sent"});
    let dated = |token| with_token(token).with("first-sent", "Thu, 01 Jan 1970 00:00:00 GMT");
    let mut world = World::inline(settings);
    world.serve(dated("old"), 201, "paid");
    world.wait(9950);
    world.redis_is(StallingAfterOneCall);
    let retry = world.send(dated("new"));
    world.wait(100);
    world.redis_is(Up);
    assert_eq!(world.runs(), 1);
    assert!(world.seen_by(retry).ends_with("request-expired"));
}
