//! A request is sent again only if it cannot have arrived.

use crate::harness::*;

#[test]
fn a_request_that_found_no_connection_is_sent_again() {
    let mut world = World::detached(json!({}));
    let client = world.send(post("k"));
    world.connection_fails(client);
    world.connection_fails(client);
    assert_eq!(world.ask(post("k")), "409 in-progress");
    world.wait(10);
    world.service_answers(client, 201, "paid");
    assert_eq!(world.seen_by(client), "201 paid");
}

#[test]
fn the_resends_end_and_then_the_key_is_free() {
    let mut world = World::detached(json!({}));
    let client = world.send(post("k"));
    for _ in 0..8 {
        assert_eq!(world.seen_by(client), "nothing");
        world.connection_fails(client);
        world.wait(100);
    }
    assert_eq!(world.seen_by(client), "503");
    assert!(world.lets_through(post("k")));
}

#[test]
fn nothing_is_resent_once_the_lease_could_have_lapsed() {
    let mut world = World::detached(json!({"lease": "3s"}));
    let client = world.send(post("k"));
    world.connection_fails(client);
    world.connection_fails(client);
    world.freeze_proxy();
    world.wait(4 * SECOND);
    world.thaw_proxy();
    world.wait(10);
    assert_eq!(
        (world.runs(), world.seen_by(client)),
        (0, "503 overloaded".into())
    );
}

#[test]
fn a_reset_is_not_resent_whatever_the_route_would_do() {
    let mut world = World::detached(json!({}));
    let client = world.send(post("k"));
    world.origin_fails(client, "URX,UC", 1);
    assert_eq!(world.seen_by(client), "503");
    assert_eq!(world.ask(post("k")), "502 outcome-unknown");
}

#[test]
fn a_second_envoys_503_frees_the_key_only_if_it_made_no_connection() {
    for mut world in [World::detached(json!({})), World::inline(json!({}))] {
        for (key, reason, is_free) in [
            (1, "reset reason: connection termination", false),
            (2, "retried and the latest reset reason: overflow", false),
            (3, "reset reason: remote connection failure", true),
        ] {
            world.serve(post(key), 503, reason);
            assert_eq!(world.lets_through(post(key)), is_free, "{reason}");
        }
    }
}
