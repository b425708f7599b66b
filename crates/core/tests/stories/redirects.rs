//! A client follows a stored 307 or 308 with the same key and body.

use crate::harness::*;

const REUSED: &str = "422 key-reused";

#[test]
fn each_request_of_a_chain_runs_once_and_is_replayed() {
    for key in ["k", UUID] {
        for mut world in [World::detached(json!({})), World::inline(json!({}))] {
            world.redirect(post(key), "/v2/pay");
            world.redirect(post(key).to("/v2/pay"), "pay/");
            world.serve(post(key).to("/v2/pay/"), 201, "paid");
            for (path, replay) in [
                ("/payments", "308 /v2/pay, replayed"),
                ("/v2/pay", "308 pay/, replayed"),
                ("/v2/pay/", "201 paid, replayed"),
            ] {
                assert_eq!(world.ask(post(key).to(path).via_other_proxy()), replay);
            }
            assert_eq!(world.runs(), 3);
        }
    }
}

#[test]
fn a_redirect_to_https_on_the_same_path_is_followed() {
    for key in ["k", UUID] {
        let over = |scheme| post(key).with("x-forwarded-proto", scheme);
        let mut world = World::inline(json!({}));
        world.redirect(over("http"), "https://shop/payments");
        world.serve(over("https"), 201, "paid");
        let redirect = "308 https://shop/payments, replayed";
        assert_eq!(world.ask(over("http")), redirect);
        assert_eq!(world.ask(over("https")), "201 paid, replayed");
    }
}

#[test]
fn another_body_or_another_path_is_still_a_reused_key() {
    let mut world = World::inline(json!({}));
    world.redirect(post("k"), "/payments/");
    let followed = || post("k").to("/payments/");
    assert_eq!(world.ask(followed().body("pay 20")), REUSED);
    assert_eq!(world.ask(post("k").to("/refunds")), REUSED);
    world.serve(followed(), 201, "paid");
    assert_eq!(world.ask(followed().body("pay 20")), REUSED);
    assert_eq!(world.ask(post("k").to("/refunds")), REUSED);
}

#[test]
fn a_new_token_runs_the_followed_request_only_if_its_key_was_freed() {
    for (status, runs) in [(201, false), (401, true)] {
        let mut world = World::inline(json!({}));
        world.redirect(post(UUID), "/payments/");
        world.serve(post(UUID).to("/payments/"), status, "");
        let retry = post(UUID).to("/payments/").by("new token");
        assert_eq!(world.lets_through(retry), runs);
    }
}

#[test]
fn a_redirect_lasts_as_long_as_the_record_that_is_found_through_it() {
    let mut world = World::inline(json!({"ttl": "10s"}));
    world.redirect(post("k"), "/payments/");
    world.wait(9 * SECOND);
    world.serve(post("k").to("/payments/"), 201, "paid");
    world.wait(9 * SECOND);
    assert_eq!(world.ask(post("k").to("/payments/")), "201 paid, replayed");
}

#[test]
fn a_chain_has_an_end() {
    let mut world = World::inline(json!({}));
    for hop in 0..6 {
        world.redirect(post("k").to(&format!("/{hop}")), &format!("/{}", hop + 1));
    }
    assert_eq!(world.ask(post("k").to("/6")), REUSED);
}
