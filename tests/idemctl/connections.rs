//! Passwords and TLS, on one server and on a cluster.

use std::process::Command;

use crate::support::{Process, Redis, free_port};
use crate::tool::{PLAIN, certificates, idemctl};

const PASSWORD: &str = "s3cret-word";

#[tokio::test]
async fn a_password_reaches_every_shard() {
    let redis = Redis::cluster().password(PASSWORD).start().await;
    for digit in 0..10 {
        let key = format!("idempotency:{}", digit.to_string().repeat(64));
        redis.command::<()>(&["SET", &key, "junk", "PX", "600000"]);
    }
    assert!(redis.nodes.iter().all(|node| !node.keys().is_empty()));
    let run = |line: &str| idemctl(line).env("IDEMCTL_REDIS", &redis.url());
    assert!(!run("doctor").ok().out.contains(PASSWORD));
    let listed = run("list").json();
    assert_eq!(listed.as_array().unwrap().len(), 10);
    for record in listed.as_array().unwrap() {
        run("release --yes")
            .args(&[record["record"].as_str().unwrap()])
            .ok();
    }

    // A list that lacks a shard must not pass for a whole one.
    redis.nodes[2].process.kill();
    run("list").fails(4, &redis.nodes[2].port.to_string());
}

#[tokio::test]
async fn no_failure_prints_the_password() {
    let redis = Redis::single().password("another").start().await;
    let (port, closed) = (redis.nodes[0].port, free_port());
    let url = format!("redis://:{PASSWORD}@127.0.0.1:{port}");
    for (line, code) in [
        (format!("list --redis {url}"), 4),
        (format!("list --redis 127.0.0.1:{port}"), 4),
        (
            format!("doctor --redis redis://:{PASSWORD}@127.0.0.1:{closed}"),
            4,
        ),
        (
            format!("list --redis redis://:{PASSWORD}@127.0.0.1:port"),
            2,
        ),
        (
            format!("list --redis http://:{PASSWORD}@127.0.0.1:{port}"),
            2,
        ),
        (
            format!("list --redis redis://127.0.0.1:{closed}#{PASSWORD}@127.0.0.1"),
            2,
        ),
        (format!("doctor {url}"), 2),
        (format!("inspect {url}"), 2),
        (format!("add {PLAIN} --redis={url}"), 2),
        ("list --help".into(), 0),
    ] {
        let ran = idemctl(&line).env("IDEMCTL_REDIS", &url).run();
        assert_eq!(ran.code, code, "{line}: {}", ran.err);
        assert!(
            !(ran.out + &ran.err).contains(PASSWORD),
            "{line}: {}",
            ran.err
        );
    }
}

#[tokio::test]
async fn tls_checks_the_server_and_presents_a_client_certificate() {
    let certificates = certificates();
    let dir = certificates.path().display();
    let identity = format!("--tls-cert {dir}/leaf.pem --tls-key {dir}/leaf.key");
    for cluster in ["no", "yes"] {
        let (port, plain_port, bus_port) = (free_port(), free_port(), free_port());
        let options = format!(
            "--bind 127.0.0.1 --port {plain_port} --tls-port {port} --tls-cert-file leaf.pem \
             --tls-key-file leaf.key --tls-ca-cert-file ca.pem --tls-cluster yes \
             --cluster-enabled {cluster} --cluster-port {bus_port}"
        );
        let mut command = Command::new(Redis::binary());
        command
            .current_dir(&certificates)
            .args(options.split_whitespace());
        let server = Process::spawn(command);
        server.wait_for_port(plain_port).await.unwrap();
        let client = redis::Client::open(("127.0.0.1", plain_port)).unwrap();
        let mut admin = client.get_connection().unwrap();
        if cluster == "yes" {
            redis::cmd("CLUSTER")
                .arg(&["ADDSLOTSRANGE", "0", "16383"])
                .exec(&mut admin)
                .unwrap();
        }
        let id = "a".repeat(64);
        let mut set = redis::cmd("SET");
        set.arg(format!("idempotency:{id}"))
            .arg(&["junk", "PX", "600000"]);
        crate::support::wait_until("Redis to take writes", || set.exec(&mut admin).is_ok()).await;

        let url = format!("--redis rediss://127.0.0.1:{port}");
        let trusted = format!("{url} --tls-ca {dir}/ca.pem");
        idemctl(&format!("doctor {trusted} {identity}")).ok();
        assert_eq!(
            idemctl(&format!("list {trusted} {identity}")).json()[0]["record"],
            id
        );
        idemctl(&format!("release {id} --yes {trusted} {identity}")).ok();
        idemctl(&format!("list {url} {identity}")).fails(4, "certificate");
        idemctl(&format!("list {trusted}")).fails(4, &port.to_string());
        idemctl(&format!("list --redis 127.0.0.1:{port} {identity}")).fails(2, "rediss://");
    }
}

#[support::tag(slow)]
#[tokio::test]
async fn a_cluster_that_freezes_ends_the_command() {
    let redis = Redis::cluster().start().await;
    let id = "a".repeat(64);
    redis.command::<()>(&["SET", &format!("idempotency:{id}"), "junk", "PX", "600000"]);
    let release = idemctl(&format!("release {id} --redis {}", redis.url()));
    let ran = release.agree_after(|| {
        // By then it must ask again which shard has the key.
        std::thread::sleep(std::time::Duration::from_millis(4500));
        redis.nodes.iter().for_each(|node| node.process.pause());
    });
    assert_eq!(ran.code, 4, "{}", ran.err);
}
