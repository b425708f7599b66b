//! Puts a new filter on one connection manager.

use anyhow::Result;
use serde_norway::Value;

use super::additions::Additions;
use super::input::Target;
use super::{logs, manager, twins};
use crate::add::settings::{self, Object};
use crate::add::{buffers, lookups, store};
use crate::envoy::Message;
use crate::envoy::filters::place_among;
use crate::settings::Settings;
use crate::wiring::{filters, origin, trace};

pub fn add(target: &Target, manager: &mut Value, additions: &mut Additions) -> Result<()> {
    let input = target.input;
    let place = place_among(manager.list("http_filters"), input.replays_calls);
    let later = &target.manager.list("http_filters")[place..];
    let mut settings = shared_settings(target, later, additions)?;
    for provider in manager::expose_claims(manager) {
        additions.note_about(
            "set payload_in_metadata on jwt_authn provider {}",
            &provider,
        );
    }
    additions.notes.extend(logs::show_outcome(manager));
    additions.close_idle_connections(target);
    let (args, limit) = (input.args, buffers::limit(target.listener, &target.manager));
    if args.native {
        if args.inline {
            settings.insert("guard".into(), false.into());
        }
        if !manager.has("local_reply_config") {
            settings.entry("route_headers").or_insert(true.into());
        }
    } else if !args.inline {
        let name = additions.unused_origin_name(target);
        let origin = additions.add_origin(target, &name, later);
        let logged = logs::copy_to_origin(origin, &target.manager);
        additions.notes.extend(logged);
        additions.note("a keyed request's response is sent whole, and without trailers");
        settings.insert("forward".into(), origin::forward(&name));
    }
    if !args.native {
        (additions.notes).extend(buffers::fit(&mut settings, args.inline, limit));
    }
    let settings = settings::parse(args, &settings)?;
    let added = match args.native {
        true => vec![filters::native(args.module(), &settings)],
        false => wasm_filters(target, manager, &settings, &mut additions.notes),
    };
    manager.list_mut("http_filters").splice(place..place, added);
    manager::fit(manager, &settings, &mut additions.notes);
    twins::write(target, manager, &settings, additions);
    additions.need_parts(input, manager, &settings);
    additions.note("added the filter");
    Ok(())
}

/// Those that do not depend on the module.
fn shared_settings(target: &Target, later: &[Value], additions: &mut Additions) -> Result<Object> {
    let mut settings = target.input.starting.clone();
    store::require_one(&settings)?;
    if !settings.contains_key("namespace")
        && let Some(namespace) = target.input.namespaces.of(target.listener)?
    {
        let note = "a Redis user needs the key pattern {}";
        additions.note_about(note, &format!("~{namespace}:*"));
        settings.insert("namespace".into(), namespace.into());
    }
    let notes = &mut additions.notes;
    notes.extend(settings::distrust_transcoded(&mut settings, later));
    notes.extend(lookups::name_weighted(&mut settings, &target.manager));
    Ok(settings)
}

/// The filter, and any that keeps its requests in their trace.
fn wasm_filters(
    target: &Target,
    manager: &mut Value,
    settings: &Settings,
    notes: &mut Vec<String>,
) -> Vec<Value> {
    let (args, mut added) = (target.input.args, Vec::new());
    if manager.has("tracing") && !args.inline {
        added.push(trace::filter(settings));
        trace::tag_outcome(manager);
        notes.push("a Lua filter keeps keyed requests in their trace".into());
    }
    added.push(filters::wasm(args.module(), settings));
    added
}
