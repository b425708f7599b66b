//! The same requests with and without a key, as the service, the client, the log and the tracer see
//! them, through what `idemctl add` prints.

use std::io::Read;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Config, Envoy, Gate, Reply, Request, Response, Seen, Upstream, eventually, noise, repo_path,
    succeed,
};
use crate::tool::{certificates, idemctl};

/// These differ between any two requests.
const OWN_TO_EACH: [&str; 7] = [
    "date",
    "traceparent",
    "x-b3-parentspanid",
    "x-b3-spanid",
    "x-b3-traceid",
    "x-envoy-upstream-service-time",
    "x-request-id",
];

fn zipkin() -> Value {
    json!({"name": "zipkin", "typed_config": {
        "@type": "type.googleapis.com/envoy.config.trace.v3.ZipkinConfig",
        "collector_cluster": "mirror",
        "collector_endpoint": "/spans",
        "collector_endpoint_version": "HTTP_JSON",
    }})
}

fn open_telemetry() -> Value {
    let uri = json!({"uri": "http://collector/spans", "cluster": "mirror", "timeout": "5s"});
    json!({"name": "otel", "typed_config": {
        "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
        "http_service": {"http_uri": uri},
        "service_name": "edge",
    }})
}

fn input(certificates: &TempDir, tracer: &Value) -> String {
    let text = std::fs::read_to_string(repo_path("tests/idemctl/configs/ordinary.yaml")).unwrap();
    let text = text.replace(": TRACER", &format!(": {tracer}"));
    text.replace("CERTS/", &format!("{}/", certificates.path().display()))
}

struct Shop {
    envoy: Envoy,
    service: Upstream,
    mirror: Upstream,
    _certificates: TempDir,
}

impl Shop {
    async fn start(options: &str, tracer: Value) -> Shop {
        let (service, mirror, certificates) =
            (Upstream::start(), Upstream::start(), certificates());
        let added = idemctl(&format!("add - --memory {options}"))
            .input(input(&certificates, &tracer))
            .ok();
        let config = Config::from_yaml(&added.out).upstream(service.port);
        Shop {
            envoy: config
                .replace_port(8081, mirror.port)
                .own_process()
                .start()
                .await,
            service,
            mirror,
            _certificates: certificates,
        }
    }

    async fn send_both_ways(&self, target: &str, body: Vec<u8>) -> [Response; 2] {
        let request = Request::post(target).header("x-debug", "1");
        let request = request.header("accept-encoding", "gzip").body(body);
        let plain = self
            .envoy
            .send(&request.clone().header("user-agent", "plain"))
            .await;
        let keyed = request.header("user-agent", "keyed").key(target);
        [plain, self.envoy.send(&keyed).await]
    }

    /// The lines of the request to `target` that had this `User-Agent`.
    async fn lines(&self, target: &str, agent: &str, count: usize) -> Vec<String> {
        let is_its = |line: &&str| line.contains(&format!(" {target} ")) && line.contains(agent);
        let lines = || {
            self.envoy
                .log()
                .lines()
                .filter(is_its)
                .map(Into::into)
                .collect::<Vec<_>>()
        };
        eventually("the log", async || {
            Some(lines()).filter(|found| found.len() >= count)
        })
        .await
    }
}

fn as_seen(mut seen: Seen) -> impl PartialEq + std::fmt::Debug {
    seen.remove_key_and_ids();
    for name in OWN_TO_EACH.into_iter().chain(["user-agent"]) {
        seen.headers.remove(name);
    }
    (seen.target, seen.headers, seen.body)
}

fn as_received(mut response: Response) -> impl PartialEq + std::fmt::Debug {
    OWN_TO_EACH
        .into_iter()
        .for_each(|name| _ = response.headers.remove(name));
    // Envoy closes a connection if it answers before it has read the request.
    response.headers.remove("connection");
    if response.body.is_empty() {
        // The compressor adds it only if it sees no length, and the origin has given one.
        response.headers.remove("vary");
    }
    let mut body = response.body.to_vec();
    if response.headers.contains_key("content-encoding") {
        body.clear();
        flate2::read::GzDecoder::new(&response.body[..])
            .read_to_end(&mut body)
            .unwrap();
    }
    (response.status, response.headers, body)
}

async fn compare(options: &str) {
    let (shop, never) = (Shop::start(options, zipkin()).await, Gate::default());
    let text = Reply::status(201)
        .header("content-type", "text/plain")
        .body("paid ".repeat(100));
    shop.service.handle(move |_| text.clone());
    shop.service.on("/hasty", Reply::status(201).wait(&never));
    shop.service
        .on("/endless", Reply::status(201).delay(Duration::from_secs(2)));
    for (target, path, size, status) in [
        ("/v1/pay?a=b", Some("/api/pay"), 2, 201),
        ("/split", Some("/split"), 2, 201),
        ("/mirrored", Some("/mirrored"), 2, 201),
        ("/large", Some("/large"), 100_000, 201),
        ("/hasty", Some("/hasty"), 2, 504),
        ("/endless", Some("/endless"), 2, 201),
        ("/closed", None, 2, 503),
        ("/moved", None, 2, 301),
    ] {
        let [plain, mut keyed] = shop.send_both_ways(target, noise(size)).await;
        // Only the filter knows that a retry is safe.
        assert_eq!(keyed.headers.remove("retry-after").is_some(), status == 503);
        assert_eq!(keyed.status, status, "{target}: {keyed:?}");
        assert_eq!(as_received(keyed), as_received(plain), "{target}");
        if let Some(path) = path {
            let [plain, keyed] = <[Seen; 2]>::try_from(shop.service.seen(path)).unwrap();
            assert_eq!(as_seen(keyed), as_seen(plain), "{target}");
        }
    }
    shop.mirror.wait_for("/mirrored", 2).await;

    let is_native = options.contains("--native");
    let lines = shop
        .lines("/hasty", "keyed", if is_native { 1 } else { 2 })
        .await;
    let host = format!(r#""127.0.0.1:{}""#, shop.service.port);
    assert!(
        lines
            .iter()
            .any(|line| line.contains(" 504 UT ") && line.contains(&host)),
        "{lines:?}"
    );
    let record = shop.service.seen("/hasty")[1]
        .header("idempotency-record")
        .unwrap()
        .to_owned();
    let ending = format!(" outcome=marked-unknown record={record}");
    assert!(
        lines.iter().any(|line| line.ends_with(&ending)),
        "{lines:?}"
    );
    assert!(lines.iter().all(|line| line.contains(&record)), "{lines:?}");
    assert!(shop.lines("/hasty", "plain", 1).await[0].ends_with(" outcome=- record=-"));

    let port = shop.envoy.port_of("secure");
    for name in ["a", "b"] {
        for header in [
            "Idempotency-Key:".into(),
            format!("Idempotency-Key: {name}"),
        ] {
            let mut curl = Command::new("curl");
            curl.args([
                "-fsSk",
                "--noproxy",
                "*",
                "-d",
                "{}",
                "-H",
                &header,
                "--resolve",
            ]);
            succeed(curl.args([
                format!("{name}.test:{port}:127.0.0.1"),
                format!("https://{name}.test:{port}/pay"),
            ]));
        }
        let [plain, keyed] =
            <[Seen; 2]>::try_from(shop.service.seen(&format!("/{name}/pay"))).unwrap();
        assert_eq!(as_seen(keyed), as_seen(plain), "{name}");
    }

    let seen = &shop.service.seen("/split")[1];
    let [trace, parent] = ["x-b3-traceid", "x-b3-spanid"].map(|name| seen.header(name).unwrap());
    eventually("the trace", async || {
        let batches = shop.mirror.seen("/spans").into_iter();
        let spans = batches.flat_map(|batch| {
            serde_json::from_slice::<Vec<Value>>(&batch.body).unwrap_or_default()
        });
        let spans: Vec<_> = spans.filter(|span| span["traceId"] == trace).collect();
        let own = spans.iter().find(|span| span["id"] == parent)?;
        let root = spans.iter().find(|span| span["parentId"].is_null())?;
        assert!(own == root || own["parentId"] == root["id"], "{spans:?}");
        assert_eq!(root["tags"]["idempotency.outcome"], "stored", "{root}");
        Some(())
    })
    .await;
}

async fn trace_with_open_telemetry(options: &str) {
    let shop = Shop::start(options, open_telemetry()).await;
    shop.send_both_ways("/pay", noise(2)).await;
    let seen = &shop.service.seen("/pay")[1];
    let parts: Vec<_> = seen.header("traceparent").unwrap().split('-').collect();
    assert_eq!(parts[3], "01");
    let [trace, parent] = [parts[1], parts[2]].map(|id| hex::decode(id).unwrap());
    let is_exported = |wanted: &[&[u8]]| {
        let has_all = |batch: &Seen| {
            wanted
                .iter()
                .all(|part| memchr::memmem::find(&batch.body, part).is_some())
        };
        shop.mirror.seen("/spans").iter().any(has_all)
    };
    let is_whole = || {
        is_exported(&[&trace, &parent]) && is_exported(&[&trace, b"idempotency.outcome", b"stored"])
    };
    crate::support::wait_until("the trace", is_whole).await;
}

#[support::tag(slow)]
#[tokio::test]
async fn a_keyed_request_is_an_ordinary_request_on_wasm() {
    tokio::join!(compare(""), trace_with_open_telemetry(""));
}

#[tokio::test]
#[ignore = "make test-native"]
async fn a_keyed_request_is_an_ordinary_request_on_native() {
    tokio::join!(compare("--native"), trace_with_open_telemetry("--native"));
}

#[support::tag(slow)]
#[test]
fn the_diff_has_only_added_lines_and_the_anchors() {
    let certificates = certificates();
    let before = input(&certificates, &zipkin());
    let added = idemctl("add - --redis 127.0.0.1:6379").input(&before).ok();
    let anchors = [
        "&idempotency_routes ",
        "&idempotency_routes_2 ",
        "&idempotency_routes_3 ",
    ];
    let without_anchor = |line: &str| {
        let line = anchors
            .iter()
            .fold(format!("{line} "), |line, anchor| line.replace(anchor, ""));
        line.trim_end().to_owned()
    };
    let mut lines = added.out.lines().map(without_anchor);
    for line in before.lines() {
        let line = line.replace("[*router]", "");
        assert!(
            lines.any(|printed| printed.starts_with(&line)),
            "{line} is not in:\n{}",
            added.out
        );
    }
    assert_eq!(
        added.out.matches("/hasty").count(),
        1,
        "one table of routes"
    );
    assert_eq!(added.out.matches("*idempotency_routes").count(), 3);
    assert!(
        added.err.contains("the routes have an anchor now"),
        "{}",
        added.err
    );
    crate::add::assert_envoy_accepts(".yaml", &added.out);
}
