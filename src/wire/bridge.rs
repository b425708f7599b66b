//! One bridge connection: HTTP/1.1 toward the filter, RESP toward the tunnel.
//!
//! A request's body is pipelined commands, and its head says how many. The response streams their
//! replies as chunks, so the bridge never holds a record.

use std::ops::Range;

use super::resp::{Malformed, ReplyCounter};
use super::store_calls::{COMMANDS_HEADER, NODE_HEADER};
use super::tunnel::{MAX_HEAD, MAX_HEADERS, Tunnel, TunnelOutput};

/// Envoy gives this to every request that it routes or mirrors, and to no callout. So a route that
/// lets a client choose its cluster is no way in.
const ROUTED_MARK: &str = "x-forwarded-proto";
const RESPONSE_HEAD: &[u8] = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";

#[derive(Debug, Default)]
pub struct Bridge {
    head: Vec<u8>,
    body_left: usize,
    replies_left: usize,
    responding: bool,
    counter: ReplyCounter,
    tunnel: Tunnel,
}

/// How to pass some bytes on: `before` replaces the first `cut` of them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Framing {
    pub cut: usize,
    pub before: Vec<u8>,
    pub after: &'static [u8],
}

impl Framing {
    fn cut(cut: usize) -> Self {
        Self {
            cut,
            ..Self::default()
        }
    }
}

impl Bridge {
    /// How many leading bytes [`Self::on_request`] needs to see. The rest need not be copied.
    pub fn bytes_wanted(&self) -> usize {
        if self.body_left > 0 { 0 } else { MAX_HEAD }
    }

    /// Takes `size` new bytes that begin with `front`.
    pub fn on_request(&mut self, front: &[u8], size: usize) -> Result<Framing, Malformed> {
        let mut framing = Framing::default();
        if self.body_left == 0 && size > 0 {
            // Envoy never pipelines. If it did, replies could reach the wrong request.
            if self.replies_left > 0 {
                return Err(Malformed);
            }
            let earlier = self.head.len();
            let room = MAX_HEAD.saturating_sub(earlier);
            self.head
                .extend_from_slice(front.get(..room).unwrap_or(front));
            match self.read_head()? {
                Some((length, opening)) => {
                    framing.cut = length.checked_sub(earlier).ok_or(Malformed)?;
                    framing.before = opening;
                }
                None if self.head.len() < MAX_HEAD => return Ok(Framing::cut(size)),
                None => return Err(Malformed),
            }
            self.head.clear();
        }
        let body = size.checked_sub(framing.cut).ok_or(Malformed)?;
        self.body_left = self.body_left.checked_sub(body).ok_or(Malformed)?;
        Ok(framing)
    }

    /// The length of a whole head, and what replaces it.
    fn read_head(&mut self) -> Result<Option<(usize, Vec<u8>)>, Malformed> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) =
            request.parse(&self.head).map_err(|_| Malformed)?
        else {
            return Ok(None);
        };
        let header = |name: &str| {
            let mut headers = request.headers.iter();
            Some(
                headers
                    .find(|line| line.name.eq_ignore_ascii_case(name))?
                    .value,
            )
        };
        if header(ROUTED_MARK).is_some() {
            return Err(Malformed);
        }
        let count = |name: &str| {
            let count: usize = str::from_utf8(header(name)?).ok()?.parse().ok()?;
            (count > 0).then_some(count)
        };
        self.body_left = count("content-length").ok_or(Malformed)?;
        self.replies_left = count(COMMANDS_HEADER).ok_or(Malformed)?;
        let node = header(NODE_HEADER).ok_or(Malformed)?;
        Ok(Some((length, self.tunnel.enter(node)?)))
    }

    /// Takes `size` new bytes, of which it reads only the ranges that it needs.
    pub fn on_replies<B: AsRef<[u8]>>(
        &mut self,
        size: usize,
        mut read: impl FnMut(Range<usize>) -> B,
    ) -> Result<Framing, Malformed> {
        let cut = match self.tunnel.pass(size, |length| read(0..length))? {
            TunnelOutput::Replies { after } => after,
            TunnelOutput::Refusal(before) => {
                return Ok(Framing {
                    before,
                    ..Framing::cut(size)
                });
            }
        };
        let size = size.checked_sub(cut).ok_or(Malformed)?;
        // An empty chunk would end the response.
        if size == 0 {
            return Ok(Framing::cut(cut));
        }
        let ended = self
            .counter
            .feed(size, |range| read(range.start + cut..range.end + cut))?;
        self.replies_left = self.replies_left.checked_sub(ended).ok_or(Malformed)?;
        let last = self.replies_left == 0;
        if last && !self.counter.is_between_replies() {
            return Err(Malformed);
        }
        let head = if self.responding { b"" } else { RESPONSE_HEAD };
        self.responding = !last;
        Ok(Framing {
            cut,
            before: [head, format!("{size:x}\r\n").as_bytes()].concat(),
            after: if last { b"\r\n0\r\n\r\n" } else { b"\r\n" },
        })
    }
}
