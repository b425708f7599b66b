use envoy_idempotency::wire::bridge::Bridge;
use envoy_idempotency::wire::resp::Malformed;

/// Between the request and the replies in [`check`]'s input.
pub const DIVIDER: u8 = 0xFE;
/// Envoy's answer to the bridge's `CONNECT`.
pub const CONNECTED: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";

/// What reaches the tunnel.
pub fn pass_request<'a>(
    bridge: &mut Bridge,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::new();
    for chunk in chunks {
        let front = &chunk[..chunk.len().min(bridge.bytes_wanted())];
        let framing = bridge.on_request(front, chunk.len())?;
        out.extend([&framing.before, &chunk[framing.cut..]].concat());
    }
    Ok(out)
}

/// The body that the filter reads, and whether the response has ended.
pub fn pass_replies<'a>(
    bridge: &mut Bridge,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(Vec<u8>, bool), Malformed> {
    let mut out = Vec::new();
    for chunk in chunks {
        let framing = bridge.on_replies(chunk.len(), |range| &chunk[range])?;
        out.extend([&framing.before, &chunk[framing.cut..], framing.after].concat());
    }
    Ok(if out.is_empty() {
        (out, false)
    } else {
        read_response(&out)
    })
}

fn read_response(bytes: &[u8]) -> (Vec<u8>, bool) {
    let mut headers = [httparse::EMPTY_HEADER; 4];
    let mut head = httparse::Response::new(&mut headers);
    let mut rest = &bytes[head.parse(bytes).unwrap().unwrap()..];
    assert_eq!(head.code, Some(200));
    assert!(
        head.headers
            .iter()
            .any(|it| it.name == "transfer-encoding" && it.value == b"chunked")
    );
    let mut body = Vec::new();
    while !rest.is_empty() {
        let (start, size) = httparse::parse_chunk_size(rest).unwrap().unwrap();
        let (chunk, after) = rest[start..].split_at(size as usize);
        body.extend_from_slice(chunk);
        rest = after.strip_prefix(b"\r\n").unwrap();
        if size == 0 {
            assert!(rest.is_empty(), "bytes after the response");
            return (body, true);
        }
    }
    (body, false)
}

/// The split of the bytes changes nothing: not what passes, and not whether it is refused.
pub fn check(data: &[u8]) {
    let mut parts = data.splitn(2, |byte| *byte == DIVIDER);
    let (request, replies) = (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    );
    let outcome = |chunk_size| {
        let mut bridge = Bridge::default();
        let passed = pass_request(&mut bridge, request.chunks(chunk_size))?;
        let mut answer = replies.to_vec();
        if !passed.is_empty() {
            let head = passed
                .windows(4)
                .position(|bytes| bytes == b"\r\n\r\n")
                .unwrap()
                + 4;
            assert!(passed.starts_with(b"CONNECT "));
            assert!(request.ends_with(&passed[head..]));
            answer.splice(..0, CONNECTED.iter().copied());
        }
        let (body, ended) = pass_replies(&mut bridge, answer.chunks(chunk_size))?;
        assert_eq!(body, replies);
        Ok::<_, Malformed>((passed, ended))
    };
    let whole = outcome(usize::MAX);
    for chunk_size in [1, 2, 3, 17, data.len() / 2 + 1] {
        assert_eq!(outcome(chunk_size), whole, "in chunks of {chunk_size}");
    }
}
