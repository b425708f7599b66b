//! Whether a primary's replicas can keep the promise through a failover.

use std::cmp::Ordering;

use anyhow::Result;
use redis::InfoDict;

use super::{Demands, Judgement, Verdict};

pub fn count(info: &InfoDict, wanted: u8) -> Judgement {
    if info.get::<String>("role").as_deref() != Some("master") {
        return (
            Verdict::Failed,
            "this is a replica. Point Envoy at the primary".into(),
        );
    }
    let count = info.get::<u32>("connected_slaves").unwrap_or(0);
    let fix = format!("Set store.redis.replicas to {count}");
    match (wanted, count.cmp(&wanted.into())) {
        (0, Ordering::Equal) => (
            Verdict::Warning,
            "none, so keyed requests get 503 while this server is down".into(),
        ),
        (0, _) => (
            Verdict::Warning,
            format!(
                "{count}; a failover can lose the newest records. {fix}, and give doctor --replicas {count}"
            ),
        ),
        (_, Ordering::Equal) => (
            Verdict::Ok,
            format!(
                "{count} connected, and each must hold a claim before its request is sent. One that is cut off is not counted, but can be elected"
            ),
        ),
        (_, Ordering::Less) => (
            Verdict::Failed,
            format!(
                "{count} of the {wanted} wanted, so new keys get 503. Bring the others back. Lower store.redis.replicas only once they can never be elected"
            ),
        ),
        (_, Ordering::Greater) => (
            Verdict::Failed,
            format!(
                "{count}, but only {wanted} must confirm, so one that lacks a claim can be elected. {fix}"
            ),
        ),
    }
}

pub fn confirmation(confirmed: Result<u8>, demands: Demands) -> Judgement {
    let Demands {
        namespace,
        replicas,
        ..
    } = demands;
    match confirmed {
        Ok(count) if count >= replicas => {
            (Verdict::Ok, format!("a write was confirmed by {count}"))
        }
        Ok(count) => (
            Verdict::Failed,
            format!(
                "{count} of {replicas} replicas confirmed a write. See INFO replication on each"
            ),
        ),
        Err(error) => (
            Verdict::Failed,
            format!(
                "store.redis.replicas needs WAIT, and APPEND and DEL on {namespace}:*: {error}"
            ),
        ),
    }
}
