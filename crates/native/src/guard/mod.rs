//! The network filter. It shows one connection's bytes to the core's guard, and does what that says.
//! A request holds a [`GuardPin`] for as long as its client's leaving must be hidden.
//!
//! TCP resets reach no filter. `transport` hides them, or else `shield` does, as under TLS. `relief`
//! keeps a pinned request's response coming while its client does not read.

mod relief;
mod shield;
mod transport;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};

use idempotency_core::guard::{Guard, Posture, candidates};
use rustc_hash::FxHashMap;

use crate::abi::{Alarm, Direction, EnvoyConnection, EnvoyStream};
use crate::now;
use crate::properties::connection_id;
use relief::Relief;
pub use relief::wait_if_congested;
use shield::Shield;
pub use shield::ShieldUse;
pub use transport::Transport;

/// More than the parts of Envoy that can stop one connection's reading.
const MAX_STOPS: u8 = 16;

thread_local! {
    /// By Envoy's id, which is all that a stream knows of its connection.
    static OPEN: RefCell<FxHashMap<u64, Rc<GuardedConnection>>> = RefCell::default();
    /// Those whose input waits for a place among the open streams, or whose output is congested.
    /// Each tick tries them again.
    static STALLED: RefCell<FxHashMap<u64, Weak<GuardedConnection>>> = RefCell::default();
    /// The HTTP/2 streams that the codec is opening now.
    static NEW_STREAMS: RefCell<Option<Rc<NewStreams>>> = const { RefCell::new(None) };
}

/// The HTTP/2 streams that one read opens. Envoy tells a filter no stream id, but makes the filters
/// in the streams' order, so counting them matches the two.
struct NewStreams {
    connection: u64,
    streams: Vec<u32>,
    filters: Cell<usize>,
}

/// A filter's place among those that Envoy made for the new streams of one read.
pub struct StreamPosition(Rc<NewStreams>, usize);

impl StreamPosition {
    /// For a filter that is being made.
    pub fn of(stream: &EnvoyStream) -> Option<Self> {
        let new_streams = NEW_STREAMS.with_borrow(Clone::clone)?;
        if connection_id(stream).is_some_and(|id| id != new_streams.connection) {
            return None;
        }
        let index = new_streams.filters.replace(new_streams.filters.get() + 1);
        Some(Self(new_streams, index))
    }
}

fn connection_of(stream: &EnvoyStream) -> Option<Rc<GuardedConnection>> {
    let id = connection_id(stream)?;
    OPEN.with_borrow(|open| open.get(&id).cloned())
}

/// A request's connection, and the HTTP/2 streams that it may be on. `None` if it has no guard.
fn locate(
    stream: &EnvoyStream,
    position: Option<&StreamPosition>,
) -> Option<(Rc<GuardedConnection>, Vec<u32>)> {
    let guarded = connection_of(stream)?;
    let streams = match position {
        Some(StreamPosition(new, index)) if new.connection == guarded.id.get() => {
            candidates(&new.streams, new.filters.get(), *index).to_vec()
        }
        _ => Vec::new(),
    };
    Some((guarded, streams))
}

/// Sends `100 Continue`, which Envoy gives an HTTP filter no way to do. False if it cannot.
pub fn send_continue(stream: &EnvoyStream, position: Option<&StreamPosition>) -> bool {
    let send = || {
        let (guarded, streams) = locate(stream, position)?;
        let bytes = guarded.guard.borrow().interim_response(&streams)?;
        guarded.connection.write(&bytes);
        Some(())
    };
    send().is_some()
}

pub struct GuardedConnection {
    pub connection: EnvoyConnection,
    id: Cell<u64>,
    guard: RefCell<Guard>,
    posture: Cell<Posture>,
    transport: Option<Rc<Transport>>,
    shield: Shield,
    relief: Relief,
    alarm: OnceCell<Option<Alarm>>,
}

impl GuardedConnection {
    pub fn new(connection: EnvoyConnection) -> Self {
        let (mut guard, transport) = (Guard::default(), Transport::of_new_connection());
        guard.resets_are_ends = transport.is_some();
        Self {
            connection,
            id: u64::MAX.into(),
            guard: guard.into(),
            transport,
            posture: Cell::default(),
            shield: Shield::default(),
            relief: Relief::default(),
            alarm: OnceCell::new(),
        }
    }

    pub fn on_open(self: &Rc<Self>) -> bool {
        self.id.set(self.connection.id());
        if let Some(transport) = &self.transport {
            transport.keep_within(self.connection.buffer_limit());
        }
        OPEN.with_borrow_mut(|open| open.insert(self.id.get(), Rc::clone(self)));
        true
    }

    pub fn on_close(&self) {
        // A connection can outlast its thread's storage.
        let _ = OPEN.try_with(|open| open.borrow_mut().remove(&self.id.get()));
        self.relief.forget();
    }

    /// Like `on_open` and `on_write`, this returns whether the next filter is to run.
    pub fn on_read(self: &Rc<Self>, end: bool) -> bool {
        let mut guard = self.guard.borrow_mut();
        if guard.is_http1() && !end {
            NEW_STREAMS.take();
            return true;
        }
        let edited = (self.connection).look(Direction::Read, |pieces| guard.on_read(now(), pieces));
        if end {
            guard.on_end_of_input();
            self.catch_up_later();
        }
        drop(guard);
        if let Some(input) = edited {
            self.connection.replace_input(&input);
        }
        self.announce_streams();
        self.take_posture();
        true
    }

    pub fn on_write(self: &Rc<Self>) -> bool {
        let mut guard = self.guard.borrow_mut();
        if !guard.is_http1() {
            (self.connection).look(Direction::Write, |pieces| guard.on_write(pieces));
        }
        if guard.is_stalled() {
            self.catch_up_later();
        }
        let has_left = guard.has_left();
        drop(guard);
        if has_left {
            self.connection.discard_output();
        }
        !has_left
    }

    /// More than the buffer limit waits to be written.
    pub fn on_congested(self: &Rc<Self>) -> bool {
        if self.posture.get().stays_open && !self.relief.is_on() {
            self.catch_up_later();
        }
        true
    }

    /// Gives the codec the input that was held back. That runs the codec, so this must not be
    /// called from inside it.
    pub fn catch_up(self: &Rc<Self>) {
        let input = self.guard.borrow_mut().take_input(now());
        if !input.is_empty() {
            self.announce_streams();
            self.connection.inject(&input);
        }
        self.take_posture();
        if self.posture.get().closes {
            self.connection.close();
        }
        (self.relief).update(&self.connection, self.posture.get().stays_open);
        if self.relief.is_on() {
            self.retry_on_tick();
        }
    }

    fn retry_on_tick(self: &Rc<Self>) {
        STALLED.with_borrow_mut(|all| all.insert(self.id.get(), Rc::downgrade(self)));
    }

    fn catch_up_later(&self) {
        if let Some(alarm) = self.alarm.get_or_init(|| self.connection.alarm()) {
            alarm.ring();
        }
    }

    fn announce_streams(&self) {
        let streams = self.guard.borrow_mut().take_opened();
        NEW_STREAMS.set((!streams.is_empty()).then(|| {
            Rc::new(NewStreams {
                connection: self.id.get(),
                streams,
                filters: 0.into(),
            })
        }));
    }

    /// Half-close is set first, because Envoy looks at it when reading stops or starts.
    fn take_posture(self: &Rc<Self>) {
        let guard = self.guard.borrow();
        let (new, is_stalled) = (guard.posture(), guard.is_stalled());
        drop(guard);
        let old = self.posture.replace(new);
        if new.stays_open != old.stays_open {
            self.connection.allow_half_close(new.stays_open);
            if let Some(transport) = &self.transport {
                transport.hides_resets.set(new.stays_open);
            }
        }
        if new.stays_open && !old.stays_open {
            self.restart_others_stops();
        }
        if new.stops_reading != old.stops_reading {
            self.connection.stop_reading(new.stops_reading);
        }
        if is_stalled {
            self.retry_on_tick();
        }
    }

    /// The codec stops reading when it finds bytes after an HTTP/1 request. Envoy then watches for
    /// a close, unless half-close was allowed before. So each stop is taken back and made again.
    fn restart_others_stops(&self) {
        let mut stops = 0;
        while self.connection.is_stopped() && stops < MAX_STOPS {
            self.connection.stop_reading(false);
            stops += 1;
        }
        (0..stops).for_each(|_| self.connection.stop_reading(true));
    }
}

/// A connection stalls only while a request is pinned, and that request's worker is ticking.
pub fn on_tick() {
    for guarded in STALLED.take().values().filter_map(Weak::upgrade) {
        guarded.catch_up();
    }
}

/// Until it is released, the connection's guard hides this request's client leaving.
pub struct GuardPin {
    guarded: Rc<GuardedConnection>,
    streams: Vec<u32>,
}

impl GuardPin {
    /// `None` if the connection has no guard.
    pub fn new(stream: &EnvoyStream, position: Option<&StreamPosition>) -> Option<Self> {
        let (guarded, streams) = locate(stream, position)?;
        guarded.guard.borrow_mut().pin(&streams);
        guarded.take_posture();
        if guarded.connection.is_congested() {
            guarded.catch_up_later();
        }
        Some(Self { guarded, streams })
    }

    /// Call this before any of the response is written.
    pub fn start_stream(&self) {
        self.guarded.guard.borrow_mut().start_stream();
        self.guarded.take_posture();
    }

    pub fn client_may_have_left(&self) -> bool {
        self.guarded.guard.borrow().may_have_left(&self.streams)
    }

    /// Ends the pin. What it hid is passed on soon, or by [`GuardedConnection::catch_up`].
    pub fn release(self) -> Rc<GuardedConnection> {
        let guarded = self.guarded;
        let mut guard = guarded.guard.borrow_mut();
        guard.unpin(&self.streams);
        if guard.has_input() || guard.has_left() || guarded.relief.is_on() {
            guarded.catch_up_later();
        }
        drop(guard);
        guarded.take_posture();
        guarded
    }
}
