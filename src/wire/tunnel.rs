//! A bridge connection that leads to the one Redis server that its first request names.
//!
//! The next filter is then an HTTP connection manager, which the bridge asks to `CONNECT`.
//! `tcp_proxy` would not do: it picks its upstream before it reads the first byte.

use super::resp::Malformed;
use super::store_calls::UNREACHED_STATUS;

pub const MAX_HEAD: usize = 8192;
pub const MAX_HEADERS: usize = 32;

#[derive(Debug, Default)]
pub enum Tunnel {
    #[default]
    Unused,
    Opening {
        node: String,
        head: Vec<u8>,
    },
    Open {
        node: String,
    },
    Refused,
}

/// What some bytes from the next filter are.
pub enum TunnelOutput {
    /// Redis's replies, after this many bytes of the response to `CONNECT`.
    Replies { after: usize },
    /// No connection was made, and this is the whole response.
    Refusal(Vec<u8>),
}

impl Tunnel {
    /// Takes the server that a request names. Returns what must go before its commands.
    pub fn enter(&mut self, named: &[u8]) -> Result<Vec<u8>, Malformed> {
        match self {
            Self::Open { node } if node.as_bytes() == named => {}
            Self::Unused if named.iter().all(u8::is_ascii_graphic) => {
                let node = String::from_utf8_lossy(named).into_owned();
                let request = format!("CONNECT {node} HTTP/1.1\r\nhost: {node}\r\n\r\n");
                let head = Vec::new();
                *self = Self::Opening { node, head };
                return Ok(request.into());
            }
            _ => return Err(Malformed),
        }
        Ok(Vec::new())
    }

    /// Takes `size` new bytes, of which `front` gives as many as are asked for.
    pub fn pass<B: AsRef<[u8]>>(
        &mut self,
        size: usize,
        front: impl FnOnce(usize) -> B,
    ) -> Result<TunnelOutput, Malformed> {
        let (node, head) = match self {
            Self::Opening { node, head } => (node, head),
            Self::Refused => return Ok(TunnelOutput::Replies { after: size }),
            _ => return Ok(TunnelOutput::Replies { after: 0 }),
        };
        let earlier = head.len();
        head.extend_from_slice(front(size.min(MAX_HEAD.saturating_sub(earlier))).as_ref());
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(head), response.code) {
            (Ok(httparse::Status::Complete(length)), Some(200)) => {
                let node = std::mem::take(node);
                *self = Self::Open { node };
                let after = length.checked_sub(earlier).ok_or(Malformed)?;
                Ok(TunnelOutput::Replies { after })
            }
            (Ok(httparse::Status::Complete(_)), Some(status)) => {
                *self = Self::Refused;
                Ok(TunnelOutput::Refusal(refusal(status)))
            }
            (Ok(httparse::Status::Partial), _) if head.len() < MAX_HEAD => {
                Ok(TunnelOutput::Replies { after: size })
            }
            _ => Err(Malformed),
        }
    }
}

/// The response when no connection was made. It has a status of its own, because a plain 503 from
/// Envoy could also come after commands were sent.
fn refusal(status: u16) -> Vec<u8> {
    let head = "connection: close\r\ncontent-length: 3";
    format!("HTTP/1.1 {UNREACHED_STATUS} Unreached\r\n{head}\r\n\r\n{status:03}").into()
}
