//! Hides TCP resets from Envoy, which closes a connection at one before any filter hears of it.
//!
//! While the shield is up, the kernel drops the connection's resets, so a client that has gone looks
//! like one that does not read. The first write after it is lowered brings another reset.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::OnceLock;

use idempotency_core::model::Millis;

use super::{GuardedConnection, connection_of};
use crate::abi::{ClientSocket, EnvoyStream, LogLevel, log};
use crate::now;

/// Raising and lowering it takes some 20 microseconds. So past this many, a connection is shielded
/// only for streams and slow requests.
const CHEAP_RAISES: u32 = 64;
/// Bounds a worker's search for sockets, to about a tenth of its time.
const PROBES_PER_SECOND: u32 = 250_000;

const REFUSED: &str = "the kernel refuses socket filters, so a TCP reset under HTTP/2 or during a \
    stream leaves its request's outcome unknown. Recent kernels allow them only with CAP_NET_ADMIN. \
    A listener without TLS can have the guard's transport socket instead, as in envoy/native.yaml";

/// Whether the kernel allowed the process's first filter.
static IS_ALLOWED: OnceLock<bool> = OnceLock::new();

thread_local! {
    /// A second, and how many descriptors have been looked at in it.
    static PROBES: Cell<(Millis, u32)> = const { Cell::new((0, 0)) };
}

#[derive(Default)]
pub struct Shield {
    /// Looked for once.
    socket: OnceCell<Option<ClientSocket>>,
    is_up: Cell<bool>,
    users: Cell<usize>,
    raises: Cell<u32>,
}

/// One request's need for its connection's shield.
pub struct ShieldUse(Rc<GuardedConnection>);

impl ShieldUse {
    /// `None` if the connection has no guard, or has our transport socket and so needs no shield.
    pub fn new(stream: &EnvoyStream) -> Option<Self> {
        let guarded = connection_of(stream).filter(|guarded| guarded.transport.is_none())?;
        guarded.shield.users.update(|users| users + 1);
        Some(Self(guarded))
    }

    /// False if the request must ask again, should it prove slow.
    pub fn raise_if_cheap(&self) -> bool {
        let is_cheap = self.0.shield.raises.get() < CHEAP_RAISES;
        if is_cheap {
            self.raise();
        }
        is_cheap
    }

    pub fn raise(&self) {
        let shield = &self.0.shield;
        if shield.is_up.get() || IS_ALLOWED.get() == Some(&false) {
            return;
        }
        let Some(socket) = self.socket() else { return };
        let is_up = socket.drop_resets();
        if IS_ALLOWED.set(is_up).is_ok() && !is_up {
            log(LogLevel::Warn, REFUSED);
        }
        shield.is_up.set(is_up);
        shield.raises.update(|raises| raises.saturating_add(1));
    }

    /// `is_cancelled` if nothing more may be written for the request.
    pub fn end(self, is_cancelled: bool) {
        let (shield, connection) = (&self.0.shield, &self.0.connection);
        shield.users.update(|users| users.saturating_sub(1));
        if shield.users.get() > 0 || !shield.is_up.take() {
            return;
        }
        let Some(socket) = self.socket() else { return };
        socket.allow_resets();
        // A reset may have been dropped, and only a write brings another.
        let probe = self.0.guard.borrow().probe();
        if let Some(probe) = probe.filter(|_| is_cancelled) {
            connection.write(probe);
        }
    }

    fn socket(&self) -> Option<ClientSocket> {
        let connection = Some(&self.0.connection).filter(|connection| !connection.has_ended())?;
        let find = || {
            let second = now() / 1000;
            ClientSocket::find(connection.peer()?, || may_probe(second))
        };
        (self.0.shield.socket.get_or_init(find)).filter(|socket| socket.is_connected())
    }
}

fn may_probe(second: Millis) -> bool {
    let (counted, probes) = PROBES.get();
    let probes = if counted == second { probes + 1 } else { 1 };
    PROBES.set((second, probes));
    probes <= PROBES_PER_SECOND
}
