//! `idemctl add` on an Envoy's own files: a bootstrap, or the listeners that it discovers.
//!
//! It edits each listener, notes what the rest of the config then needs, adds that, checks the
//! result, and prints it as an edit of the user's text.

mod additions;
mod filter;
mod guard;
mod idle;
mod input;
mod listeners;
mod logs;
mod manager;
mod print;
mod routes;
mod summary;
mod twins;
mod update;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_norway::Value;

use super::notes::Notes;
use super::rewire::OldWiring;
use super::settings::Object;
use super::{Args, require_safety};
use crate::check;
use crate::envoy::xds::{self, Discovered};
use crate::envoy::{self, Bootstrap, File, LISTENERS, Message};
use crate::output::{Output, print_bytes, print_json};
use input::Input;

pub struct Edited {
    pub document: Value,
    /// `None` if it cannot be an edit of the input's JSON.
    pub text: Option<String>,
}

pub fn run(
    args: &Args,
    given: Option<Object>,
    file: &File,
    notes: &mut Notes,
    output: Output,
) -> Result<()> {
    ensure!(
        !args.module().contains("://"),
        "for an Envoy config, --module is a plain path; oci:// and file:// are for Kubernetes"
    );
    let edited = edit(args, given, file, Some(&args.input), output.json, notes)?;
    match edited.text {
        Some(text) => print_bytes(text.as_bytes()),
        None => print_json(&edited.document),
    }
}

/// The files that it names are looked for `near` this path, if it has one on this machine.
pub fn edit(
    args: &Args,
    given: Option<Object>,
    file: &File,
    near: Option<&Path>,
    as_json: bool,
    notes: &mut Notes,
) -> Result<Edited> {
    let listed = file.listeners();
    let is_listener_file = listed.is_some();
    let mut bootstrap = match is_listener_file {
        true => xds::assumed_bootstrap(),
        false => (file.bootstrap().cloned())
            .with_context(|| format!("{} is not an Envoy config", args.input.display()))?,
    };
    let discovered =
        near.map(|near| Discovered::of_files(&bootstrap, listed.unwrap_or_default(), near));
    let discovered = discovered.unwrap_or_default();
    let whole = discovered.join(bootstrap.clone());
    let before = Bootstrap::new(&whole);
    let mut old = match args.update && args.store.names_redis() {
        true => OldWiring::of(&before, &args.store)?,
        false => OldWiring::default(),
    };
    let input = Input::new(args, given, before, &discovered)?;
    let mut listeners = discovered.listeners.clone();
    let mut additions = listeners::protect_all(&input, &mut bootstrap, &mut listeners, notes)?;
    additions.apply(&input, &mut bootstrap, &mut listeners, notes)?;
    routes::fit(
        &input,
        &mut bootstrap,
        &mut listeners,
        &additions.edited,
        notes,
    );
    old.remove_from(&mut bootstrap, &listeners);
    notes.extend(old.notes);
    let result = discovered.join_with(bootstrap.clone(), &listeners);
    require_safety(&check::bootstrap(&result))?;

    // A bootstrap is printed without its file of listeners, which stays as it is for now.
    let pending = discovered
        .listener_file
        .as_ref()
        .filter(|_| !is_listener_file && listeners != discovered.listeners);
    let own = bootstrap.list(LISTENERS).len();
    for (index, listener) in result.list(LISTENERS).iter().enumerate() {
        let line = summary::line(&input, listener);
        let is_waiting =
            index >= own && additions.edited.contains(&envoy::listeners::name(listener));
        notes.summary.extend(match pending.filter(|_| is_waiting) {
            Some(path) => Some(format!(
                "{}: unchanged until you run add on {path}",
                envoy::listeners::label(listener)
            )),
            None => line,
        });
    }
    if let Some(path) = pending {
        notes.push(format!(
            "this is only the bootstrap's part; restart Envoy with it, and then run add with the \
             same options on {path}"
        ));
    }
    if is_listener_file && bootstrap != xds::assumed_bootstrap() {
        notes.push(
            "before you load this, run add with the same options on the bootstrap that names \
             this file, and restart Envoy with its result",
        );
    }
    let document = match is_listener_file {
        true => with_listeners(file.documents[0].clone(), listeners),
        false => bootstrap,
    };
    let text = print::text(file, &document, &additions.origins, as_json, notes);
    Ok(Edited { document, text })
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
