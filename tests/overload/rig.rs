//! One Envoy worker, a Redis and the service, and what the clients have sent and got.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::json;

use crate::client::{Answer, Caller, Client, Operation};
use crate::ledger::{Ledger, Work};
use crate::support::{Config, Envoy, Redis};

#[derive(Clone, Copy)]
pub struct Plan {
    pub short: bool,
    /// How long a steady load lasts.
    pub duration: Duration,
    /// New keys a second, when last measured.
    pub capacity: f64,
}

/// The answers that one caller got.
#[derive(Clone, Default)]
pub struct Tally {
    pub served_at: Vec<Instant>,
    pub refusals: BTreeMap<String, usize>,
}

impl Tally {
    pub fn served(&self) -> usize {
        self.served_at.len()
    }

    pub fn answers(&self) -> usize {
        self.served() + self.refusals.values().sum::<usize>()
    }
}

#[derive(Clone, Default)]
pub struct Book {
    /// By id, each with whether it was ever served.
    pub operations: Vec<(Operation, bool)>,
    pub noisy: Tally,
    pub quiet: Tally,
}

pub struct Rig {
    pub plan: Plan,
    pub envoy: Envoy,
    pub redis: Redis,
    pub ledger: Arc<Ledger>,
    pub book: Mutex<Book>,
}

/// A request of 1 KiB, answered at once with 1 KiB. [`Rig::issue`] gives it an id.
pub fn payment(caller: Caller) -> Operation {
    Operation {
        id: 0,
        caller,
        path: "/pay",
        work: Work {
            held: false,
            millis: 0,
            response_size: 1024,
        },
        body: Bytes::from_static(&[b'x'; 1024]),
        withheld: 0,
    }
}

impl Rig {
    /// `envoy/redis.yaml` without its access log, and with a route for each policy in use.
    pub async fn start(plan: Plan, configure: fn(Config) -> Config) -> Arc<Rig> {
        let (ledger, redis) = (Ledger::start(), Redis::single().start().await);
        let config = Config::shipped("envoy/redis.yaml")
            .upstream(ledger.port)
            .redis(&redis.ports())
            .edit_http(|manager| manager["access_log"] = json!([]))
            .settings(json!({"routes": [
                {"match": {"path": "/wait"}, "on_concurrent": "wait", "max_wait": "50s"},
                {"match": {"path": "/json"}, "fingerprint": "json"},
                {"match": {"path": "/upload"}, "max_request_size": "32MiB"},
            ]}));
        let rig = Arc::new(Rig {
            plan,
            envoy: configure(config).start().await,
            redis,
            ledger,
            book: Mutex::default(),
        });
        let mut client = rig.client();
        for _ in 0..100 {
            let answer = client.send(&rig.issue(&payment(Caller::Tester))).await;
            assert_eq!(answer, Answer::Ran, "while warming up");
        }
        rig
    }

    pub fn client(&self) -> Client {
        Client::new(self.envoy.port)
    }

    /// A copy of `template` with a new key.
    pub fn issue(&self, template: &Operation) -> Operation {
        let operations = &mut self.book.lock().unwrap().operations;
        let operation = Operation {
            id: operations.len(),
            ..template.clone()
        };
        operations.push((operation.clone(), false));
        operation
    }

    pub async fn send(&self, client: &mut Client, operation: &Operation) {
        self.record(operation, client.send(operation).await);
    }

    pub fn record(&self, operation: &Operation, answer: Answer) {
        let book = &mut *self.book.lock().unwrap();
        let tally = match operation.caller {
            Caller::Noisy => &mut book.noisy,
            Caller::Quiet => &mut book.quiet,
            Caller::Tester => return,
        };
        match answer {
            Answer::Refused(code) => *tally.refusals.entry(code).or_default() += 1,
            Answer::Ran | Answer::Replayed => {
                tally.served_at.push(Instant::now());
                book.operations[operation.id].1 = true;
            }
        }
    }

    /// False if Envoy's stats do not meet `condition` within `patience`.
    pub async fn reaches(
        &self,
        patience: Duration,
        condition: impl Fn(&BTreeMap<String, u64>) -> bool,
    ) -> bool {
        let deadline = Instant::now() + patience;
        while !condition(&self.envoy.stats().await) {
            if Instant::now() > deadline {
                return false;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        true
    }
}
