//! The guard's transport socket, for a listener without TLS. It moves bytes as Envoy's own does. But
//! while a request is pinned, a TCP reset becomes the end of the input, which the guard can hide.

use std::cell::Cell;
use std::rc::{Rc, Weak};

use crate::abi::{EnvoyTransport, IoResult, Transfer};

/// Envoy's own reads this much at once, or what the connection's buffer limit allows.
const MAX_TRANSFER: usize = 128 << 10;
const MIN_READ: usize = 16 << 10;

thread_local! {
    /// The socket of the connection that Envoy is setting up. Nothing else tells a filter its socket.
    static NEWEST: Cell<Weak<Transport>> = const { Cell::new(Weak::new()) };
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub struct Transport {
    pub socket: EnvoyTransport,
    pub hides_resets: Cell<bool>,
    read_size: Cell<usize>,
    /// A write has failed in secret. Any later one would leave a hole in the output.
    is_broken: Cell<bool>,
    output_has_ended: Cell<bool>,
}

impl Transport {
    pub fn new(socket: EnvoyTransport) -> Rc<Self> {
        let transport = Rc::new(Self {
            socket,
            hides_resets: false.into(),
            read_size: MAX_TRANSFER.into(),
            is_broken: false.into(),
            output_has_ended: false.into(),
        });
        NEWEST.set(Rc::downgrade(&transport));
        transport
    }

    /// For a network filter that is being made. `None` if its connection has another kind of socket.
    pub fn of_new_connection() -> Option<Rc<Self>> {
        NEWEST.take().upgrade()
    }

    /// A limit of 0 is none.
    pub fn keep_within(&self, buffer_limit: u32) {
        if buffer_limit > 0 {
            (self.read_size).set((buffer_limit as usize).clamp(MIN_READ, MAX_TRANSFER));
        }
    }

    /// The connection's filters have been made, so no later one can be its guard.
    pub fn on_connected(&self) {
        NEWEST.take();
        self.socket.report_connected();
    }

    /// The same, for a connection that is refused before it is set up.
    pub fn on_close(&self) {
        let _ = NEWEST.try_with(Cell::take);
    }

    pub fn read(&self) -> IoResult {
        with_scratch(|scratch| {
            let mut result = IoResult::default();
            let scratch = scratch.get_mut(..self.read_size.get()).unwrap_or_default();
            loop {
                match self.unless_broken(|| self.socket.receive(scratch)) {
                    Transfer::WouldBlock => return result,
                    Transfer::Failed if !self.hides_resets.get() => return result.closing(),
                    Transfer::Failed | Transfer::Bytes(0) => {
                        result.input_has_ended = true;
                        return result;
                    }
                    Transfer::Bytes(size) => {
                        self.socket
                            .add_input(scratch.get(..size).unwrap_or_default());
                        result.bytes += size as u64;
                    }
                }
                if self.socket.is_input_full() {
                    self.socket.read_later();
                    return result;
                }
            }
        })
    }

    /// `end` says that nothing follows what is waiting.
    pub fn write(&self, end: bool) -> IoResult {
        with_scratch(|scratch| {
            let mut result = IoResult::default();
            while let size @ 1.. = self.socket.copy_output(scratch) {
                let output = scratch.get(..size).unwrap_or_default();
                match self.unless_broken(|| self.socket.send(output)) {
                    Transfer::Bytes(0) | Transfer::WouldBlock => return result,
                    Transfer::Failed if !self.hides_resets.get() => return result.closing(),
                    // The next read finds the end of the input, and so tells the guard.
                    Transfer::Failed => {
                        self.is_broken.set(true);
                        self.socket.read_later();
                        self.socket.drop_output(usize::MAX);
                    }
                    Transfer::Bytes(size) => {
                        self.socket.drop_output(size);
                        result.bytes += size as u64;
                    }
                }
            }
            if end && !self.output_has_ended.replace(true) {
                self.socket.end_output();
            }
            result
        })
    }

    fn unless_broken(&self, transfer: impl FnOnce() -> Transfer) -> Transfer {
        match self.is_broken.get() {
            true => Transfer::Failed,
            false => transfer(),
        }
    }
}

/// Changing a buffer can make Envoy write again at once, and that write then gets a new scratch.
fn with_scratch<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut scratch = SCRATCH.take();
    scratch.resize(MAX_TRANSFER, 0);
    let result = work(&mut scratch);
    SCRATCH.set(scratch);
    result
}
