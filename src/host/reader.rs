//! The `reader` role. A filter that has paused headers gets no body callbacks, but the one before
//! it does. The reader never pauses, so without it a request can stall but not leak.

use serde_bytes::Bytes;

use super::abi::{self, Action, BufferType};
use super::handover::{BODY_RECIPIENT, BodyMessage, BodyRecipient, READER_MARK, local_filter};

pub struct BodyReader {
    context: u32,
    /// Looked up once, at the first piece, so that the filter gets all of a body or none.
    recipient: Option<Option<BodyRecipient>>,
}

impl BodyReader {
    pub fn new(context: u32) -> Self {
        Self {
            context,
            recipient: None,
        }
    }

    fn recipient(&mut self) -> Option<BodyRecipient> {
        *self
            .recipient
            .get_or_insert_with(|| postcard::from_bytes(&abi::property(BODY_RECIPIENT).ok()??).ok())
    }

    /// After a failure nothing more is sent, so the body never ends and the request times out.
    fn send(&mut self, to: BodyRecipient, chunk: Option<Vec<u8>>, end: bool) {
        let context = self.context;
        let sent = chunk.and_then(|chunk| {
            if let Some(filter) = local_filter(to.queue) {
                filter.run(move |driver| {
                    let now = driver.now();
                    (driver.worker).on_request_body(now, to.stream.into(), chunk, end);
                    driver.leave_stream(context);
                });
                return Some(());
            }
            let message = BodyMessage {
                stream: to.stream,
                chunk: Bytes::new(&chunk),
                end,
            };
            let bytes = postcard::to_stdvec(&message).ok()?;
            abi::enqueue(to.queue, &bytes).then_some(())
        });
        if sent.is_none() {
            self.recipient = Some(None);
        }
    }

    pub fn on_request_headers(end: bool) -> Action {
        if !end {
            abi::set_filter_state(READER_MARK, b"1");
        }
        Action::Continue
    }

    pub fn on_request_body(&mut self, size: usize, end: bool) -> Action {
        if let Some(to) = self.recipient() {
            if to.is_wanted {
                let chunk = abi::buffer(BufferType::HttpRequestBody, 0, size);
                self.send(to, (chunk.len() == size).then_some(chunk), end);
            }
            // Emptied chunks do not count toward Envoy's buffer limit.
            if !to.inline {
                abi::replace_front(BufferType::HttpRequestBody, size, b"");
            }
        }
        Action::Continue
    }

    pub fn on_request_trailers(&mut self) -> Action {
        if let Some(to) = self.recipient() {
            self.send(to, Some(Vec::new()), true);
        }
        Action::Continue
    }
}
