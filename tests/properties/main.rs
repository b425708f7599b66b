//! Seeded property tests for each parser. `fuzz/` checks the same invariants on other inputs.

mod bodies;
mod bridge;
mod codecs;
mod config;
mod guard;
mod invariants;
mod metadata;
mod records;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Random bytes, rich in those that parsers look for.
fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> + Clone {
    vec(byte(), 0..most)
}

fn byte() -> impl Strategy<Value = u8> + Clone {
    prop_oneof![
        any::<u8>(),
        proptest::sample::select(&b"\r\n\0 \"\\-$:,;019{}[]"[..])
    ]
}

/// Valid input with up to three edits, which reaches further into a parser than noise does.
fn damaged(valid: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    (valid, vec((any::<Index>(), 0..4, byte()), 0..4)).prop_map(|(mut bytes, edits)| {
        for (place, kind, byte) in edits {
            let at = place.index(bytes.len() + 1);
            match kind {
                0 => bytes.truncate(at),
                1 if at < bytes.len() => bytes[at] = byte,
                2 if at < bytes.len() => drop(bytes.remove(at)),
                _ => bytes.insert(at, byte),
            }
        }
        bytes
    })
}
