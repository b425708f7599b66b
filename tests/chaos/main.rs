//! `make chaos` and `make chaos-failover`: retrying clients, two Envoys, a Redis Cluster with
//! replicas and a ledger, while faults strike. Linux only.

#[path = "../support/mod.rs"]
mod support;

mod clients;
mod failover;
mod faults;
mod handovers;
mod keys;
mod ledger;
mod planned;
#[cfg(feature = "cli")]
mod postgres;
#[cfg(feature = "cli")]
mod restarts;
mod shards;
mod world;
