//! Decompresses a stored response for a retry that does not accept its `Content-Encoding`.

use std::io::Read;
use std::sync::Arc;

use brotli_decompressor::BrotliResult;

use super::{Headers, Response};

/// These describe the compressed bytes, so they are wrong once the body is decoded.
const OUTDATED: [&[u8]; 6] = [
    b"content-encoding",
    b"content-length",
    b"content-digest",
    b"content-md5",
    b"digest",
    b"repr-digest",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Gzip,
    Deflate,
    Brotli,
}

impl Coding {
    /// The response's coding, if the request does not accept it.
    pub fn unwanted(response: &Response, request: &Headers) -> Option<Self> {
        let mut codings = response.headers.list("content-encoding");
        let coding = Self::named(codings.next()?).filter(|_| codings.next().is_none())?;
        if request.get("accept-encoding").is_none() {
            // With no such header, a client accepts any coding. But if the response varies by it,
            // the service would not have compressed for this client.
            let mut varies = response.headers.list("vary");
            let is_negotiated = varies.any(|name| name.eq_ignore_ascii_case(b"accept-encoding"));
            return is_negotiated.then_some(coding);
        }
        let offers = || request.list("accept-encoding").map(offer);
        let by_name = offers().find(|(name, _)| Self::named(name) == Some(coding));
        match by_name.or_else(|| offers().find(|(name, _)| *name == b"*")) {
            Some((_, true)) => None,
            _ => Some(coding),
        }
    }

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        match &name.to_ascii_lowercase()[..] {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            b"br" => Some(Self::Brotli),
            _ => None,
        }
    }

    pub(super) fn decoded(self, encoded: &[u8], limit: usize) -> Option<Vec<u8>> {
        let reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(encoded)),
            Self::Deflate => Box::new(flate2::bufread::ZlibDecoder::new(encoded)),
            // Its large-window form could ask for a gigabyte, and is not allowed in HTTP.
            Self::Brotli if encoded.first()? & 0x7F == 0x11 => return None,
            Self::Brotli => {
                let mut body = vec![0; limit];
                let end = brotli_decompressor::brotli_decode(encoded, &mut body);
                body.truncate(end.decoded_size);
                body.shrink_to_fit();
                return matches!(end.result, BrotliResult::ResultSuccess).then_some(body);
            }
        };
        let mut body = Vec::new();
        let size = reader.take(limit as u64 + 1).read_to_end(&mut body).ok()?;
        (size <= limit).then_some(body)
    }

    /// Leaves the response as it is if its body is damaged, or would pass the limit.
    pub fn decode(self, response: &mut Response, limit: usize) {
        let Some(body) = self.decoded(&response.body, limit) else {
            return;
        };
        let headers = &mut response.headers;
        if let Some(strong) = headers.get("etag").filter(|tag| !tag.starts_with(b"W/")) {
            let weak = [b"W/", strong].concat();
            headers.remove("etag");
            headers.push("etag", weak);
        }
        headers.retain(|name| !OUTDATED.contains(&name));
        headers.push("content-length", body.len().to_string());
        response.body = Arc::new(body);
    }
}

/// A coding's name, and whether its weight is above zero.
fn offer(text: &[u8]) -> (&[u8], bool) {
    let mut parts = text
        .split(|byte| b";=".contains(byte))
        .map(<[u8]>::trim_ascii);
    let name = parts.next().unwrap_or_default();
    let is_zero = |weight: &[u8]| weight.iter().all(|byte| b"0.".contains(byte));
    (name, !parts.nth(1).is_some_and(is_zero))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coding_is_unwanted_unless_the_request_offers_it() {
        for (accepted, vary, is_unwanted) in [
            (Some("br, GZip;q=0.5"), "", false),
            (Some("x-gzip"), "", false),
            (Some("*"), "", false),
            (Some("identity"), "", true),
            (Some(""), "", true),
            (Some("*, gzip ; Q = 0.000"), "", true),
            (None, "Origin", false),
            (None, "Origin, Accept-Encoding", true),
        ] {
            let response = Response {
                headers: Headers::from_iter([("content-encoding", "gzip"), ("vary", vary)]),
                ..Response::default()
            };
            let request = accepted
                .iter()
                .map(|list| ("accept-encoding", list))
                .collect();
            let unwanted = Coding::unwanted(&response, &request);
            assert_eq!(unwanted.is_some(), is_unwanted, "{accepted:?}");
        }
    }
}
