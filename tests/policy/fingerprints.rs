//! What counts as the same request, and keys that come from the body.

use serde_json::json;

use crate::probes::changed_body;
use crate::site::{Site, curl, form, output_of, under};
use crate::support::{Config, Request, Setup};

const REUSED: &str = "422 key-reused";

fn configure(config: Config) -> Config {
    config.patient().settings(json!({"routes": [
        under("/json", json!({"fingerprint": "json"})),
        under("/none", json!({"fingerprint": "none"})),
        under("/hook", json!({"key_from_body": "/id", "key_scope": "endpoint"})),
    ]}))
}

#[tokio::test]
async fn the_same_curl_upload_replays_and_a_changed_file_does_not() {
    let stack = Setup::MEMORY.shared(configure).await;
    let dir = tempfile::tempdir().unwrap();
    let upload = async |key: &str, content: &[u8]| {
        std::fs::write(dir.path().join("scan.pdf"), content).unwrap();
        let url = format!("http://127.0.0.1:{}/upload", stack.envoy.port);
        let key = format!("Idempotency-Key: {key}");
        let request = ["-F", "title=Scan", "-F", "file=@scan.pdf", "-H", &key, &url];
        output_of(curl().current_dir(&dir).args(request)).await
    };
    let mut content: Vec<u8> = (0..=255).cycle().take(200_000).collect();

    let first = upload("curl-1", &content).await;
    assert_eq!(upload("curl-1", &content).await, first);
    assert_ne!(upload("curl-2", &content).await, first);
    content[100_000] ^= 1;
    assert!(upload("curl-1", &content).await.contains("key-reused"));

    let seen = stack.upstream.seen("/upload");
    assert_eq!(seen.len(), 2);
    assert_ne!(seen[0].body, seen[1].body, "curl kept its boundary");
}

#[tokio::test]
async fn a_boundary_cannot_hide_a_change_of_parts() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "");
    let path = site.path();
    let second_part = "x\r\n--a\r\nContent-Disposition: form-data; name=\"to\"\r\n\r\neve";
    let (two_parts, one_part) = (form(&path, "a", second_part), form(&path, "b", second_part));
    assert_eq!(site.after(&two_parts, &one_part).await, REUSED);
}

#[tokio::test]
async fn json_ignores_only_order_and_spacing() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "/json");
    let first = r#"{"b":[1,{"y":"é","x":null}],"a":1e400}"#;
    let respaced = "\r\n{ \"a\": 1e400,\n\t\"b\": [ 1, {\"x\": null, \"y\": \"é\"} ] }\n";
    assert_eq!(changed_body(site, first, respaced).await, "replayed");
    for (first, retry) in [
        (r#"{"n":9007199254740993}"#, r#"{"n":9007199254740992}"#),
        ("[18446744073709551616]", "[18446744073709551617]"),
        ("[0.1]", "[0.10000000000000000001]"),
        ("[1]", "[1.0]"),
        ("[1]", r#"["1"]"#),
        ("[1,2]", "[2,1]"),
        ("[1,2]", "[12]"),
        (r#"["a b"]"#, r#"["ab"]"#),
        (r#"{"a":null}"#, "{}"),
        (r#"{"a":1,"a":2}"#, r#"{"a":2}"#),
        (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
        (r#"{"a":1,"\u0061":2}"#, r#"{"\u0061":2,"a":1}"#),
        (r#"["\ud800"]"#, r#"["\ud801"]"#),
    ] {
        let outcome = changed_body(site, first, retry).await;
        assert_eq!(outcome, REUSED, "{first} and {retry}");
    }
}

#[tokio::test]
async fn a_body_that_is_not_json_is_compared_as_bytes() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "/json");
    let deep = "[".repeat(200_000) + &"]".repeat(200_000);
    for body in ["", r#"{"a":1"#, r#"{"a":1,}"#, "{} {}", "a=1", &deep] {
        assert_eq!(changed_body(site, body, body).await, "replayed");
        assert_eq!(changed_body(site, body, &format!("{body} ")).await, REUSED);
    }
    // This text is how the filter writes the first body down before hashing it.
    assert_eq!(changed_body(site, "[1]", "[1,]").await, REUSED);
}

#[tokio::test]
async fn none_still_compares_the_method_and_target() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "/none");
    for (method, suffix) in [("PUT", ""), ("POST", "/x"), ("POST", "?x")] {
        let (path, first) = site.operation();
        let retry = Request::new(method, &format!("{path}{suffix}")).key(&path);
        assert_eq!(site.after(&first, &retry).await, REUSED);
    }
}

#[tokio::test]
async fn a_body_key_is_a_string_or_an_exact_integer() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "/hook");
    for (first, retry, expected) in [
        ("7", "7", "replayed"),
        (r#""evt_1""#, r#""evt_2""#, "ran"),
        (r#""evt_1""#, r#""evt\u005f1""#, REUSED),
        ("9007199254740993", "9007199254740992", "ran"),
        ("7", "7.5", "400 key-invalid"),
        ("7", "{}", "400 key-invalid"),
        ("7", r#""""#, "400 key-invalid"),
        ("7", r#"7,"id":8"#, "400 key-invalid"),
    ] {
        let event = |id| format!(r#"{{"id":{id}}}"#);
        let outcome = changed_body(site, &event(first), &event(retry)).await;
        assert_eq!(outcome, expected, "{first} and {retry}");
    }
}

#[tokio::test]
async fn a_body_without_the_key_reaches_the_service_whole_every_time() {
    for setup in [Setup::MEMORY, Setup::MEMORY.inline()] {
        let stack = setup.shared(configure).await;
        let site = Site::public(&stack, "/hook");
        for body in ["", "id=7", r#"{"data":{"id":7}}"#] {
            let (path, request) = site.operation();
            let request = request.body(body);
            assert_eq!(site.after(&request, &request).await, "ran");
            let seen = stack.upstream.seen(&path);
            assert_eq!([&seen[0].body, &seen[1].body], [body, body]);
        }
    }
}

#[tokio::test]
async fn a_byte_order_mark_hides_neither_the_key_nor_the_json() {
    let stack = Setup::MEMORY.shared(configure).await;
    let (event, respaced) = ("\u{FEFF}{\"id\":7}", "\u{FEFF}{ \"id\": 7 }");
    let [hook, json] = ["/hook", "/json"].map(|prefix| Site::public(&stack, prefix));
    assert_eq!(changed_body(hook, event, event).await, "replayed");
    assert_eq!(changed_body(json, event, respaced).await, "replayed");
    assert_eq!(changed_body(json, event, r#"{"id":7}"#).await, REUSED);
}

#[tokio::test]
async fn a_form_may_end_in_blank_lines_and_they_count() {
    let stack = Setup::MEMORY.shared(configure).await;
    let site = Site::public(&stack, "");
    for (first, retry, expected) in [
        ("\r\n\r\n", "\r\n\r\n", "replayed"),
        ("\r\n\r\n\r\n", "\r\n\r\n\r\n", "replayed"),
        ("\r\n\r\n", "\r\n", REUSED),
        // Parsers disagree on whether text after the end is a part.
        ("\r\n\r\nx", "\r\n\r\nx", REUSED),
    ] {
        let path = site.path();
        let form = |boundary: &str, end: &str| {
            Request::post(&path)
                .key(&path)
                .header(
                    "content-type",
                    format!("multipart/form-data; boundary={boundary}"),
                )
                .body(format!(
                    "--{boundary}\r\nname: f\r\n\r\n1\r\n--{boundary}--{end}"
                ))
        };
        let outcome = site.after(&form("a", first), &form("b", retry)).await;
        assert_eq!(outcome, expected, "{first:?} and {retry:?}");
    }
}

/// An index of all these members would not fit in the VM.
#[support::tag(long)]
#[tokio::test]
async fn json_with_millions_of_members_is_compared_as_bytes_and_has_no_valid_key() {
    let large = |config| {
        configure(config)
            .settings(json!({"max_request_size": "128MiB"}))
            .edit_listener("public", |listener| {
                listener["per_connection_buffer_limit_bytes"] = json!(129 << 20)
            })
    };
    let stack = Setup::MEMORY.start(large).await;
    let body = format!(r#"{{{}"id":7}}"#, r#""":1,"#.repeat(17_000_000));

    let site = Site::public(&stack, "/hook");
    let event = Request::post(&site.path()).body(body.clone());
    assert_eq!(site.outcome(&event).await, "400 key-invalid");
    let site = Site::public(&stack, "/json");
    assert_eq!(changed_body(site, &body, &format!("{body} ")).await, REUSED);
}
