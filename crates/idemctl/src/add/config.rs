//! `idemctl add` on an Envoy's own files: a bootstrap, or the listeners that it discovers.

use anyhow::{Context, Result, ensure};
use serde_norway::Value;

use super::Args;
use super::addition::Addition;
use super::rewire::OldWiring;
use crate::check;
use crate::envoy::alias::{self, Link};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::xds::{self, Discovered};
use crate::envoy::{self, File, MANAGER, render};
use crate::output::{Output, print_bytes, print_json};
use crate::settings::Settings;

pub fn run(args: &Args, file: &File, output: Output) -> Result<()> {
    let path = &args.input;
    ensure!(
        !args.module().contains("://"),
        "for an Envoy config, --module is a plain path; oci:// and file:// are for Kubernetes"
    );
    let listed = file.documents.first().and_then(xds::listeners_in);
    let bootstrap = match &listed {
        Some(_) => xds::assumed_bootstrap(),
        None => (file.bootstrap().cloned())
            .with_context(|| format!("{} is not an Envoy config", path.display()))?,
    };
    let discovered = Discovered::of_files(&bootstrap, listed.clone().unwrap_or_default(), path);
    let before = discovered.listeners.clone();
    let mut old = match args.update && args.store.names_redis() {
        true => OldWiring::of(&discovered.join(&bootstrap), &args.store)?,
        false => OldWiring::default(),
    };
    let mut addition = Addition::new(args, bootstrap, discovered)?;
    addition.protect_listeners()?;
    old.remove_from(&mut addition.result, &addition.discovered.listeners);
    addition.notes.extend(old.notes);
    super::require_safety(&check::bootstrap(&addition.whole()))?;
    addition.notes.iter().for_each(|note| eprintln!("{note}"));

    let (after, mut result) = (addition.discovered.listeners, addition.result);
    if listed.is_some() {
        if result != xds::assumed_bootstrap() {
            eprintln!(
                "before you load this, run add with the same options on the bootstrap that names \
                 this file, and restart Envoy with its result"
            );
        }
        result = file.documents[0].clone();
        let mut after = after.into_iter();
        result.at_mut("resources").visit_mut(&mut |part| {
            if part.type_name().ends_with(".Listener") {
                *part = after.next().expect("one for each");
            }
        });
        result.list_mut("resources").extend(after);
    } else if let Some(path) = addition
        .discovered
        .listener_file
        .filter(|_| after != before)
    {
        eprintln!(
            "this is only the bootstrap's part; restart Envoy with it, and then run add with the \
             same options on {path}"
        );
    }
    print(file, &result, &addition.origins, output)
}

fn print(file: &File, result: &Value, origins: &[String], output: Output) -> Result<()> {
    let links = route_tables(result, origins);
    let is_yaml = !file.is_json && !output.json;
    let edited = file.edited(result).filter(|_| file.is_json || is_yaml);
    if edited.is_none() && is_yaml {
        eprintln!(
            "the file's anchors or merge keys are in the way of an edit, so it is written anew, \
             without its comments"
        );
    }
    let text = edited
        .clone()
        .unwrap_or_else(|| render::block(result) + "\n");
    let source = if edited.is_some() { &file.text } else { &text };
    let aliased = (is_yaml && !links.is_empty()).then(|| alias::apply(source, result, &links));
    if let Some(text) = aliased.flatten() {
        eprintln!("the routes have an anchor now, and the origin uses them by its name");
        return print_bytes(text.as_bytes());
    }
    if !links.is_empty() {
        eprintln!(
            "the origin has a copy of the routes, so change both; `idemctl check` compares them"
        );
    }
    match edited.is_some() || is_yaml {
        true => print_bytes(text.as_bytes()),
        false => print_json(result),
    }
}

/// The routes of each of these origins, and those that they are a copy of.
fn route_tables<'a>(document: &'a Value, origins: &[String]) -> Vec<Link<'a>> {
    let managers = document.find_all(MANAGER);
    let link = |name: &String| {
        let forwards_there = |plugin: &Plugin| {
            let settings = plugin.parse().ok().flatten();
            settings
                .iter()
                .flat_map(Settings::forward_clusters)
                .any(|it| it == name)
        };
        let public = managers
            .iter()
            .find(|it| Plugin::find_all(it).iter().any(forwards_there))?;
        let origin = managers.iter().find(|it| it.text("stat_prefix") == name)?;
        let mut pairs = ["route_config", "route_config.virtual_hosts"].into_iter();
        let field = pairs.find(|it| origin.has(it) && public.at(it) == origin.at(it))?;
        Some(Link {
            name: envoy::plain_name(&name.replace("origin", "routes")),
            original: public.at(field),
            copy: origin.at(field),
        })
    };
    origins.iter().filter_map(link).collect()
}
