//! The service, and the judge of what happened. A run counts as soon as its headers arrive.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpSocket;

use crate::{Error, Response, free_port};

pub const OPERATION_HEADER: &str = "x-operation";
pub const LOOKUP_PATH: &str = "/outcomes/{run}";
const OUTCOME_HEADER: &str = "idempotency-outcome";
const RECEIPT_HEADER: &str = "x-receipt";

#[derive(Default)]
struct Entry {
    declined: bool,
    runs: Vec<Run>,
}

#[derive(Clone)]
struct Run {
    began: Instant,
    receipt: u64,
    credentials: String,
}

#[derive(Default)]
pub struct Ledger {
    pub port: u16,
    /// While set, a run's connection is dropped in place of its answer.
    pub resetting: AtomicBool,
    pub resets: AtomicU64,
    asked: AtomicU64,
    fenced: AtomicU64,
    entries: Mutex<HashMap<u64, Entry>>,
    /// The receipt of each run id. A lookup fences one that has none.
    receipts: Mutex<HashMap<String, Option<u64>>>,
}

impl Ledger {
    /// An operation that is declined every time, and so never runs.
    pub const PROBE: u64 = u64::MAX;

    /// Serves until the test's runtime ends.
    pub fn start() -> Arc<Ledger> {
        let ledger = Arc::new(Ledger {
            port: free_port(),
            ..Ledger::default()
        });
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], ledger.port).into()).unwrap();
        let (listener, shared) = (socket.listen(4096).unwrap(), ledger.clone());
        tokio::spawn(async move {
            loop {
                let (socket, _) = listener.accept().await.unwrap();
                let ledger = shared.clone();
                let service = service_fn(move |request| ledger.clone().answer(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        ledger
    }

    async fn answer(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
    ) -> Result<hyper::Response<Full<Bytes>>, Error> {
        let run = request.headers().get("idempotency-run");
        let run = run
            .map(|value| value.to_str())
            .transpose()?
            .map(String::from);
        if request.method() == "GET" {
            return self.look_up(run.ok_or("a lookup without a run id")?);
        }
        let operation = request.headers()[OPERATION_HEADER].to_str()?.parse()?;
        let credentials = request.headers().get("authorization");
        let credentials = credentials.map_or(Ok(""), |value| value.to_str())?;
        let receipt = self.run_unless_fenced(operation, credentials, run);
        request.into_body().collect().await?;
        let response = hyper::Response::builder();
        let Some(receipt) = receipt else {
            return Ok(response.status(429).body(Full::default())?);
        };
        // A few runs last long enough to have their leases renewed.
        let longest = if receipt % 500 == 0 { 4000 } else { 10 };
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..longest))).await;
        if self.resetting.load(Relaxed) {
            self.resets.fetch_add(1, Relaxed);
            return Err("reset".into());
        }
        let response = response.status(201).header(RECEIPT_HEADER, receipt);
        Ok(response.body(body(receipt).into())?)
    }

    fn look_up(&self, run: String) -> Result<hyper::Response<Full<Bytes>>, Error> {
        let response = hyper::Response::builder();
        let receipt = *self.receipts.lock().unwrap().entry(run).or_default();
        self.asked.fetch_add(1, Relaxed);
        self.fenced.fetch_add(receipt.is_none().into(), Relaxed);
        Ok(match receipt {
            Some(receipt) => (response.status(201).header(RECEIPT_HEADER, receipt))
                .header(OUTCOME_HEADER, "completed")
                .body(body(receipt).into())?,
            None => (response.header(OUTCOME_HEADER, "not-run")).body(Full::default())?,
        })
    }

    fn run_unless_fenced(
        &self,
        operation: u64,
        credentials: &str,
        run: Option<String>,
    ) -> Option<u64> {
        let Some(run) = run else {
            return self.record(operation, credentials);
        };
        let mut receipts = self.receipts.lock().unwrap();
        *receipts
            .entry(run)
            .or_insert_with(|| self.record(operation, credentials))
    }

    /// Now and then an operation is declined once without running, which must free its key.
    fn record(&self, operation: u64, credentials: &str) -> Option<u64> {
        let mut entries = self.entries.lock().unwrap();
        let entry = entries.entry(operation).or_default();
        let declines =
            operation.is_multiple_of(37) && !std::mem::replace(&mut entry.declined, true);
        if declines || operation == Self::PROBE {
            return None;
        }
        let receipt = fastrand::u64(..);
        entry.runs.push(Run {
            began: Instant::now(),
            receipt,
            credentials: credentials.into(),
        });
        Some(receipt)
    }

    /// How many there were, and how many of them were answered not-run.
    pub fn lookups(&self) -> (u64, u64) {
        (self.asked.load(Relaxed), self.fenced.load(Relaxed))
    }

    pub fn has_run(&self, operation: u64) -> bool {
        self.first_run(operation).is_some()
    }

    /// Whether this is exactly what the operation's first run answered, to the same credentials.
    pub fn vouches_for(&self, operation: u64, credentials: &str, response: &Response) -> bool {
        self.first_run(operation).is_some_and(|run| {
            run.credentials == credentials
                && response.header(RECEIPT_HEADER) == Some(&run.receipt.to_string())
                && response.body == body(run.receipt)
        })
    }

    /// Each operation that ran more than once, and when it first did, earliest first.
    pub fn duplicates(&self) -> Vec<(Instant, u64)> {
        let entries = self.entries.lock().unwrap();
        let repeated = entries.iter().filter(|(_, entry)| entry.runs.len() > 1);
        let mut duplicates: Vec<_> = repeated
            .map(|(id, entry)| (entry.runs[0].began, *id))
            .collect();
        duplicates.sort();
        duplicates
    }

    fn first_run(&self, operation: u64) -> Option<Run> {
        let entries = self.entries.lock().unwrap();
        entries.get(&operation)?.runs.first().cloned()
    }
}

fn body(receipt: u64) -> Vec<u8> {
    receipt.to_le_bytes().repeat(1 + receipt as usize % 128)
}
