//! Where a request is going: its method, host, path and query.

use std::borrow::Cow;

use super::Headers;

pub struct Target<'a> {
    pub method: &'a [u8],
    authority: &'a [u8],
    /// As it was sent.
    pub path: &'a [u8],
    pub query: &'a [u8],
}

impl<'a> Target<'a> {
    pub fn of(headers: &'a Headers) -> Self {
        let mut path = headers
            .get(":path")
            .unwrap_or_default()
            .splitn(2, |byte| *byte == b'?');
        Self {
            method: headers.get(":method").unwrap_or_default(),
            authority: headers.get(":authority").unwrap_or_default(),
            path: path.next().unwrap_or_default(),
            query: path.next().unwrap_or_default(),
        }
    }

    pub fn host(&self) -> Vec<u8> {
        host_of(self.authority)
    }

    /// The path as a lenient service would read it: decoded, with no empty or dot segments.
    pub fn segments(&self) -> Vec<Cow<'a, [u8]>> {
        let mut segments = Vec::new();
        for raw in self.path.split(|byte| *byte == b'/') {
            let segment: Cow<[u8]> = percent_encoding::percent_decode(raw).into();
            match &*segment {
                b"" | b"." => {}
                b".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        segments
    }
}

/// In lower case, with no port.
pub fn host_of(authority: &[u8]) -> Vec<u8> {
    let mut host = authority.to_ascii_lowercase();
    if let Some(colon) = memchr::memrchr(b':', &host)
        && !host.ends_with(b"]")
    {
        host.truncate(colon);
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_loses_its_port_and_case() {
        assert_eq!(host_of(b"API.example:8443"), b"api.example");
        assert_eq!(host_of(b"[::1]:80"), b"[::1]");
        assert_eq!(host_of(b"[::1]"), b"[::1]");
    }

    #[test]
    fn spellings_of_one_path_have_the_same_segments() {
        let headers = [(":path", "//x/%2e./%6Frders/./a%2Fb/?q=/")]
            .into_iter()
            .collect();
        assert_eq!(Target::of(&headers).segments(), [&b"orders"[..], b"a/b"]);
    }
}
