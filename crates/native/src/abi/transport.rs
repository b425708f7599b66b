//! The transport socket of one client's connection: the wire on one side, and Envoy's two buffers on
//! the other. Once it has ended, calls do nothing.

use std::ptr::null_mut;

use super::{FilterPointer, RawBytes, RawPointer, calls};

const CONNECTED: u32 = 2;
/// The most pieces of Envoy's output that one write takes.
const MAX_PIECES: usize = 64;

/// What came of one read or write on the wire.
pub enum Transfer {
    Bytes(usize),
    WouldBlock,
    Failed,
}

impl Transfer {
    fn of(status: u32, size: usize) -> Self {
        match status {
            0 => Self::Bytes(size),
            1 => Self::WouldBlock,
            _ => Self::Failed,
        }
    }
}

/// What a hook tells Envoy when it has read or written.
#[derive(Default)]
#[repr(C)]
pub struct IoResult {
    closes: u32,
    pub bytes: u64,
    pub input_has_ended: bool,
}

impl IoResult {
    pub fn closing(self) -> Self {
        Self { closes: 1, ..self }
    }
}

pub struct EnvoyTransport {
    filter: FilterPointer,
}

impl EnvoyTransport {
    pub(super) fn new(socket: RawPointer) -> Self {
        let filter = FilterPointer(socket.into());
        Self { filter }
    }

    pub(super) fn end(&self) {
        self.filter.0.set(null_mut());
    }

    pub fn report_connected(&self) {
        call!(self, transport_socket_raise_event(CONNECTED));
    }

    /// No bytes mean that the client has closed its side.
    pub fn receive(&self, room: &mut [u8]) -> Transfer {
        let (start, most, mut size) = (room.as_mut_ptr(), room.len(), 0);
        let status = call!(self, transport_socket_io_read(start, most, &mut size));
        Transfer::of(status, size)
    }

    pub fn send(&self, bytes: &[u8]) -> Transfer {
        let (start, most, mut size) = (bytes.as_ptr(), bytes.len(), 0);
        let status = call!(self, transport_socket_io_write(start, most, &mut size));
        Transfer::of(status, size)
    }

    pub fn end_output(&self) {
        call!(self, transport_socket_io_shutdown_write());
    }

    pub fn add_input(&self, bytes: &[u8]) {
        call!(
            self,
            transport_socket_read_buffer_add(bytes.as_ptr(), bytes.len())
        );
    }

    pub fn is_input_full(&self) -> bool {
        call!(self, transport_socket_should_drain_read_buffer())
    }

    /// Has Envoy read again, although no more may arrive.
    pub fn read_later(&self) {
        call!(self, transport_socket_set_is_readable());
    }

    /// Copies the start of the output, and returns how much that was.
    pub fn copy_output(&self, mut room: &mut [u8]) -> usize {
        let (mut pieces, mut count, size) = ([RawBytes::NONE; MAX_PIECES], MAX_PIECES, room.len());
        call!(
            self,
            transport_socket_write_buffer_get_slices(pieces.as_mut_ptr(), &mut count)
        );
        for piece in pieces.iter().take(count) {
            // SAFETY: invariant 3. Writing to a slice takes what fits, and cannot fail.
            let _ = std::io::Write::write(&mut room, unsafe { piece.get() });
        }
        size - room.len()
    }

    pub fn drop_output(&self, size: usize) {
        call!(self, transport_socket_write_buffer_drain(size));
    }
}
