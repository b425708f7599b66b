//! Going through a namespace, shard by shard. A script in Redis passes over the records that cannot
//! be wanted, and the rest are read and judged here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use idempotency_core::model::RecordId;
use idempotency_core::store::redis::Node;

use crate::{Entry, Failure, Records, Selection, State, Summary};

/// Records are read whole, so this bounds the size of a reply.
const RECORDS_PER_READ: usize = 50;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// The one that is being read, from 1.
    pub shard: usize,
    pub shards: usize,
    pub seen: u64,
    /// Those that could not be read, and were not asked for.
    pub unreadable: u64,
}

pub struct Found {
    /// Oldest first.
    pub records: Vec<Summary>,
    pub progress: Progress,
}

impl Records {
    /// The selected records that are in one of these states.
    pub fn list(
        &mut self,
        states: &[State],
        selection: &Selection,
        on_progress: impl FnMut(Progress),
    ) -> Result<Found> {
        // By id, since SCAN can give a key twice.
        let mut found = BTreeMap::new();
        let keep = |entry: &Entry| drop(found.insert(entry.id, entry.summary()));
        let progress = self.scan(states, selection, keep, on_progress)?;
        let mut records: Vec<_> = found.into_values().collect();
        records.sort_by(|one, other| one.started_at.cmp(&other.started_at));
        Ok(Found { records, progress })
    }

    /// Shows `visit` the same records, in no order, and some perhaps twice.
    pub(crate) fn scan(
        &mut self,
        states: &[State],
        selection: &Selection,
        mut visit: impl FnMut(&Entry),
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Progress> {
        ensure!(
            self.redis.serves_every_slot(),
            Failure::Server.because("some slots of the cluster have no shard")
        );
        let primaries = self.redis.primaries();
        let mut progress = Progress {
            shards: primaries.len(),
            ..Progress::default()
        };
        for primary in &primaries {
            let address = self.redis.client.address(primary);
            let failed = || format!("cannot list the records on {address}");
            progress.shard += 1;
            let mut cursor = Some(0);
            while let Some(at) = cursor {
                let page = self.page(primary, at, states, selection);
                let page = page.with_context(failed)?;
                (cursor, progress.seen) = (page.next, progress.seen + page.seen);
                for ids in page.candidates.chunks(RECORDS_PER_READ) {
                    let consider = |entry: Entry| {
                        if states.contains(&entry.state()) && selection.includes(&entry) {
                            visit(&entry);
                        } else if entry.state() == State::Unreadable {
                            progress.unreadable += 1;
                        }
                    };
                    self.read_each(ids, consider).with_context(failed)?;
                }
                on_progress(progress);
            }
        }
        Ok(progress)
    }

    fn page(
        &mut self,
        node: &Node,
        cursor: u64,
        states: &[State],
        selection: &Selection,
    ) -> Result<Page> {
        let prefix = format!("{}:", self.namespace());
        let escaped = prefix.chars().flat_map(|letter| ['\\', letter]);
        let pattern: String = escaped.chain(['*']).collect();
        let letters: Option<Vec<_>> = states.iter().map(|state| state.letters()).collect();
        let mut script = redis::cmd("EVAL");
        script.arg(include_str!("scan.lua")).arg(0).arg(cursor);
        script.arg(pattern).arg(prefix.len() + 64);
        script.arg(letters.unwrap_or_default().concat());
        script.arg(selection.needle());
        let (next, seen, keys): (_, _, Vec<Vec<u8>>) =
            script.query(self.redis.connection(node)?)?;
        let names = keys.iter().filter_map(|key| str::from_utf8(key).ok());
        let ids = names.filter_map(|name| name.strip_prefix(&prefix)?.parse().ok());
        Ok(Page {
            next: (next != 0).then_some(next),
            seen,
            candidates: ids.collect(),
        })
    }
}

/// What one run of `scan.lua` found.
struct Page {
    next: Option<u64>,
    seen: u64,
    candidates: Vec<RecordId>,
}
