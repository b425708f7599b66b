//! The released module and the built one on one Redis, as in a rolling upgrade or a rollback.
//! The tests are left to `make test-upgrade`, because the release is built from Git's history.

extern crate support;

mod fleet;
mod formats;
mod records;
mod released_config;
mod rolling;

use support::traffic::{clients, keys, ledger};
