//! Configs and requests that could lead to a second run, a wrong replay or a route out of reach.

extern crate support;

mod asking;
mod body_keys;
mod bridge;
mod callers;
mod common;
mod credentials;
mod earlier_formats;
mod fail_open;
mod followed_redirects;
mod mapper;
mod random_keys;
mod redirects;
mod refused_writes;
mod second_envoy;
mod server_names;
mod statuses;
mod upgrades;
mod users;

use support::{held, standard};
