//! Finding our way around an Envoy config. This knows Envoy, and nothing of what `add` writes.

pub mod bootstrap;
pub mod clusters;
pub mod compare;
mod enums;
pub mod filters;
pub mod listeners;
pub mod message;
pub mod mutations;
pub mod plugin;
pub mod request_id;
pub mod retries;
pub mod routes;
pub mod text;
pub mod xds;

pub use bootstrap::{Bootstrap, CLUSTERS, LISTENERS};
pub use listeners::MANAGER;
pub use message::Message;
pub use plugin::Plugin;
pub use routes::{Route, TABLE};
pub use text::File;

/// With nothing that a stat's or an anchor's name cannot have.
pub fn plain_name(name: &str) -> String {
    name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}
