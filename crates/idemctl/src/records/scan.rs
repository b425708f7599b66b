//! Going through a namespace, shard by shard.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use idempotency_core::model::RecordId;

use super::Records;
use super::entry::{Entry, State, Summary};
use super::selection::Selection;
use crate::exit::Exit;
use crate::server::{CLUSTER_SLOTS, Node};

/// Records are read whole, so this bounds the size of a reply.
const RECORDS_PER_READ: usize = 50;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

struct Scan<'a> {
    records: &'a Records,
    states: &'a [State],
    selection: &'a Selection,
    /// SCAN can give a key twice, so this may get a record twice.
    visit: &'a mut dyn FnMut(&Entry),
    counts: Counts,
    reported: Instant,
}

#[derive(Default)]
pub(super) struct Counts {
    seen: u64,
    unreadable: u64,
}

/// The selected records that are in one of these states, oldest first.
pub(super) fn find(
    records: &Records,
    states: &[State],
    selection: &Selection,
) -> Result<Vec<Summary>> {
    let mut found = BTreeMap::new();
    let Counts { seen, unreadable } = each(records, states, selection, &mut |entry| {
        found.insert(entry.id, entry.summary());
    })?;
    let (count, namespace) = (found.len(), records.namespace());
    eprintln!("{count} of {seen} records in namespace {namespace}");
    if unreadable > 0 {
        eprintln!("warning: {unreadable} unreadable; if they are protected, pass --config");
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by(|a, b| a.started_at.cmp(&b.started_at));
    Ok(found)
}

/// Shows `visit` the same records, one at a time and in no order.
pub(super) fn each(
    records: &Records,
    states: &[State],
    selection: &Selection,
    visit: &mut dyn FnMut(&Entry),
) -> Result<Counts> {
    if records.server.served_slots() != CLUSTER_SLOTS {
        return Err(Exit::StoreFailed.because("some slots of the cluster have no shard"));
    }
    let mut scan = Scan {
        records,
        states,
        selection,
        visit,
        counts: Counts::default(),
        reported: Instant::now(),
    };
    let shards = &records.server.shards;
    for (index, shard) in shards.iter().enumerate() {
        let place = format!("shard {} of {}", index + 1, shards.len());
        let node = &shard.primary;
        (scan.shard(node, &place)).with_context(|| format!("cannot list the records on {node}"))?;
    }
    Ok(scan.counts)
}

impl Scan<'_> {
    fn shard(&mut self, node: &Node, place: &str) -> Result<()> {
        let prefix = format!("{}:", self.records.namespace());
        let escaped = prefix.chars().flat_map(|letter| ['\\', letter]);
        let pattern: String = escaped.chain(['*']).collect();
        let id_of = |key: &Vec<u8>| {
            str::from_utf8(key)
                .ok()?
                .strip_prefix(&prefix)?
                .parse()
                .ok()
        };
        let letters: Option<Vec<_>> = self.states.iter().map(|it| it.letters()).collect();
        let letters = letters.unwrap_or_default().concat();
        let mut connection = node.connect()?;
        let mut cursor = 0;
        loop {
            let mut step = redis::cmd("EVAL");
            step.arg(include_str!("scan.lua")).arg(0).arg(cursor);
            step.arg(&pattern).arg(prefix.len() + 64);
            step.arg(&letters).arg(self.selection.needle());
            let (next, seen, keys): (u64, u64, Vec<Vec<u8>>) = step.query(&mut connection)?;
            let ids: Vec<RecordId> = keys.iter().filter_map(id_of).collect();
            self.counts.seen += seen;
            self.report(place);
            for batch in ids.chunks(RECORDS_PER_READ) {
                for entry in self.records.read_all(&mut connection, batch)? {
                    self.consider(&entry);
                }
                self.report(place);
            }
            if next == 0 {
                return Ok(());
            }
            cursor = next;
        }
    }

    fn consider(&mut self, entry: &Entry) {
        if self.states.contains(&entry.state()) && self.selection.includes(entry) {
            (self.visit)(entry);
        } else if entry.state() == State::Unreadable {
            self.counts.unreadable += 1;
        }
    }

    fn report(&mut self, place: &str) {
        if self.reported.elapsed() >= PROGRESS_INTERVAL {
            self.reported = Instant::now();
            eprintln!("{place}: {} records read so far", self.counts.seen);
        }
    }
}
