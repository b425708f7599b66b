//! The `bridge` role: a network filter in front of the tunnel to Redis.

use std::ops::Range;

use super::abi::{self, Action, BufferType, LogLevel, StreamType};
use crate::wire::bridge::{Bridge, Framing};
use crate::wire::resp::Malformed;

#[derive(Default)]
pub struct BridgeConnection {
    bridge: Bridge,
    broken: bool,
}

impl BridgeConnection {
    /// Once the framing is in doubt, nothing more may pass in either direction.
    fn pass(
        &mut self,
        framing: Result<Framing, Malformed>,
        buffer: BufferType,
        size: usize,
    ) -> Action {
        let apply = |Framing { cut, before, after }| {
            (cut == 0 && before.is_empty() || abi::replace_front(buffer, cut, &before))
                && (after.is_empty() || abi::append(buffer, after))
        };
        if !self.broken && framing.is_ok_and(apply) {
            return Action::Continue;
        }
        abi::replace_front(buffer, size, b"");
        if !std::mem::replace(&mut self.broken, true) {
            abi::log(
                LogLevel::Warn,
                "closing a bridge connection that broke its framing; the bridge takes only the filter's HTTP/1.1 callouts, and `idemctl check` tests its wiring",
            );
            abi::close(StreamType::Downstream);
        }
        Action::Pause
    }

    pub fn on_commands(&mut self, size: usize) -> Action {
        let buffer = BufferType::DownstreamData;
        let front = abi::buffer(buffer, 0, size.min(self.bridge.bytes_wanted()));
        let framing = self.bridge.on_request(&front, size);
        self.pass(framing, buffer, size)
    }

    pub fn on_replies(&mut self, size: usize) -> Action {
        let buffer = BufferType::UpstreamData;
        let read = |range: Range<usize>| abi::buffer(buffer, range.start, range.len());
        let framing = self.bridge.on_replies(size, read);
        self.pass(framing, buffer, size)
    }
}
