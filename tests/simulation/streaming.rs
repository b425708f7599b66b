//! An inline response on its way through the filter to its client.

use std::sync::Arc;

use idempotency_core::model::{Headers, OUTCOME_HEADER, Responder, Response};
use idempotency_core::{Chunk, Flow, Piece};

use crate::fate::Fate;
use crate::world::{Step, World, trace};

#[derive(Default)]
pub struct Streamed {
    /// How much of the body the service has sent. `None` before the head.
    sent: Option<usize>,
    has_ended: bool,
    /// What the filter has let through, and what Envoy keeps while the filter says so.
    passed: Vec<u8>,
    held: Option<Vec<u8>>,
}

struct Bytes(Vec<u8>);

impl Chunk for Bytes {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self) -> Option<Vec<u8>> {
        Some(self.0.clone())
    }

    fn replace(&mut self, bytes: &[u8]) -> bool {
        self.0 = bytes.into();
        true
    }

    fn append(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }
}

impl World {
    /// The head, then the body in two chunks.
    pub fn stream_response(&mut self, request: usize) {
        let delivery = self.streams[request].delivery.as_mut().unwrap();
        let (fate, response) = (delivery.fate, delivery.response.clone());
        let size = response.body.len();
        let from = delivery.streamed.sent;
        let to = from.map_or(0, |from| if from == 0 { size / 2 } else { size });
        delivery.streamed.sent = Some(to);

        if fate == Fate::ResetMidResponse && to == size {
            trace!(
                self,
                "request {request} is reset in the middle of its response"
            );
            return self.close(request);
        }
        if to == size {
            self.tell(request, fate, &response);
        } else {
            let delay = self.rng.u64(..20);
            self.after(delay, Step::Upstream(request));
        }
        // HTTP/1 ends a body of known length with one more chunk, which is empty.
        let ends_apart = response.headers.get("content-length").is_some();
        let has_trailers = response.trailers.iter().len() > 0;
        let Some(from) = from else {
            let own = fate.local_reply();
            let responder = own.map_or(Responder::Service, |(.., bits, attempts)| {
                Responder::of_local_reply(bits, Some(attempts))
            });
            let mut head = Response {
                body: Arc::default(),
                trailers: Default::default(),
                ..response.clone()
            };
            fate.declare(&mut head.headers);
            let mut headers = head.headers.clone();
            let flow = self.drive_stream(request, |filter, now, stream| {
                let read = || Some((head, responder));
                filter.on_response_head(
                    now,
                    stream,
                    size == 0 && !has_trailers,
                    read,
                    |name, value| match value {
                        Some(value) => headers.push(name, value),
                        None => headers.remove(name),
                    },
                )
            });
            let operation = self.history.requests[request].operation;
            let is_kept = headers.get(OUTCOME_HEADER).is_some();
            assert!(!is_kept || self.history.operations[operation].observed);
            self.follow_flow(request, flow, Vec::new(), size == 0 && !has_trailers);
            if size == 0 && has_trailers {
                self.pass_trailers(request, response.trailers);
            }
            return;
        };
        self.pass_chunk(
            request,
            &response.body[from..to],
            to == size && !ends_apart && !has_trailers,
        );
        if to == size && has_trailers {
            return self.pass_trailers(request, response.trailers);
        }
        if to == size && ends_apart && self.history.requests[request].closed_at.is_none() {
            self.pass_chunk(request, &[], true);
        }
    }

    /// A retry gets a piece of the stream that another request is getting.
    pub fn relay(&mut self, request: usize, piece: Piece) {
        let relayed = &mut self.streams[request].relayed;
        match piece {
            Piece::Head(head) => *relayed = head,
            Piece::Body(bytes) => Arc::make_mut(&mut relayed.body).extend(bytes),
            Piece::End(trailers) => {
                let response = std::mem::take(relayed);
                self.answer(
                    request,
                    Response {
                        trailers,
                        ..response
                    },
                );
            }
            Piece::CutOff => self.close(request),
        }
    }

    fn pass_trailers(&mut self, request: usize, trailers: Headers) {
        self.coverage.reach("upstream", "ends with trailers");
        let flow = self.drive_stream(request, |filter, now, stream| {
            filter.on_response_trailers(now, stream, || trailers, |_| {})
        });
        self.follow_flow(request, flow, Vec::new(), true);
    }

    fn pass_chunk(&mut self, request: usize, bytes: &[u8], end: bool) {
        let mut chunk = Bytes(bytes.into());
        let flow = self.drive_stream(request, |filter, now, stream| {
            filter.on_response_body(now, stream, &mut chunk, end)
        });
        if chunk.0.len() < bytes.len() {
            self.coverage.reach("client", "waits for the last byte");
        }
        self.follow_flow(request, flow, chunk.0, end);
    }

    fn follow_flow(&mut self, request: usize, flow: Flow, bytes: Vec<u8>, end: bool) {
        let streamed = &mut self.streams[request].delivery.as_mut().unwrap().streamed;
        streamed.held.get_or_insert_default().extend(bytes);
        streamed.has_ended = end;
        match flow {
            Flow::Pass => self.release_response(request),
            Flow::Hold => self.history.requests[request].was_held = true,
        }
    }

    /// A client that knows the length does not wait for the stream to end.
    pub fn release_response(&mut self, request: usize) {
        let delivery = self.streams[request].delivery.as_mut().unwrap();
        let streamed = &mut delivery.streamed;
        // The guard may let go before any of the response has come.
        let Some(held) = streamed.held.take() else {
            return;
        };
        streamed.passed.extend(held);
        let length = delivery.response.headers.number("content-length");
        if streamed.has_ended || length == Some(streamed.passed.len() as u64) {
            let response = Response {
                body: Arc::new(std::mem::take(&mut streamed.passed)),
                ..delivery.response.clone()
            };
            self.answer(request, response);
        }
    }
}
