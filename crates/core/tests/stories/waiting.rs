//! `on_concurrent: "wait"`.

use crate::harness::*;

fn patient_world() -> World {
    World::detached(json!({"on_concurrent": "wait", "max_wait": "5s"}))
}

#[test]
fn waiters_on_any_proxy_get_the_response_soon_after_it_is_stored() {
    let mut world = patient_world();
    let first = world.send(post("k"));
    let waiters = world.send_at_once([post("k"), post("k").via_other_proxy()]);
    world.wait(SECOND);
    assert_eq!(world.how_many_see(&waiters, "nothing"), 2);
    world.service_answers(first, 201, "paid");
    world.wait(50);
    assert_eq!(world.how_many_see(&waiters, "201 paid, replayed"), 2);
    assert_eq!(world.counted("waited"), 2);
}

#[test]
fn a_waiter_gives_up_after_max_wait() {
    let mut world = patient_world();
    world.send(post("k"));
    let waiter = world.send(post("k"));
    world.wait(5 * SECOND - 10);
    assert_eq!(world.seen_by(waiter), "nothing");
    world.wait(10);
    assert_eq!(world.seen_by(waiter), "409 in-progress");
}

#[test]
fn when_the_key_is_freed_one_waiter_runs_and_the_rest_wait_for_it() {
    let mut world = patient_world();
    let first = world.send(post("k"));
    let waiters = world.send_at_once([post("k"), post("k"), post("k")]);
    world.service_answers(first, 500, "oops");
    world.wait(SECOND);
    assert_eq!(world.runs(), 2);
    let heir = waiters
        .iter()
        .find(|waiter| world.is_sent(**waiter))
        .unwrap();
    world.service_answers(*heir, 201, "paid");
    world.wait(50);
    assert_eq!(world.how_many_see(&waiters, "201 paid, replayed"), 2);
}

#[test]
fn a_hundred_waiters_poll_no_more_than_one_would() {
    let mut world = patient_world();
    world.send(post("k"));
    world.send_at_once((0..100).map(|_| post("k")));
    world.wait(SECOND);
    world.redis.fetches = 0;
    world.wait(SECOND);
    assert_eq!(world.redis.fetches, 20);
}
