//! Redis fails, at each of the worst moments.

use crate::harness::*;

#[test]
fn with_no_store_nothing_runs() {
    let mut world = World::detached(json!({}));
    world.redis_is(Down);
    assert_eq!(world.ask(post("k")), "503 store-unavailable");
    assert!(world.has_logged("MISCONF"));
    assert_eq!((world.runs(), world.load().pending_writes), (0, 0));
    world.redis_is(Up);
    assert!(world.lets_through(post("k")));
}

#[test]
fn a_claim_whose_reply_is_lost_is_withdrawn() {
    let mut world = World::detached(json!({}));
    world.redis_is(LosingReplies);
    let client = world.send(post("k"));
    world.redis_is(Up);
    assert_eq!(world.ask(post("k").via_other_proxy()), "409 in-progress");
    world.wait(SECOND);
    assert_eq!(world.seen_by(client), "503 store-unavailable");
    assert_eq!(world.runs(), 0);
    assert!(world.lets_through(post("k").via_other_proxy()));
}

#[test]
fn a_claim_that_lands_after_its_withdrawal_strands_no_key() {
    let mut world = World::detached(json!({}));
    world.redis_is(Stalled);
    let client = world.send(post("k"));
    world.wait(SECOND);
    assert_eq!(world.seen_by(client), "503 store-unavailable");
    world.reverse_stalled_calls();
    world.redis_is(Up);
    assert_eq!(world.runs(), 0);
    assert!(world.lets_through(post("k")));
}

#[test]
fn a_withdrawal_leaves_anothers_record_alone() {
    let mut world = World::detached(json!({}));
    world.serve(post("k"), 201, "paid");
    world.redis_is(LosingReplies);
    let retry = world.send(post("k"));
    world.redis_is(Up);
    world.wait(SECOND);
    assert_eq!(world.seen_by(retry), "503 store-unavailable");
    assert_eq!(world.ask(post("k")), "201 paid, replayed");
}

#[test]
fn a_response_is_stored_when_the_store_comes_back() {
    let mut world = World::detached(json!({}));
    let client = world.send(post("k"));
    world.redis_is(Down);
    world.service_answers(client, 201, bytes(5000));
    assert_eq!(world.seen_by(client), "201 <5000 bytes>");
    world.wait(60 * SECOND);
    assert_eq!(world.load().pending_writes, 1);
    world.redis_is(Up);
    world.wait(SECOND);
    assert_eq!(world.ask(post("k")), "201 <5000 bytes>, replayed");
}

#[test]
fn a_response_that_the_store_refuses_for_its_size_is_not_kept() {
    let mut world = World::detached(json!({}));
    world.redis_is(RefusingOver(2000));
    assert_eq!(world.serve(post("k"), 201, bytes(5000)), "201 <5000 bytes>");
    assert!(world.load().bytes_held >= 5000);
    world.wait(2 * SECOND);
    assert_eq!(world.load().bytes_held, 0);
    assert_eq!(world.ask(post("k")), "410 response-not-kept");
    assert!(world.has_logged("lower max_response_size"));
}

#[test]
fn fail_open_runs_a_request_unprotected() {
    let open = || json!({"fail_open": true});
    for mut world in [World::detached(open()), World::inline(open())] {
        world.redis_is(Down);
        assert_eq!(world.serve(post("k"), 201, "paid"), "201 paid");
        assert_eq!((world.counted("failed-open"), world.redis.keys()), (1, 0));
    }
}

#[test]
fn fail_open_does_not_run_a_key_that_this_worker_is_running_or_has_yet_to_store() {
    let mut world = World::detached(json!({"fail_open": true}));
    let first = world.send(post("k"));
    world.redis_is(Down);
    assert_eq!(world.ask(post("k")), "503 store-unavailable");
    world.service_answers(first, 201, "paid");
    assert_eq!(world.ask(post("k")), "503 store-unavailable");
}

#[test]
fn fail_open_runs_one_of_the_copies_that_arrive_together() {
    let mut world = World::detached(json!({"fail_open": true}));
    world.redis_is(Down);
    let copies = world.send_at_once([post("k"), post("k"), post("k")]);
    assert_eq!(world.runs(), 1);
    assert_eq!(world.how_many_see(&copies, "503 store-unavailable"), 2);
}

#[test]
fn fail_open_does_not_run_a_waiter_that_joined_too_late_to_see_the_key_in_use() {
    let mut world = World::detached(json!({"fail_open": true, "on_concurrent": "wait"}));
    world.send(post("k").via_other_proxy());
    let (early, late) = (world.send(post("k")), world.send(post("k")));
    world.hang_up(early);
    world.redis_is(Down);
    world.wait(50);
    assert_eq!(world.seen_by(late), "503 store-unavailable");
    assert_eq!(world.runs(), 1);
}
