//! An Envoy with no control plane, whose config is in a ConfigMap.

use serde_json::{Value, json};

use super::{OPTIONS, add, kinds, named, resource, resources, with};
use crate::check::findings_in;
use crate::support::{Config, Request, Upstream, repo_path};
use crate::tool::PLAIN;

fn plain_envoy() -> [Value; 2] {
    let config = std::fs::read_to_string(repo_path(PLAIN)).unwrap();
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "edge-config", "namespace": "shop", "uid": "1"}, "data": {"envoy.yaml": config, "notes.txt": "admin: me"}});
    let containers = json!([
        {"name": "logs", "image": "logs"},
        {"name": "envoy", "image": "envoyproxy/envoy:distroless-v1.40.2", "volumeMounts": [{"name": "config", "mountPath": "/etc/envoy"}]},
    ]);
    let volumes = json!([{"name": "config", "configMap": {"name": "edge-config"}}]);
    let pod = json!({"metadata": {"labels": {"app": "edge"}}, "spec": {"containers": containers, "volumes": volumes}});
    [
        map,
        resource("Deployment", "edge", json!({"template": pod})),
    ]
}

#[tokio::test]
async fn a_plain_envoy_has_its_config_map_edited() {
    let input = with(&resources("sidecar"), &plain_envoy());
    let options = format!("{OPTIONS} --password-env PASSWORD");
    let added = add(&input, &options).json();
    assert_eq!(kinds(&added), ["ConfigMap", "Deployment"]);
    let pod = &named(&added, "edge")["spec"]["template"]["spec"];
    assert_eq!(
        pod["volumes"][1]["image"]["reference"],
        "registry.test/idempotency:1"
    );
    assert_eq!(
        pod["containers"][0],
        json!({"name": "logs", "image": "logs"})
    );
    assert_eq!(
        pod["containers"][1]["volumeMounts"][1]["mountPath"],
        "/etc/idempotency"
    );
    assert_eq!(pod["containers"][1]["env"][0]["name"], "PASSWORD");
    let data = &named(&added, "edge-config")["data"];
    let text = data["envoy.yaml"].as_str().unwrap();
    assert!(text.starts_with("# An Envoy") && text.contains("/etc/idempotency/plugin.wasm"));
    assert_eq!(data["notes.txt"], "admin: me");

    let once = add(&input, &options).ok();
    assert!(
        once.err
            .contains("Deployment shop/orders: not protected, since"),
        "{}",
        once.err
    );
    assert!(
        once.last_note()
            .starts_with("ConfigMap shop/edge-config, envoy.yaml, listener public: protects")
    );
    assert_eq!(findings_in(&once.out), [""; 0]);
    assert_eq!(
        findings_in(&once.out.replace("send_ids", "sent_ids")),
        ["error invalid-setting"]
    );
    let again = add(&once.out, &format!("{options} --config /pay=payments")).ok();
    assert!(
        again.err.contains("rollout restart deployment/edge") && again.out.contains("require_key")
    );
    let native = add(&input, &format!("{OPTIONS} --native")).ok().out;
    assert!(native.contains("/etc/idempotency/libidempotency.so"));

    let module = format!(
        "--memory --module file://{}",
        repo_path("dist/idempotency.wasm").display()
    );
    let added = add(&plain_envoy()[0].to_string(), &module).json();
    let upstream = Upstream::start();
    let config = Config::from_yaml(added["items"][0]["data"]["envoy.yaml"].as_str().unwrap());
    let (envoy, request) = (
        config.upstream(upstream.port).start().await,
        Request::post("/pay").key("k"),
    );
    let first = envoy.send(&request).await;
    envoy
        .send(&request)
        .await
        .assert_replay_of(first.assert_fresh(201));
}

#[test]
fn a_plain_envoy_whose_config_is_elsewhere_is_told_how() {
    let [mut map, deployment] = plain_envoy();
    add(&deployment.to_string(), OPTIONS).fails(2, "kubectl get configmap edge-config -n shop");
    for (config, code, advice) in [
        ("{{ template }", 1, "run add on that config's own file"),
        (
            "dynamic_resources: {lds_config: {path: /etc/envoy/lds.yaml}}",
            1,
            "give add that file",
        ),
    ] {
        map["data"]["envoy.yaml"] = config.into();
        let input = with(&map.to_string(), std::slice::from_ref(&deployment));
        assert_eq!(add(&input, OPTIONS).fails(code, advice).out, "");
    }
}
