//! `idemctl check`: what keeps outcomes known, and lookups truthful.

use serde_json::{Value, json};

use crate::check::{assert_finds, shipped};
use crate::support::Config;

fn lookup() -> Value {
    json!({"lookup": {"cluster": "service", "path": "/outcomes/{run}"}})
}

#[test]
fn idle_connections_must_be_closed_before_common_servers_do() {
    const LATE: &[&str] = &["warning service-closes-idle"];
    for (timeout, expected) in [
        (json!("1.5s"), &[][..]),
        (json!("2s"), LATE),
        (json!("0s"), LATE),
        (Value::Null, LATE),
    ] {
        let config = shipped().edit_cluster("service", |cluster| {
            let options = cluster["typed_extension_protocol_options"].as_object_mut();
            let options = options.unwrap().values_mut().next().unwrap();
            options["common_http_protocol_options"]["idle_timeout"] = timeout;
        });
        assert_finds(config, expected);
    }
}

#[test]
fn a_route_that_skips_the_filter_must_not_pass_run_ids_or_lookups() {
    const SKIPS: &[&str] = &["warning route-skips-filter"];
    let mut route = Config::shipped("envoy/routes/skip-unkeyed.yaml").bootstrap[0].take();
    assert_finds(shipped().route(route.clone()), &[]);
    assert_finds(shipped().route(route.clone()).settings(lookup()), SKIPS);
    (route["match"]["headers"].as_array_mut().unwrap()).truncate(1);
    assert_finds(shipped().route(route), SKIPS);
}
