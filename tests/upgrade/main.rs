//! The released module and the built one on one Redis, as in a rolling upgrade or a rollback.
//! The tests are left to `make test-upgrade`, because the release is built from Git's history.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../chaos/clients.rs"]
mod clients;
#[allow(dead_code)]
#[path = "../chaos/keys.rs"]
mod keys;
#[allow(dead_code)]
#[path = "../chaos/ledger.rs"]
mod ledger;

mod fleet;
mod formats;
mod records;
mod released_config;
mod rolling;
