//! Envoy's own 503 has a body that says why. When another Envoy stands between this one and the
//! service, that body is all that tells a request which never left from one that was cut off.

use memchr::memmem;

use super::Response;
use super::coding::Coding;

/// Envoy's reply is far shorter, even inside a `local_reply_config`'s format.
pub const LONGEST_REPLY: usize = 2048;

const REASON: &[u8] = b"reset reason: ";

/// The reasons that it gives when it made no connection.
const NEVER_CONNECTED: [&[u8]; 5] = [
    b"connection failure",
    b"local connection failure",
    b"remote connection failure",
    b"connection timeout",
    b"overflow",
];

/// Whether it is a 503 from an Envoy that may have sent the request on.
pub fn may_have_sent(response: &Response) -> bool {
    let body = response.body.as_slice();
    if response.status != 503 || body.len() > LONGEST_REPLY {
        return false;
    }
    let text = match response.headers.get("content-encoding") {
        None => body.into(),
        Some(name) if name.eq_ignore_ascii_case(b"identity") => body.into(),
        Some(name) => match Coding::named(name).and_then(|coding| coding.decoded(body, 64 << 10)) {
            Some(text) => text,
            // What cannot be read proves nothing.
            None => return true,
        },
    };
    let Some(at) = memmem::find(&text, REASON) else {
        return false;
    };
    let (before, reason) = text.split_at(at + REASON.len());
    // After a retry, the reason is only the last attempt's.
    memmem::find(before, b"retried and the latest").is_some()
        || !NEVER_CONNECTED.iter().any(|safe| reason.starts_with(safe))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const START: &str = "upstream connect error or disconnect/reset before headers.";

    fn unavailable(encoding: Option<&str>, body: &[u8]) -> Response {
        let lines = encoding.iter().map(|name| ("content-encoding", name));
        Response {
            status: 503,
            headers: lines.collect(),
            body: body.to_vec().into(),
            ..Response::default()
        }
    }

    #[test]
    fn only_a_single_attempt_that_made_no_connection_is_known_to_be_unsent() {
        for (end, expected) in [
            ("reset reason: connection termination", true),
            ("reset reason: remote reset", true),
            ("reset reason: something new", true),
            (
                "retried and the latest reset reason: connection timeout",
                true,
            ),
            (
                "reset reason: remote connection failure, transport failure reason: x",
                false,
            ),
            ("reset reason: overflow", false),
        ] {
            for body in [
                format!("{START} {end}"),
                format!(r#"{{"error":"{START} {end}"}}"#),
            ] {
                assert_eq!(
                    may_have_sent(&unavailable(None, body.as_bytes())),
                    expected,
                    "{body}"
                );
            }
        }
        assert!(!may_have_sent(&unavailable(None, b"no healthy upstream")));
    }

    #[test]
    fn a_compressed_reply_is_read_and_one_that_cannot_be_leaves_doubt() {
        let gzip = |text: &str| {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(text.as_bytes()).unwrap();
            may_have_sent(&unavailable(Some("gzip"), &encoder.finish().unwrap()))
        };
        assert!(gzip("reset reason: connection termination"));
        assert!(!gzip("down for maintenance"));
        assert!(may_have_sent(&unavailable(Some("zstd"), b"?")));
    }
}
