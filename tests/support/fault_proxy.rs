//! A TCP proxy that mistreats the traffic to one server.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::{Task, free_port, serve};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    DelayReplies(Duration),
    /// Requests arrive late, even if their sender has gone by then.
    DelayRequests(Duration),
    /// The server acts on each request, and nobody hears of it.
    DropReplies,
    /// Connections stay open, and nothing passes.
    Blackhole,
    /// Connections are closed, new ones at once.
    Disconnect,
    /// This fault begins as a claim passes. Any sooner, it could strike one of the worker's polls,
    /// and the claim would never be sent.
    FromNextClaim(&'static Fault),
}

/// Only a claim has this argument.
const CLAIM: &[u8] = b"\r\nNX\r\n";

pub struct FaultProxy {
    pub port: u16,
    fault: watch::Sender<Fault>,
    target: watch::Sender<u16>,
    _server: Task,
}

impl FaultProxy {
    pub fn start(target_port: u16) -> FaultProxy {
        let port = free_port();
        let fault = watch::Sender::new(Fault::None);
        let faults = fault.clone();
        let (target, targets) = watch::channel(target_port);
        let server = serve(port, move |client| {
            relay(client, *targets.borrow(), faults.clone())
        });
        FaultProxy {
            port,
            fault,
            target,
            _server: server,
        }
    }

    /// For new connections only.
    pub fn lead_to(&self, port: u16) {
        self.target.send_replace(port);
    }

    /// Applies to open connections too. One that has lost bytes is closed when its fault ends.
    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.set(Fault::Disconnect);
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Requests,
    Replies,
}

async fn relay(client: TcpStream, target_port: u16, faults: watch::Sender<Fault>) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", target_port)).await else {
        return;
    };
    server.set_nodelay(true).ok();
    let (from_client, to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    tokio::join!(
        pump(from_client, to_server, Direction::Requests, faults.clone()),
        pump(from_server, to_client, Direction::Replies, faults),
    );
}

/// Reading and writing are apart, so that the delays of pipelined chunks do not add up.
async fn pump(
    mut source: OwnedReadHalf,
    mut sink: OwnedWriteHalf,
    direction: Direction,
    switch: watch::Sender<Fault>,
) {
    let mut faults = switch.subscribe();
    let (queue, mut queued) = mpsc::channel::<(Option<Instant>, Vec<u8>)>(1024);
    let read = async move {
        let mut buffer = vec![0; 64 * 1024];
        let mut lost_to = None;
        loop {
            let ends = |fault: &Fault| {
                *fault == Fault::Disconnect || lost_to.is_some_and(|cause| cause != *fault)
            };
            let count = tokio::select! {
                biased;
                _ = faults.wait_for(ends) => return,
                count = source.read(&mut buffer) => count.unwrap_or(0),
            };
            if count == 0 {
                return;
            }
            switch.send_if_modified(|fault| match *fault {
                Fault::FromNextClaim(next) if has_claim(&buffer[..count]) => {
                    *fault = *next;
                    true
                }
                _ => false,
            });
            let fault = *faults.borrow();
            let due = match (fault, direction) {
                (Fault::Blackhole, _) | (Fault::DropReplies, Direction::Replies) => {
                    lost_to = Some(fault);
                    continue;
                }
                _ if lost_to.is_some() => return,
                (Fault::DelayReplies(delay), Direction::Replies)
                | (Fault::DelayRequests(delay), Direction::Requests) => {
                    Some(Instant::now() + delay)
                }
                _ => None,
            };
            if queue.send((due, buffer[..count].to_vec())).await.is_err() {
                return;
            }
        }
    };
    let write = async move {
        while let Some((due, bytes)) = queued.recv().await {
            if let Some(due) = due {
                tokio::time::sleep_until(due).await;
            }
            if sink.write_all(&bytes).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(read, write);
}

fn has_claim(bytes: &[u8]) -> bool {
    bytes.windows(CLAIM.len()).any(|part| part == CLAIM)
}
