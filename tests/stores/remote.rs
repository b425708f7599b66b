//! A Redis store as a worker sees it, and what becomes of its operations and calls.

use std::sync::Arc;

use idempotency_core::config::Config;
use idempotency_core::model::{Callout, Millis, RecordId};
use idempotency_core::store::redis::{RedisValue, StoreReply};
use idempotency_core::store::{
    self, Answer, Command, Operation, Output, Store, StoreError, StoreResult, Ticket, Write,
};
use serde_json::{Value, json};

use crate::commands::HOUR;
use crate::no_shared_data::NoSharedData;

pub struct Remote {
    pub store: Box<dyn Store>,
    submitted: u64,
}

impl Remote {
    pub fn open(mut settings: Value) -> Self {
        settings["store"] = json!({"redis": {"cluster": "store", "topology": "single"}});
        let config = Config::parse(settings.to_string().as_bytes()).unwrap();
        let store = store::open(&config, NoSharedData);
        Self {
            store,
            submitted: 0,
        }
    }

    /// Queues commands whose deadline no test reaches.
    pub fn push(&mut self, commands: impl IntoIterator<Item = (RecordId, Command)>) {
        for (record, command) in commands {
            self.push_until(HOUR, record, command);
        }
    }

    fn push_until(&mut self, deadline: Millis, record: RecordId, command: Command) {
        self.submitted += 1;
        let ticket = Ticket {
            stream: None,
            serial: self.submitted,
        };
        self.store.submit(Operation {
            ticket,
            record,
            command,
            deadline,
        });
    }

    pub fn answer(&mut self, serial: u64, value: RedisValue) {
        let reply = StoreReply::answered(vec![value]);
        self.store.on_reply(0, serial, reply);
    }

    /// The new results, in the order in which their commands were queued.
    pub fn results(&mut self) -> Vec<StoreResult> {
        let mut results = Vec::new();
        while let Some(output) = self.store.next_output(0) {
            if let Output::Result(ticket, result) = output {
                results.push((ticket, result));
            }
        }
        results.sort_by_key(|it| it.0);
        results.into_iter().map(|it| it.1).collect()
    }
}

pub fn write_of(size: usize) -> Write {
    Write {
        value: Arc::new(vec![b'x'; size]),
        expires_in: HOUR,
    }
}

const ID: RecordId = RecordId([0; 32]);

#[test]
fn a_call_whose_reply_never_comes_ends_at_its_deadline_and_only_once() {
    let mut remote = Remote::open(json!({"store_timeout": "500ms"}));
    remote.push_until(500, ID, Command::Create(write_of(1)));
    let (serial, call) = remote.store.next_call(0, 0).unwrap();
    assert_eq!(call.timeout, 500);

    remote.store.on_tick(500 + Callout::GRACE - 1);
    assert_eq!(remote.results(), []);
    assert!(!remote.store.is_idle());
    remote.store.on_tick(500 + Callout::GRACE);
    assert_eq!(remote.results(), [Err(StoreError::MaybeApplied)]);
    assert!(remote.store.is_idle());

    remote.answer(serial, RedisValue::Nil);
    assert_eq!(remote.results(), []);
}

#[test]
fn an_operation_that_is_overdue_before_it_goes_out_is_never_sent() {
    let mut remote = Remote::open(json!({}));
    remote.push_until(500, ID, Command::Create(write_of(1)));
    assert!(remote.store.next_call(500, 0).is_none());
    assert_eq!(remote.results(), [Err(StoreError::NotApplied)]);
    assert!(remote.store.is_idle());
}

#[test]
fn last_writes_go_out_before_claims() {
    // Each of these fills a call.
    let write = write_of(256 << 10);
    let mut remote = Remote::open(json!({}));
    remote.push([
        (ID, Command::Create(write.clone())),
        (ID, Command::Swap(write, None)),
    ]);
    for (name, reply) in [
        ("EVALSHA", RedisValue::Bytes(b"W".into())),
        ("SET", RedisValue::Nil),
    ] {
        let (serial, call) = remote.store.next_call(0, 0).unwrap();
        assert_eq!(call.commands.len(), 1);
        call.commands[0].with_words(|words| assert_eq!(words[0], name.as_bytes()));
        remote.answer(serial, reply);
        assert_eq!(remote.results(), [Ok(Answer::Written)]);
    }
}
