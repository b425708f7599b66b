//! Steady traffic for the runs in which faults strike: retrying clients, and a service that counts.

pub mod clients;
pub mod keys;
pub mod ledger;
