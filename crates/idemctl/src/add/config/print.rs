//! Prints the result with the user's lines and comments, and each origin's routes as an alias.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use idempotency_core::config::Role;
use serde_norway::Value;

use crate::add::settings;
use crate::envoy::text::alias::{self, Link};
use crate::envoy::text::{patch, render};
use crate::envoy::{self, File, MANAGER, Message, Plugin};
use crate::output::{Output, print_bytes, print_json};

/// `origins` names those that are new.
pub fn print(file: &File, result: &Value, origins: &HashSet<String>, output: Output) -> Result<()> {
    let links = route_tables(result, origins);
    let edited = || patch::apply(&file.text, result, file.is_json);
    let text = if file.is_json || output.json {
        file.is_json.then(edited).flatten()
    } else {
        let text = edited().unwrap_or_else(|| {
            eprintln!(
                "the file's anchors or merge keys are in the way of an edit, so it is written \
                 anew, without its comments"
            );
            render::block(result) + "\n"
        });
        if !links.is_empty()
            && let Some(aliased) = alias::apply(&text, result, &links)
        {
            eprintln!("the routes have an anchor now, and the origin uses them by its name");
            return print_bytes(aliased.as_bytes());
        }
        Some(text)
    };
    if !links.is_empty() {
        eprintln!(
            "the origin has a copy of the routes, so change both; `idemctl check` compares them"
        );
    }
    match text {
        Some(text) => print_bytes(text.as_bytes()),
        None => print_json(result),
    }
}

/// The routes of each of these origins, and those that they are a copy of.
fn route_tables<'a>(document: &'a Value, origins: &HashSet<String>) -> Vec<Link<'a>> {
    let named = |manager: &'a Value| (manager.text("stat_prefix"), manager);
    let by_prefix: HashMap<_, _> = document.find_all(MANAGER).map(named).collect();
    let link = |public: &'a Value| {
        let filter = Plugin::find(public.at("http_filters"), Role::Filter)?;
        let settings = settings::object(&filter.settings).ok()?;
        let name = origins.get(settings.get("forward")?["cluster"].as_str()?)?;
        let origin = by_prefix.get(name.as_str())?;
        let mut fields = ["route_config", "route_config.virtual_hosts"].into_iter();
        let field =
            fields.find(|field| origin.has(field) && public.at(field) == origin.at(field))?;
        Some(Link {
            name: envoy::plain_name(&name.replace("origin", "routes")),
            original: public.at(field),
            copy: origin.at(field),
        })
    };
    document.find_all(MANAGER).filter_map(link).collect()
}
