//! Callers named by headers, cookies and Envoy's properties.

use serde_json::json;

use crate::site::{Site, curl, output_of, under};
use crate::support::{Config, Reply, Request, Setup, Upstream, issue_certificate};

fn configure(config: Config) -> Config {
    let both = json!([{"header": "X-Tenant"}, {"cookie": "sid"}]);
    config.patient().settings(json!({"routes": [
        under("/cookie", json!({"caller": [{"cookie": "sid"}]})),
        under("/both", json!({"caller": both})),
        under("/required", json!({"caller": both, "require_caller": true})),
        under("/reordered", json!({"caller": [both[1], both[0]]})),
        under("/shared", json!({"caller": []})),
    ]}))
}

type Lines<'a> = &'a [(&'a str, &'a str)];

fn with(request: &Request, lines: Lines) -> Request {
    let add = |request: Request, line: &(&str, &str)| request.header(line.0, line.1);
    lines.iter().fold(request.clone(), add)
}

async fn same_caller(prefix: &str, first: Lines<'_>, second: Lines<'_>) -> bool {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, prefix);
    let (_, request) = site.operation();
    let (first, second) = (with(&request, first), with(&request, second));
    match site.after(&first, &second).await.as_str() {
        "replayed" => true,
        "ran" => false,
        problem => panic!("{problem}"),
    }
}

#[tokio::test]
async fn a_named_cookie_counts_and_its_neighbours_do_not() {
    let same = async |first, second| {
        same_caller("/cookie", &[("cookie", first)], &[("cookie", second)]).await
    };
    assert!(same("sid=a; theme=dark", "_ga=1;sid=a").await);
    assert!(!same("sid=a", "sid=b").await);
    assert!(!same("sid=YQ==", "sid=YQ=").await);
    assert!(!same("sid=a", "xsid=a; sid2=a; SID=a").await);
    assert!(!same("sid=a", "sid=a; sid=b").await);
    let split = [("cookie", "theme=dark"), ("cookie", "sid=a")];
    assert!(same_caller("/cookie", &[("cookie", "sid=a")], &split).await);
}

#[tokio::test]
async fn every_listed_source_counts_and_none_can_pose_as_another() {
    let user = |tenant, cookie| [("x-tenant", tenant), ("cookie", cookie)];
    assert!(same_caller("/both", &user("t", "sid=a"), &user("t", "sid=a")).await);
    assert!(!same_caller("/both", &user("t", "sid=a"), &user("u", "sid=a")).await);
    assert!(!same_caller("/both", &user("t", "sid=a"), &user("t", "sid=b")).await);
    assert!(!same_caller("/both", &user("ab", "sid=c"), &user("a", "sid=bc")).await);
    assert!(!same_caller("/both", &[("x-tenant", "a")], &[("cookie", "sid=a")]).await);
}

#[tokio::test]
async fn require_caller_needs_every_listed_source() {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, "/required");
    let (path, request) = site.operation();
    let incomplete: [Lines; 4] = [
        &[("authorization", "a")],
        &[("x-tenant", "t")],
        &[("x-tenant", "t"), ("cookie", "sid=")],
        &[("x-tenant", ""), ("cookie", "sid=a")],
    ];
    for lines in incomplete {
        let refused = site.send(&with(&request, lines)).await;
        refused.assert_problem(403, "caller-missing");
    }
    assert_eq!(stack.upstream.runs(&path), 0);
    let complete = with(&request, &[("x-tenant", "t"), ("cookie", "sid=a")]);
    assert_eq!(site.outcome(&complete).await, "ran");
    assert_eq!(site.outcome(&Request::post(&path)).await, "ran");
}

#[tokio::test]
async fn reordering_the_list_keeps_records_and_the_shared_space_is_not_the_anonymous_one() {
    let stack = Setup::REDIS.shared(configure).await;
    let site = Site::public(&stack, "");
    let user = [("x-tenant", "t"), ("cookie", "sid=a")];
    let to = |path, key| Request::post(path).key(key);
    let (first, retry) = (to("/both", "order"), to("/reordered", "order"));
    let found = site.after(&with(&first, &user), &with(&retry, &user)).await;
    assert_eq!(found, "422 key-reused");
    let apart = site.after(&to("/shared", "s"), &to("/", "s")).await;
    assert_eq!(apart, "ran");
}

#[support::tag(slow)]
#[tokio::test]
async fn a_caller_can_come_from_ext_authz_metadata() {
    let authority = Upstream::start();
    authority.handle(|seen| match seen.header("authorization") {
        Some("alice-1" | "alice-2") => Reply::status(200).header("x-user", "alice"),
        Some("bob") => Reply::status(200).header("x-user", "bob"),
        Some("nameless") => Reply::status(200),
        _ => Reply::status(401),
    });
    let ext_authz = json!({"name": "envoy.filters.http.ext_authz", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz",
        "http_service": {
            "server_uri": {"uri": "http://authority", "cluster": "authority", "timeout": "30s"},
            "authorization_response": {
                "dynamic_metadata_from_headers": {"patterns": [{"exact": "x-user"}]},
            },
        },
    }});
    let property = [
        "metadata",
        "filter_metadata",
        "envoy.filters.http.ext_authz",
        "x-user",
    ];
    let settings = json!({"caller": [{"property": property}], "require_caller": true});
    let edit = |config: Config| {
        let config = config.cluster("authority", authority.port);
        config.before_filter(ext_authz).settings(settings)
    };
    let stack = Setup::MEMORY.start(edit).await;
    let send = async |token| {
        let request = Request::post("/pay").key("k").header("x-user", "alice");
        stack.send(&request.header("authorization", token)).await
    };

    let first = send("alice-1").await;
    send("alice-2").await.assert_replay_of(&first);
    send("bob").await.assert_fresh(201);
    send("revoked").await.assert_fresh(401);
    send("nameless").await.assert_problem(403, "caller-missing");
    assert_eq!(stack.upstream.runs("/pay"), 2);
}

#[support::tag(slow)]
#[tokio::test]
async fn a_caller_can_be_the_mtls_peer_across_a_new_certificate() {
    let dir = tempfile::tempdir().unwrap();
    for (name, alt_name) in [
        ("ca", "DNS:ca.test"),
        ("server", "IP:127.0.0.1"),
        ("orders", "URI:spiffe://test/orders"),
        ("renewed", "URI:spiffe://test/orders"),
        ("billing", "URI:spiffe://test/billing"),
        ("nameless", "DNS:nameless.test"),
    ] {
        issue_certificate(dir.path(), name, alt_name);
    }
    let file = |name| json!({"filename": dir.path().join(name)});
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "require_client_certificate": true,
        "common_tls_context": {
            "tls_certificates": [{"certificate_chain": file("server.pem"), "private_key": file("server.key")}],
            "validation_context": {"trusted_ca": file("ca.pem")},
        },
    }});
    let property = ["connection", "uri_san_peer_certificate"];
    let settings = json!({"caller": [{"property": property}], "require_caller": true});
    let edit = |config: Config| {
        let config = config.settings(settings);
        config.edit_listener("public", |it| {
            it["filter_chains"][0]["transport_socket"] = tls;
        })
    };
    let stack = Setup::MEMORY.start(edit).await;
    let send = async |peer| {
        let identity = format!("--cacert ca.pem --cert {peer}.pem --key {peer}.key");
        let url = format!("https://127.0.0.1:{}/pay", stack.envoy.port);
        let request = ["-H", "Idempotency-Key: k", "-d", "{}", &url];
        let mut curl = curl();
        output_of(
            curl.current_dir(&dir)
                .args(identity.split(' '))
                .args(request),
        )
        .await
    };

    assert_eq!(send("orders").await, r#"{"run":1}"#);
    assert_eq!(send("renewed").await, r#"{"run":1}"#);
    assert_eq!(send("billing").await, r#"{"run":2}"#);
    assert!(send("nameless").await.contains("caller-missing"));
}
