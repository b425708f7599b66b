//! Which listeners `idemctl add` lets share their records.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::add_settings::add_with;
use crate::support::{Config, Redis, Reply, Request, Upstream, replace_file};
use crate::tool::{PLAIN, TempFile, idemctl};

/// A listener for each name, with a route to each of its clusters. `orders` is on port 8080, and
/// `billing` on 8081.
fn listeners(routes: &[(&str, &[&str])]) -> Config {
    let config = Config::shipped(PLAIN)
        .cluster("orders", 8080)
        .cluster("billing", 8081);
    config.edit(|root| {
        let all = &mut root["static_resources"]["listeners"];
        let plain = all[0].to_string();
        let listener = |(port, (name, clusters)): (u16, &(&str, &[&str]))| {
            let text = plain
                .replace("public", name)
                .replace("10000", &port.to_string());
            let mut listener: Value = text.parse().unwrap();
            let route = |cluster| json!({"match": {"prefix": "/"}, "route": {"cluster": cluster}});
            manager(&mut listener)["route_config"]["virtual_hosts"][0]["routes"] =
                clusters.iter().map(route).collect();
            listener
        };
        *all = (10000..).zip(routes).map(listener).collect();
    })
}

fn manager(listener: &mut Value) -> &mut Value {
    &mut listener["filter_chains"][0]["filters"][0]["typed_config"]
}

/// `web` and `app` share a service, and `pay` has another.
fn two_services() -> Config {
    listeners(&[
        ("web", &["orders"]),
        ("pay", &["billing"]),
        ("app", &["orders"]),
    ])
}

fn text(config: &Config) -> String {
    config.bootstrap.to_string()
}

fn add(options: &str, input: &str) -> String {
    idemctl(&format!("add - {options}")).input(input).ok().out
}

/// Of each filter, in the order of their listeners.
fn namespaces(config: &str) -> Vec<String> {
    let mut all = Vec::new();
    Config::from_yaml(config).edit_plugin(|plugin| {
        let settings = [&plugin["configuration"], &plugin["filter_config"]];
        let settings = settings.iter().find_map(|any| any["value"].as_str());
        let settings: Value = settings.unwrap().parse().unwrap();
        all.push(settings["namespace"].as_str().unwrap_or("default").into());
    });
    all
}

const APART: [&str; 3] = ["idempotency-app", "idempotency-pay", "idempotency-app"];

async fn assert_each_service_gives_its_own_response(module: &str) {
    let redis = Redis::single().start().await;
    for store in [
        "--memory".into(),
        format!("--redis 127.0.0.1:{}", redis.ports()[0]),
    ] {
        let (orders, billing) = (Upstream::start(), Upstream::start());
        orders.on("/pay", Reply::status(201).body("order"));
        billing.on("/pay", Reply::status(201).body("invoice"));
        let added = add(&format!("{store} {module}"), &text(&two_services()));
        let config = Config::from_yaml(&added).patient().upstream(orders.port);
        let envoy = config.replace_port(8081, billing.port).start().await;

        let request = Request::post("/pay").key("k").body("{}");
        let send = async |listener| request.send(envoy.port_of(listener)).await;
        let (order, invoice) = (send("web").await, send("pay").await);
        assert_eq!(order.assert_fresh(201).text(), "order");
        assert_eq!(invoice.assert_fresh(201).text(), "invoice");
        send("app").await.assert_replay_of(&order);
        send("pay").await.assert_replay_of(&invoice);
        assert_eq!((orders.total(), billing.total()), (1, 1));
    }
}

#[tokio::test]
async fn one_key_gets_each_services_own_response() {
    assert_each_service_gives_its_own_response("").await;
}

#[tokio::test]
#[ignore = "make test-native"]
async fn one_key_gets_each_services_own_response_on_the_native_module() {
    assert_each_service_gives_its_own_response("--native").await;
}

#[test]
fn the_choice_depends_on_no_order() {
    let input = text(&two_services());
    assert_eq!(namespaces(&add("--memory", &input)), APART);
    let swapped = listeners(&[
        ("app", &["orders"]),
        ("pay", &["billing"]),
        ("web", &["orders"]),
    ]);
    assert_eq!(namespaces(&add("--memory", &text(&swapped))), APART);
    for order in [["web", "pay", "app"], ["pay", "app", "web"]] {
        let one_more = |text: String, name| add(&format!("--redis a:1 --listener {name}"), &text);
        assert_eq!(
            namespaces(&order.into_iter().fold(input.clone(), one_more)),
            APART
        );
    }
    let alike = listeners(&[("a.b", &["orders"]), ("a-b", &["billing"])]);
    let chosen = namespaces(&add("--memory", &text(&alike)));
    assert_ne!(chosen[0], chosen[1]);
}

#[test]
fn listeners_that_may_reach_one_service_keep_the_default() {
    let with_link = |cluster| {
        listeners(&[
            ("web", &["orders"]),
            ("pay", &["billing"]),
            ("link", cluster),
        ])
    };
    let unseen = with_link(&["service"]).edit_listener("link", |listener| {
        manager(listener)
            .as_object_mut()
            .unwrap()
            .remove("route_config");
        manager(listener)["rds"] = json!({"route_config_name": "r", "config_source": {"ads": {}}});
    });
    let aggregate = with_link(&["service"]).edit_cluster("service", |cluster| {
        cluster["cluster_type"]["typed_config"]["clusters"] = json!(["orders", "billing"]);
    });
    for config in [with_link(&["orders", "billing"]), unseen, aggregate] {
        assert_eq!(namespaces(&add("--memory", &text(&config))), ["default"; 3]);
    }
}

#[test]
fn a_namespace_that_is_given_or_there_is_kept() {
    let input = text(&two_services());
    let shared = add_with("--memory", json!({"namespace": "shop"}), &input);
    assert_eq!(namespaces(&shared.out), ["shop"; 3]);
    assert!(
        shared.err.contains("warning[namespace-shared]"),
        "{}",
        shared.err
    );
    assert_eq!(
        namespaces(&add("--update --redis a:1", &shared.out)),
        ["shop"; 3]
    );

    let first = add_with(
        "--memory --listener web",
        json!({"namespace": "shop"}),
        &input,
    );
    let rest = add("--memory", &first.out);
    assert_eq!(namespaces(&rest), ["shop", "idempotency-pay", "shop"]);
    let updated = add_with("--update", json!({"ttl": "1h"}), &rest);
    assert_eq!(namespaces(&updated.out), namespaces(&rest));
    let renaming = TempFile::new(".json", r#"{"namespace": "other"}"#);
    let update = idemctl(&format!("add - --update --config {renaming}"));
    assert_eq!(update.input(rest).fails(1, "never changes one").out, "");
}

#[test]
fn a_listener_between_two_namespaces_must_choose() {
    let config = listeners(&[
        ("web", &["orders"]),
        ("pay", &["billing"]),
        ("link", &["orders", "billing"]),
    ]);
    let apart = ["web", "pay"].iter().fold(text(&config), |text, name| {
        add_with(
            &format!("--memory --listener {name}"),
            json!({"namespace": name}),
            &text,
        )
        .out
    });
    idemctl("add - --memory")
        .input(apart)
        .fails(1, "different namespaces (pay, web)");
}

#[test]
fn a_static_listener_agrees_with_the_file_of_listeners() {
    let (folder, mut root) = (TempDir::new().unwrap(), two_services().bootstrap);
    let mut app = root["static_resources"]["listeners"]
        .as_array_mut()
        .unwrap()
        .remove(2);
    app["@type"] = "type.googleapis.com/envoy.config.listener.v3.Listener".into();
    let file = json!({"resources": [app]});
    let path = replace_file(folder.path(), "lds.json", &file);
    root["dynamic_resources"]["lds_config"]["path_config_source"]["path"] = json!(path);
    assert_eq!(namespaces(&add("--memory", &file.to_string())), ["default"]);
    assert_eq!(
        namespaces(&add("--memory", &root.to_string())),
        ["default", "idempotency-pay"]
    );
}

#[test]
fn two_clusters_with_one_endpoint_are_one_service() {
    let routes: [(&str, &[&str]); 3] = [
        ("web", &["orders"]),
        ("pay", &["billing"]),
        ("app", &["secure"]),
    ];
    let added = add(
        "--memory",
        &text(&listeners(&routes).cluster("secure", 8080)),
    );
    assert_eq!(namespaces(&added), APART);
    assert_eq!(crate::check::findings_in(&added), [""; 0]);
}
