//! The release's configs with `redis_proxy` or Webdis, and the command that rewires them.

use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::fleet::operation;
use crate::support::{Config, Redis, Upstream, released_file, repo_path, succeed};

const COMMAND: &str = "idemctl add --update --redis HOST:PORT";

fn released(path: &str) -> String {
    std::fs::read_to_string(released_file(path)).unwrap()
}

fn update(config: &str, options: &str) -> Output {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    let mut add = Command::new(env!("CARGO_BIN_EXE_idemctl"));
    add.args(["add", "--update"]).args(options.split(' '));
    add.arg(file.path()).output().unwrap()
}

fn updated(config: &str, options: &str) -> String {
    let output = update(config, options);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The release stores a record. The built module refuses its config, and replays it once rewired.
async fn assert_rewires(config: &str, options: &str, redis: &Redis) {
    let upstream = Upstream::start();
    let deploy = |text: &str| {
        let config = Config::from_yaml(text).wasm().upstream(upstream.port);
        let config = config.redis(&redis.ports()).patient().own_process();
        config.process_env("IDEMPOTENCY_REDIS_PASSWORD", "secret")
    };
    let old = deploy(config).released_module().start().await;
    let (path, request) = operation("");
    // Envoy may not have read a cluster's slots yet.
    let served = async || Some(old.send(&request).await).filter(|first| first.status != 503);
    let first = crate::support::eventually("the release to serve", served).await;

    let log = deploy(config).try_start().await.err().expect("a refusal");
    assert!(log.contains(COMMAND), "{log}");

    let new = deploy(&updated(config, options)).start().await;
    new.send(&request)
        .await
        .assert_replay_of(first.assert_fresh(201));
    assert_eq!(upstream.runs(&path), 1);
    new.send(&operation("").1).await.assert_fresh(201);
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_released_config_is_refused_and_replays_its_records_once_rewired() {
    let redis = Redis::single().start().await;
    assert_rewires(
        &released("envoy/redis.yaml"),
        "--redis 127.0.0.1:6379",
        &redis,
    )
    .await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn the_released_config_for_a_cluster_is_rewired_too() {
    let (redis, config) = (
        Redis::cluster().start().await,
        released("envoy/redis-cluster.yaml"),
    );
    assert_rewires(&config, "--redis 127.0.0.1:7000 --redis-cluster", &redis).await;
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn an_unsharded_redis_with_a_password_keeps_its_namespace() {
    let redis = Redis::single().password("secret").start().await;
    let store = json!({"redis": {"cluster": "idempotency_store", "unsharded": true}});
    let login = Config::from_release("envoy/stores/redis-password.yaml").bootstrap[0].take();
    let config = Config::from_release("envoy/redis.yaml")
        .settings(json!({"store": store, "namespace": "shop"}))
        .edit_cluster("redis", |cluster| *cluster = login);
    let options = "--redis 127.0.0.1:6379 --password-env IDEMPOTENCY_REDIS_PASSWORD";
    assert_rewires(&config.bootstrap.to_string(), options, &redis).await;
    assert!(redis.keys().iter().all(|key| key.starts_with("shop:")));
}

#[test]
#[ignore = "make test-upgrade"]
fn rewiring_keeps_the_users_lines_and_module_and_removes_the_old_cluster() {
    let config =
        released("envoy/redis.yaml").replace("dist/idempotency.wasm", "/opt/idempotency.wasm");
    let result = updated(&config, "--sentinel redis:26379 --primary records --tls");
    let (before_settings, rest) = config.split_once("                  value: |").unwrap();
    let origin = &rest[rest
        .find("          - name: envoy.filters.http.router")
        .unwrap()..rest.find("  # Wasm can only").unwrap()];
    assert!(result.starts_with(before_settings), "{result}");
    // The origin gains a mark and a filter, and loses no line.
    let mut lines = result.lines();
    for line in origin.lines() {
        assert!(lines.any(|kept| kept == line), "{line} is not in {result}");
    }
    assert!(
        !result.contains("dist/") && !result.contains("RedisProxy"),
        "{result}"
    );
    assert!(!result.contains("name: redis\n"), "{result}");
}

#[test]
#[ignore = "make test-upgrade"]
fn options_that_would_not_find_the_records_are_refused() {
    let with_cluster = |file: &str| {
        let cluster =
            Config::from_release(&format!("envoy/stores/{file}.yaml")).bootstrap[0].take();
        Config::from_release("envoy/redis.yaml").edit_cluster("redis", |old| *old = cluster)
    };
    let renaming =
        Config::from_release("envoy/redis.yaml").edit_listener("idempotency_store", |listener| {
            let proxy = &mut listener["filter_chains"][0]["filters"][1]["typed_config"];
            proxy["prefix_routes"]["catch_all_route"]["key_formatter"] = "prod:%KEY%".into();
        });
    for (config, cause) in [
        (
            Config::from_release("envoy/redis-cluster.yaml"),
            "--redis-cluster",
        ),
        (with_cluster("redis-password"), "--password-env"),
        (with_cluster("redis-acl-user"), "--username"),
        (with_cluster("redis-tls"), "--tls"),
        (renaming, "renames keys"),
    ] {
        let output = update(&config.bootstrap.to_string(), "--redis 127.0.0.1:6379");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(cause), "{message}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    }
}

#[tokio::test]
#[ignore = "make test-upgrade"]
async fn a_config_with_webdis_finds_the_records_in_its_redis() {
    let (upstream, redis) = (Upstream::start(), Redis::single().start().await);
    let protection = json!({"mode": "encrypt", "keys": [{"id": "a", "env": "RECORD_KEY"}]});
    let shop = |path| {
        let config = Config::from_release(path)
            .wasm()
            .patient()
            .env("RECORD_KEY", &"a1".repeat(32));
        config.settings(json!({"namespace": "shop", "protection": protection}))
    };
    let deploy = |config: Config| config.upstream(upstream.port).redis(&redis.ports());
    // Webdis passed on the commands that redis_proxy does, so the records are the same.
    let old = deploy(shop("envoy/redis.yaml"))
        .released_module()
        .start()
        .await;
    let (_, request) = operation("");
    let first = old.send(&request).await;

    let store = json!({"webdis": {"cluster": "webdis", "basic_auth_env": "AUTH"}});
    let mut config = shop("envoy/envoy.yaml")
        .cluster("webdis", 7379)
        .settings(json!({"store": store}));
    let result = updated(&config.bootstrap.to_string(), "--redis 127.0.0.1:6379");
    assert!(!result.contains("webdis"), "{result}");
    config.bootstrap = result.parse().unwrap();
    let retry = deploy(config).start().await.send(&request).await;
    retry.assert_replay_of(first.assert_fresh(201));
}

#[test]
#[ignore = "make test-upgrade"]
fn the_released_manifest_with_webdis_gets_the_tunnel_and_keeps_its_records() {
    let workload =
        std::fs::read_to_string(repo_path("tests/planes/resources/sidecar.yaml")).unwrap();
    let input = format!("{workload}---\n{}", released("envoy/istio/webdis.yaml"));
    let result = updated(
        &input,
        "--redis redis:6379 --module oci://registry.test/idempotency:1 --json",
    );
    assert!(
        result.contains("seed.invalid:1") && !result.contains("webdis"),
        "{result}"
    );
    let list: Value = result.parse().unwrap();
    let mut items = list["items"].as_array().unwrap().iter();
    let filter = items
        .find(|item| item["metadata"]["name"] == "idempotency")
        .unwrap();
    let settings = &filter["spec"]["pluginConfig"];
    assert_eq!(settings["namespace"], "idempotency-orders");
    assert!(settings["caller"].is_null());
}

#[test]
#[ignore = "make test-upgrade"]
fn a_manifest_with_redis_proxy_gets_the_tunnel_and_keeps_its_records() {
    let mut show = Command::new("git");
    show.current_dir(repo_path(""));
    let manifest = succeed(show.args(["show", "d8c806c:envoy/istio/sidecar.yaml"]));
    let workload = std::fs::read(repo_path("tests/planes/resources/sidecar.yaml")).unwrap();
    let input = String::from_utf8([workload, b"---\n".into(), manifest].concat()).unwrap();
    assert!(input.contains("RedisProxy"));

    let options = "--redis redis.redis.svc.cluster.local:6379 --module oci://idempotency";
    assert_eq!(update(&input, options).status.code(), Some(1));
    let login = "--username idempotency --password-env IDEMPOTENCY_REDIS_PASSWORD";
    let result = updated(&input, &format!("{options} {login}"));
    assert!(!result.contains("RedisProxy"), "{result}");
    for kept in [
        "seed.invalid:1",
        "namespace: idempotency-orders\n",
        "mode: encrypt",
    ] {
        assert!(result.contains(kept), "{kept} is not in {result}");
    }
}
