//! Unless its caller is named, a record answers only the credentials that made it.

use crate::harness::*;

const MISMATCH: &str = "422 caller-mismatch";

fn of_tenant(tenant: &str) -> Request {
    post("order-17").with("x-tenant-id", tenant)
}

#[test]
fn another_tenant_gets_neither_the_response_nor_its_summary() {
    for (size, own) in [
        (4, "201 xxxx, replayed"),
        (2 * KIB, "410 response-not-kept"),
    ] {
        let mut world = World::inline(json!({"max_response_size": KIB}));
        world.serve(of_tenant("a"), 201, bytes(size));
        assert_eq!(world.ask(of_tenant("b")), MISMATCH);
        assert_eq!(world.ask(post("order-17")), MISMATCH);
        assert_eq!(world.ask(of_tenant("a")), own);
    }
}

#[test]
fn a_waiter_of_another_tenant_shares_no_lookups_answer() {
    let lookup = json!({"cluster": "service", "path": "/outcomes/{run}"});
    let mut world = World::inline(json!({"lookup": lookup, "on_concurrent": "wait"}));
    world.serve(of_tenant("a"), 504, "late");
    let [own, other] = ["a", "b"].map(|tenant| world.send(of_tenant(tenant)));
    world.lookup_answers("completed", "paid");
    assert_eq!(world.seen_by(own), "201 paid, replayed");
    assert_eq!(world.seen_by(other), MISMATCH);
}

#[test]
fn a_named_callers_other_credentials_may_change() {
    let mut world = World::inline(json!({"caller": [{"header": "x-tenant-id"}]}));
    world.serve(of_tenant("a").by("old token"), 201, "paid");
    let retry = of_tenant("a").by("new token");
    assert_eq!(world.ask(retry), "201 paid, replayed");
}
