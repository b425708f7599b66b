//! `idemctl add` on an Envoy's own files: a bootstrap, or the listeners that it discovers.
//!
//! It edits each listener, notes what the rest of the config then needs, adds that, checks the
//! result, and prints it as an edit of the user's text.

mod additions;
mod filter;
mod idle;
mod input;
mod listeners;
mod logs;
mod manager;
mod print;
mod twins;
mod update;

use anyhow::{Context, Result, ensure};
use serde_norway::Value;

use super::rewire::OldWiring;
use super::{Args, require_safety};
use crate::check;
use crate::envoy::xds::{self, Discovered};
use crate::envoy::{Bootstrap, File, Message};
use crate::output::Output;
use input::Input;

pub fn run(args: &Args, file: &File, output: Output) -> Result<()> {
    ensure!(
        !args.module().contains("://"),
        "for an Envoy config, --module is a plain path; oci:// and file:// are for Kubernetes"
    );
    let listed = file.listeners();
    let is_listener_file = listed.is_some();
    let mut bootstrap = match is_listener_file {
        true => xds::assumed_bootstrap(),
        false => (file.bootstrap().cloned())
            .with_context(|| format!("{} is not an Envoy config", args.input.display()))?,
    };
    let mut discovered = Discovered::of_files(&bootstrap, listed.unwrap_or_default(), &args.input);
    let whole = discovered.join(bootstrap.clone());
    let before = Bootstrap::new(&whole);
    let mut old = match args.update && args.store.names_redis() {
        true => OldWiring::of(&before, &args.store)?,
        false => OldWiring::default(),
    };
    let input = Input::new(args, before, &discovered)?;
    let mut listeners = discovered.listeners.clone();
    let mut additions = listeners::protect_all(&input, &mut bootstrap, &mut listeners)?;
    additions.apply(&input, &mut bootstrap, &mut listeners)?;
    old.remove_from(&mut bootstrap, &listeners);
    let changes_listeners = listeners != discovered.listeners;
    discovered.listeners = listeners;
    require_safety(&check::bootstrap(&discovered.join(bootstrap.clone())))?;
    for note in additions.notes.iter().chain(&old.notes) {
        eprintln!("{note}");
    }

    if is_listener_file {
        if bootstrap != xds::assumed_bootstrap() {
            eprintln!(
                "before you load this, run add with the same options on the bootstrap that names \
                 this file, and restart Envoy with its result"
            );
        }
        let result = with_listeners(file.documents[0].clone(), discovered.listeners);
        return print::print(file, &result, &additions.origins, output);
    }
    if let Some(path) = discovered.listener_file.filter(|_| changes_listeners) {
        eprintln!(
            "this is only the bootstrap's part; restart Envoy with it, and then run add with the \
             same options on {path}"
        );
    }
    print::print(file, &bootstrap, &additions.origins, output)
}

/// Puts these in place of a file's listeners, in order, and the rest after them.
fn with_listeners(mut document: Value, listeners: Vec<Value>) -> Value {
    let mut listeners = listeners.into_iter();
    document.at_mut("resources").visit_mut(&mut |part| {
        if part.type_name().ends_with(".Listener") {
            *part = listeners.next().expect("one for each");
        }
    });
    document.list_mut("resources").extend(listeners);
    document
}
