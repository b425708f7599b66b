//! Clients that retry, race themselves and hang up, and a tally of all that they see.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::keys::Keys;
use super::ledger::Ledger;
use crate::{Connection, PATIENCE};

const CLIENTS: usize = 128;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

pub const FRESH: &str = "first response";
pub const REPLAY: &str = "replay";
pub const WRONG: &str = "wrong response";
pub const UNKNOWN: &str = "outcome-unknown";
const ASK_AGAIN: &str = "outcome-unknown, for now";
pub const MISMATCH: &str = "caller-mismatch";
pub const UNAVAILABLE: &str = "store-unavailable";
pub const BROKEN: &str = "broken connection";
pub const TIMED_OUT: &str = "timed out";

pub type Tally = BTreeMap<String, u64>;

pub struct Traffic {
    ports: [u16; 2],
    ledger: Arc<Ledger>,
    keys: Keys,
    started: AtomicU64,
    stopping: AtomicBool,
    seen: Mutex<Tally>,
}

/// What a last retry of every operation got, once the faults were over.
#[derive(Debug, Default)]
pub struct Audit {
    pub replayed: u64,
    pub unknown_and_ran: u64,
    pub unknown_and_never_ran: u64,
    /// Unknown while its owner was late, then rightly released, and now run for the first time.
    pub freed_and_first_run: u64,
    /// Answered some other way, although it had been settled before.
    pub forgotten: u64,
}

impl Traffic {
    pub fn start(ports: [u16; 2], ledger: &Arc<Ledger>, keys: Keys) -> (Arc<Traffic>, JoinSet<()>) {
        let traffic = Arc::new(Traffic {
            ports,
            ledger: ledger.clone(),
            keys,
            started: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            seen: Mutex::default(),
        });
        let clients = (0..CLIENTS).map(|_| Client::new(&traffic).run()).collect();
        (traffic, clients)
    }

    pub fn operations(&self) -> u64 {
        self.started.load(Relaxed)
    }

    pub fn operations_with_random_keys(&self) -> u64 {
        (0..self.operations())
            .filter(|operation| Keys::is_random(*operation))
            .count() as u64
    }

    pub fn tally(&self) -> Tally {
        self.seen.lock().unwrap().clone()
    }

    pub fn count(&self, answer: &str) -> u64 {
        self.seen.lock().unwrap().get(answer).copied().unwrap_or(0)
    }

    /// Lets each client settle its operation, then retries every operation once more.
    pub async fn audit(self: &Arc<Self>, clients: JoinSet<()>) -> Audit {
        self.stopping.store(true, Relaxed);
        clients.join_all().await;
        let auditors = (0..CLIENTS as u64).map(|first| {
            let (mut client, operations) = (Client::new(self), self.operations());
            async move {
                let mut answers = Vec::new();
                for operation in (first..operations).step_by(CLIENTS) {
                    let had_run = client.traffic.ledger.has_run(operation);
                    answers.push((had_run, client.settle(operation).await));
                }
                answers
            }
        });
        let answers = auditors.collect::<JoinSet<_>>().join_all().await;
        let mut audit = Audit::default();
        for (had_run, answer) in answers.into_iter().flatten() {
            *match &answer[..] {
                REPLAY => &mut audit.replayed,
                UNKNOWN if had_run => &mut audit.unknown_and_ran,
                UNKNOWN => &mut audit.unknown_and_never_ran,
                FRESH if !had_run => &mut audit.freed_and_first_run,
                _ => &mut audit.forgotten,
            } += 1;
        }
        audit
    }

    /// One attempt, and what came of it.
    async fn attempt(&self, line: &mut Line, operation: u64, patience: Duration) -> String {
        let sent = self.keys.credentials(operation);
        let exchange = async {
            let mut connection = match line.connection.take() {
                Some(open) => open,
                None => Connection::open(line.port, false).await.ok()?,
            };
            let response = connection
                .send(&Keys::request(operation, &sent))
                .await
                .ok()?;
            line.connection = Some(connection);
            Some(response)
        };
        let answer = match timeout(patience, exchange).await {
            Err(_) if patience < CLIENT_TIMEOUT => "hung up".into(),
            Err(_) => TIMED_OUT.into(),
            Ok(None) => BROKEN.into(),
            Ok(Some(response)) => match (response.status, response.replayed()) {
                (201, _) if !self.ledger.vouches_for(operation, &sent, &response) => WRONG.into(),
                (201, true) => REPLAY.into(),
                (201, false) => FRESH.into(),
                (_, true) => WRONG.into(),
                (502, false) if response.header("retry-after").is_some() => ASK_AGAIN.into(),
                (status, false) => response.code().unwrap_or(format!("status {status}")),
            },
        };
        *self.seen.lock().unwrap().entry(answer.clone()).or_default() += 1;
        answer
    }
}

struct Line {
    port: u16,
    connection: Option<Connection>,
}

struct Client {
    traffic: Arc<Traffic>,
    lines: [Line; 2],
}

impl Client {
    fn new(traffic: &Arc<Traffic>) -> Client {
        Client {
            traffic: traffic.clone(),
            lines: traffic.ports.map(|port| Line {
                port,
                connection: None,
            }),
        }
    }

    async fn run(mut self) {
        let traffic = self.traffic.clone();
        while !traffic.stopping.load(Relaxed) {
            let operation = traffic.started.fetch_add(1, Relaxed);
            match fastrand::u8(..100) {
                0..10 => {
                    let lines = self.lines.iter_mut();
                    join_all(lines.map(|line| traffic.attempt(line, operation, CLIENT_TIMEOUT)))
                        .await;
                }
                10..12 => {
                    let patience = Duration::from_millis(fastrand::u64(..50));
                    traffic.attempt(self.any_line(), operation, patience).await;
                }
                _ => {}
            }
            self.settle(operation).await;
        }
    }

    /// Retries with the same key until the answer is final. After `caller-mismatch` it goes on too,
    /// until it comes upon the token that the operation ran with.
    async fn settle(&mut self, operation: u64) -> String {
        let (traffic, started) = (self.traffic.clone(), Instant::now());
        let mut pause = Duration::from_millis(10);
        loop {
            let line = self.any_line();
            let answer = traffic.attempt(line, operation, CLIENT_TIMEOUT).await;
            if [FRESH, REPLAY, WRONG, UNKNOWN].contains(&&answer[..]) {
                return answer;
            }
            let stuck = started.elapsed() > PATIENCE;
            assert!(!stuck, "operation {operation} is stuck at {answer}");
            // Waiting cures no mismatch; another token does.
            if answer != MISMATCH {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(300));
            }
        }
    }

    fn any_line(&mut self) -> &mut Line {
        &mut self.lines[fastrand::usize(..2)]
    }
}
