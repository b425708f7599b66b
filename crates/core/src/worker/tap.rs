//! Follows an inline response: copies it as it streams, and keeps only its end back. A guarded one
//! is kept back whole, since a write to a client that has left would end the request.

use crate::exchange::{Command, Engine, Event};
use crate::model::{Headers, Millis, OUTCOME_HEADER, Outcome, Responder, Response, StreamId};

/// A paused chunk counts toward Envoy's buffer limit, which can be as low as 32 KiB. HTTP/2 frames
/// are no larger than this.
pub const SMALL_CHUNK: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Pass,
    /// Keep this part of the response back until `ResumeResponse`.
    Hold,
}

/// A piece of a response's body that is passing through the proxy.
pub trait Chunk {
    fn size(&self) -> usize;

    /// `None` unless the host can give every byte.
    fn read(&self) -> Option<Vec<u8>>;

    /// False if it is unchanged.
    fn replace(&mut self, bytes: &[u8]) -> bool;

    fn append(&mut self, bytes: &[u8]);
}

#[derive(Default)]
pub struct Tap {
    /// In observe mode, where nothing is changed.
    watches: bool,
    /// How much of a guarded response has been kept back. `None` once it streams.
    gathered: Option<usize>,
    /// The bytes still to come, if the head said. A client has it all then, before the stream ends.
    remaining: Option<u64>,
    ended: bool,
    held: bool,
    /// The last byte of a large chunk, to be put back when the stream ends.
    last_byte: Option<u8>,
}

impl Tap {
    pub fn new(guarded: bool) -> Self {
        Self {
            gathered: guarded.then_some(0),
            ..Self::default()
        }
    }

    pub fn watching() -> Self {
        Self {
            watches: true,
            ..Self::default()
        }
    }

    /// Takes what the service says of the run out of its head, and adds what the client should know.
    pub fn heed(
        &self,
        (mut head, responder): (Response, Responder),
        mut edit: impl FnMut(&str, Option<&str>),
    ) -> (Response, Responder) {
        if !self.watches && head.headers.get(OUTCOME_HEADER).is_some() {
            edit(OUTCOME_HEADER, None);
        }
        if let Some((name, value)) = responder.advice(&head).filter(|_| !self.watches) {
            edit(name, Some(value));
        }
        let responder = responder.heeding(&mut head.headers);
        (head, responder)
    }

    pub fn on_head(
        &mut self,
        engine: &mut Engine,
        now: Millis,
        stream: StreamId,
        end: bool,
        head: Option<(Response, Responder)>,
    ) -> Flow {
        let Some((head, responder)) = head else {
            // The exchange hears of no end, so the outcome is unknown.
            (self.ended, self.gathered) = (true, None);
            return Flow::Pass;
        };
        self.remaining = match head.status {
            // Its status is in its trailers.
            _ if engine.is_call(stream) => None,
            101 | 204 | 304 => Some(0),
            _ => head.headers.number("content-length"),
        };
        engine.on_stream(now, stream, Event::ResponseHead(head, responder));
        self.end_if(engine, now, stream, end)
    }

    pub fn on_body(
        &mut self,
        engine: &mut Engine,
        now: Millis,
        stream: StreamId,
        chunk: &mut dyn Chunk,
        end: bool,
    ) -> Flow {
        if let Some(byte) = self.last_byte.take() {
            chunk.append(&[byte]);
        }
        if self.ended {
            return self.flow();
        }
        let size = chunk.size();
        if size > 0 && engine.wants_response_body(stream) {
            match chunk.read() {
                Some(bytes) => engine.on_stream(now, stream, Event::ResponseBody(bytes)),
                None => (self.ended, self.gathered) = (true, None),
            }
        }
        if matches!(engine.outputs().commands.back(), Some(Command::Abort(of, _)) if *of == stream)
        {
            (self.ended, self.held) = (true, true);
            return Flow::Hold;
        }
        // What the proxy holds is in no budget, so it must be small or have a copy that is.
        let is_bounded = |size: &usize| *size <= SMALL_CHUNK || engine.wants_response_body(stream);
        self.gathered = self.gathered.map(|it| it + size).filter(is_bounded);
        self.remaining = self.remaining.map(|left| left.saturating_sub(size as u64));
        let streams = self.gathered.is_none();
        match self.end_if(engine, now, stream, end) {
            Flow::Hold if streams && !end && size > SMALL_CHUNK && self.keep_last_byte(chunk) => {
                Flow::Pass
            }
            flow => flow,
        }
    }

    pub fn on_trailers(
        &mut self,
        engine: &mut Engine,
        now: Millis,
        stream: StreamId,
        read: impl FnOnce() -> Headers,
        remove: impl FnOnce(&str),
    ) -> Flow {
        let is_call = engine.is_call(stream);
        if is_call || engine.wants_response_body(stream) {
            let mut trailers = read();
            let declared = is_call.then(|| Outcome::take_from(&mut trailers)).flatten();
            if declared.is_some() && !self.watches {
                remove(OUTCOME_HEADER);
            }
            engine.on_stream(now, stream, Event::ResponseTrailers(trailers, declared));
        }
        self.end(engine, now, stream)
    }

    fn end(&mut self, engine: &mut Engine, now: Millis, stream: StreamId) -> Flow {
        if !std::mem::replace(&mut self.ended, true) {
            engine.on_stream(now, stream, Event::ResponseEnd);
            (self.held, self.gathered) = (engine.holds_response(stream), None);
        }
        self.flow()
    }

    pub fn resume(&mut self) {
        (self.held, self.gathered) = (false, None);
    }

    fn end_if(&mut self, engine: &mut Engine, now: Millis, stream: StreamId, end: bool) -> Flow {
        match end || self.remaining == Some(0) {
            true => self.end(engine, now, stream),
            false => self.flow(),
        }
    }

    /// Only HTTP/1 gives such a chunk, and it ends a body of known length with one more, empty.
    fn keep_last_byte(&mut self, chunk: &mut dyn Chunk) -> bool {
        let mut bytes = chunk.read().unwrap_or_default();
        self.last_byte = bytes.pop().filter(|_| chunk.replace(&bytes));
        self.last_byte.is_some()
    }

    fn flow(&self) -> Flow {
        match self.held || self.gathered.is_some() {
            true => Flow::Hold,
            false => Flow::Pass,
        }
    }
}
