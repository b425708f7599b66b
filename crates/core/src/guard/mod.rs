//! Hides a client's leaving from the proxy while a keyed request runs on its connection.
//!
//! The host puts one [`Guard`] before each connection's HTTP codec, and shows it what is read and
//! written. A guarded request is **pinned** while it runs. The guard's [`Posture`] tells the host
//! whether to read the connection, and whether to close it.
//!
//! The end of the input is not passed on, and nothing is written after it. On HTTP/2 the pinned
//! streams' cancels are held back. A TCP reset closes a connection before any filter hears of it. If
//! the host cannot [make it an end of input](Guard::resets_are_ends), an HTTP/1 connection is not
//! read until a response streams.

mod frames;
#[cfg(test)]
mod tests;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::Millis;
use frames::{Frame, FrameReader, RESET};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// A stream whose cancel is held still counts toward the limit on open streams. A new stream that
/// needs its place waits this long, and then the cancel is passed on.
pub const MAX_STALL: Millis = 5000;
/// A client may repeat a cancel for each frame that was on its way. Beyond this many, they pass.
const MAX_CANCELS: u8 = 64;
/// Streams past this many are not followed, whatever the proxy's own limit.
const MAX_STREAMS: usize = 1 << 16;

/// What the host must make true of the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Posture {
    /// The end of the input must not close the connection.
    pub stays_open: bool,
    pub stops_reading: bool,
    /// The client has left, and nothing is pinned any more.
    pub closes: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Protocol {
    #[default]
    Unknown,
    Http1,
    Http2,
}

#[derive(Default)]
struct PinnedStream {
    /// The pinned requests that may be on this stream.
    requests: usize,
    held_cancels: u8,
}

#[derive(Default)]
pub struct Guard {
    /// While the connection stays open, the host reports a TCP reset as the end of the input.
    pub resets_are_ends: bool,
    protocol: Protocol,
    /// How many bytes of HTTP/2's preface have come, while the protocol is unknown.
    preface_seen: usize,
    pinned_requests: usize,
    /// A pinned request's response is being written.
    is_streaming: bool,
    pinned: FxHashMap<u32, PinnedStream>,
    inbound: FrameReader,
    outbound: FrameReader,
    /// The streams that count toward the proxy's limit.
    open: FxHashSet<u32>,
    newest: u32,
    /// The newest stream, until all of its headers have passed. Only then does it get a filter.
    opening: Option<u32>,
    /// Opened by the input that has passed since [`Self::take_opened`].
    opened: Vec<u32>,
    /// Input that has not passed: part of a frame, or one read that has stalled.
    waiting: Vec<u8>,
    /// Open streams whose cancels are to be passed on.
    due: Vec<u32>,
    stalled_until: Option<Millis>,
    has_left: bool,
}

impl Guard {
    /// If so, reads and writes need not be reported.
    pub fn is_http1(&self) -> bool {
        self.protocol == Protocol::Http1
    }

    /// `None` if the pieces are to pass as they are. Otherwise, what passes in their place.
    pub fn on_read<'a>(
        &mut self,
        now: Millis,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Option<Vec<u8>> {
        if self.protocol == Protocol::Http2 && (!self.pinned.is_empty() || self.has_input()) {
            pieces.for_each(|piece| self.waiting.extend_from_slice(piece));
            return Some(self.take_input(now));
        }
        for mut piece in pieces {
            self.read_preface(&mut piece);
            while self.protocol == Protocol::Http2 && !piece.is_empty() {
                self.pass(&mut piece);
            }
        }
        None
    }

    /// The client will send no more. Its other streams end now, as they would with no guard.
    pub fn on_end_of_input(&mut self) {
        self.has_left = true;
        let open = self.open.iter().copied();
        self.due = open.filter(|id| !self.pinned.contains_key(id)).collect();
    }

    /// If so, nothing may be written: it would bring a TCP reset, which ends every stream.
    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Whether the client of a request that is pinned on one of `streams` may be gone.
    pub fn may_have_left(&self, streams: &[u32]) -> bool {
        let is_cancelled = |id| self.pinned.get(id).is_some_and(|pin| pin.held_cancels > 0);
        self.has_left || streams.iter().any(is_cancelled)
    }

    /// What to write to send `100 Continue` for a request that is on one of `streams`. `None` if it
    /// cannot be done safely.
    pub fn interim_response(&self, streams: &[u32]) -> Option<Vec<u8>> {
        let can_write = self.can_write_frame() && !self.inbound.has_shrunk_table;
        match (self.protocol, streams) {
            (Protocol::Http1, _) => Some(b"HTTP/1.1 100 Continue\r\n\r\n".into()),
            (Protocol::Http2, [stream]) if can_write => Some(frames::interim_response(*stream)),
            _ => None,
        }
    }

    /// Something harmless to write, which a client that has gone answers with a TCP reset.
    pub fn probe(&self) -> Option<&'static [u8]> {
        self.can_write_frame().then_some(frames::PING_FRAME)
    }

    /// The proxy's settings, which have its limit on streams, must be the first that it writes.
    fn can_write_frame(&self) -> bool {
        self.outbound.stream_limit.is_some() && self.outbound.is_between_frames()
    }

    pub fn on_write<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        for mut piece in pieces {
            while !piece.is_empty() {
                if let Some(frame) = self.outbound.advance(&mut piece)
                    && frame.ends_stream()
                {
                    self.open.remove(&frame.stream);
                }
            }
        }
    }

    /// The HTTP/2 streams that have been opened since the last call, in order.
    pub fn take_opened(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.opened)
    }

    /// A guarded request starts. On HTTP/2 it is on one of `streams`; on HTTP/1 that is empty.
    pub fn pin(&mut self, streams: &[u32]) {
        self.pinned_requests += 1;
        for stream in streams {
            self.pinned.entry(*stream).or_default().requests += 1;
        }
    }

    /// A pinned request's response starts to be written. The connection must then be read, to learn
    /// when to stop.
    pub fn start_stream(&mut self) {
        self.is_streaming = true;
    }

    pub fn unpin(&mut self, streams: &[u32]) {
        self.pinned_requests = self.pinned_requests.saturating_sub(1);
        self.is_streaming &= self.pinned_requests > 0;
        for stream in streams {
            match self.pinned.get_mut(stream) {
                Some(pin) if pin.requests > 1 => pin.requests -= 1,
                Some(pin) => {
                    self.due.extend((pin.held_cancels > 0).then_some(stream));
                    self.pinned.remove(stream);
                }
                None => {}
            }
        }
    }

    /// Whether [`Self::take_input`] may have something.
    pub fn has_input(&self) -> bool {
        !self.waiting.is_empty() || !self.due.is_empty()
    }

    /// If so, call [`Self::take_input`] after each write and on each tick.
    pub fn is_stalled(&self) -> bool {
        self.stalled_until.is_some()
    }

    /// What can be given to the codec now.
    pub fn take_input(&mut self, now: Millis) -> Vec<u8> {
        let waiting = std::mem::take(&mut self.waiting);
        let (mut rest, mut passed) = (waiting.as_slice(), Vec::with_capacity(waiting.len()));
        let stalled_until = self.stalled_until.take();
        loop {
            if self.inbound.is_between_frames() {
                let due = self.due.drain(..).filter(|id| self.open.remove(id));
                passed.extend(due.flat_map(frames::cancel));
                match Frame::at(rest) {
                    None if !self.pinned.is_empty() => break,
                    Some(frame) if self.holds(frame) => match rest.split_off(..RESET) {
                        Some(_) => {
                            self.pinned.entry(frame.stream).or_default().held_cancels += 1;
                            continue;
                        }
                        None => break,
                    },
                    // The client thinks that its cancel has freed a place. The proxy has not seen
                    // the cancel, and would close the connection over one stream too many.
                    Some(frame) if let Some(cancelled) = self.in_the_way_of(frame) => {
                        let until = stalled_until.unwrap_or(now + MAX_STALL);
                        if now < until {
                            self.stalled_until = Some(until);
                            break;
                        }
                        self.due.push(cancelled);
                        continue;
                    }
                    _ => {}
                }
            }
            let before = rest;
            if rest.is_empty() {
                break;
            }
            self.pass(&mut rest);
            passed.extend(before.get(..before.len() - rest.len()).unwrap_or_default());
        }
        self.waiting = rest.to_vec();
        passed
    }

    pub fn posture(&self) -> Posture {
        let is_pinned = self.pinned_requests > 0;
        let is_read = self.resets_are_ends || self.protocol == Protocol::Http2 || self.is_streaming;
        Posture {
            stays_open: is_pinned,
            stops_reading: self.is_stalled() || (is_pinned && !is_read),
            closes: self.has_left && !is_pinned,
        }
    }

    fn read_preface(&mut self, piece: &mut &[u8]) {
        if self.protocol != Protocol::Unknown {
            return;
        }
        let expected = PREFACE.get(self.preface_seen..).unwrap_or_default();
        let part = piece.split_off(..expected.len().min(piece.len()));
        match part.unwrap_or_default() {
            part if part == expected => self.protocol = Protocol::Http2,
            part if expected.starts_with(part) => self.preface_seen += part.len(),
            _ => self.protocol = Protocol::Http1,
        }
    }

    /// Notes which streams this input opens or resets, as it goes on to the codec.
    fn pass(&mut self, bytes: &mut &[u8]) {
        match self.inbound.advance(bytes) {
            Some(frame) if frame.is_reset() => drop(self.open.remove(&frame.stream)),
            Some(frame) if self.opens(frame) => {
                self.newest = frame.stream;
                if self.open.len() < MAX_STREAMS && self.opened.len() < MAX_STREAMS {
                    self.open.insert(frame.stream);
                    self.opening = Some(frame.stream);
                }
            }
            _ => {}
        }
        if self.inbound.is_between_frames() {
            self.opened.extend(self.opening.take());
        }
    }

    fn opens(&self, frame: Frame) -> bool {
        frame.is_headers() && frame.stream > self.newest
    }

    fn holds(&self, frame: Frame) -> bool {
        let pin = || self.pinned.get(&frame.stream);
        frame.is_reset() && pin().is_some_and(|pin| pin.held_cancels < MAX_CANCELS)
    }

    /// The oldest stream that is open only because its cancel is held, if this frame needs its place.
    fn in_the_way_of(&self, frame: Frame) -> Option<u32> {
        if !self.opens(frame) || self.open.len() < self.outbound.stream_limit? as usize {
            return None;
        }
        let cancelled = self.pinned.iter().filter(|(_, pin)| pin.held_cancels > 0);
        let cancelled = cancelled.map(|(id, _)| *id);
        cancelled.filter(|id| self.open.contains(id)).min()
    }
}

/// The streams that a request may be on. Envoy tells a filter no stream id, but it makes filters in
/// the order of the streams. One read `opened` these and led to this many `filters`, of which the
/// request's was number `index`. If the two counts differ, more than one stream is possible.
pub fn candidates(opened: &[u32], filters: usize, index: usize) -> &[u32] {
    let skipped = opened.len().checked_sub(filters);
    let narrowed = skipped.and_then(|skipped| opened.get(index..=index + skipped));
    narrowed.unwrap_or(opened)
}
