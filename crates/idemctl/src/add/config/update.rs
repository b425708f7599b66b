//! A connection manager that has the filter. `--update` gives that new settings; without it, the
//! manager stays as it is.

use anyhow::{Context, Result, ensure};
use idempotency_core::config::{Module, Role};
use serde_norway::Value;

use super::additions::Additions;
use super::input::Target;
use super::{manager, twins};
use crate::add::{buffers, lookups, settings, store};
use crate::envoy::plugin::HOST_ENV_KEYS;
use crate::envoy::{Message, Plugin};
use crate::settings::Settings;
use crate::wiring::trace::{self, TRACE};

const STRING_VALUE: &str = "type.googleapis.com/google.protobuf.StringValue";

/// The config still gets what its filter lacks, as a bootstrap must whose listeners are in a file.
pub fn leave(target: &Target, additions: &mut Additions) -> Result<()> {
    let (present, later) = present(target)?;
    store::require_safeguards(&target.input.starting, &present.settings)?;
    if let Some(settings) = Settings::of(&present)? {
        additions.restore_origin(target, &settings, later);
        additions.need_parts(target.input, &target.manager, &settings);
    }
    Ok(())
}

pub fn apply(target: &Target, manager: &mut Value, additions: &mut Additions) -> Result<()> {
    let (args, before) = (target.input.args, manager.clone());
    let (present, later) = present(target)?;
    ensure!(
        present.module == args.kind(),
        "--update keeps the module, so give --native if and only if the config has that one"
    );
    let old = settings::object(&present.settings)?;
    let mut new = settings::updated(args, target.input.given.as_ref(), &old)?;
    settings::distrust_transcoded(&mut new, later);
    let of_lookups = lookups::name_weighted(&mut new, &target.manager);
    additions.notes.extend(of_lookups);
    let limit = buffers::limit(target.listener, &target.manager);
    if present.module == Module::Wasm {
        let is_inline = settings::parse(args, &new)?.origins.is_empty();
        (additions.notes).extend(buffers::fit(&mut new, is_inline, limit));
    }
    additions.notes.extend(settings::hazards(&old, &new));
    let parsed = settings::parse(args, &new)?;
    additions
        .notes
        .splice(..0, store::rights_note(&parsed.config));
    manager.visit_mut(&mut |part| {
        let Some(plugin) = Plugin::at(part) else {
            return;
        };
        let mut variables = parsed.variables();
        variables.retain(|name| !plugin.gets_variable(name));
        let is_filter = plugin.role() == Role::Filter;
        let (config, field, code) = match plugin.module {
            Module::Native => (part, "filter_config", "dynamic_module_config.module"),
            Module::Wasm => (part.at_mut("config"), "configuration", "vm_config.code"),
        };
        if is_filter && new != old {
            config.at_mut(field)["@type"] = STRING_VALUE.into();
            config.at_mut(field)["value"] = parsed.text.as_str().into();
        }
        if let Some(path) = &args.module {
            config.at_mut(code).set("local.filename", path.as_str());
        }
        for name in variables {
            config.push(HOST_ENV_KEYS, name);
        }
    });
    let mut filters = manager.items_mut("http_filters").iter_mut();
    if let Some(script) = filters.find(|filter| filter["name"] == TRACE) {
        *script = trace::filter(&parsed);
    }
    manager::fit(manager, &parsed, &mut additions.notes);
    twins::write(target, manager, &parsed, additions);
    additions.restore_origin(target, &parsed, later);
    additions.need_parts(target.input, manager, &parsed);
    additions.updated_origins.extend(parsed.origins);
    additions.note(match *manager == before {
        true => "its settings are as they were",
        false => "updated the filter",
    });
    Ok(())
}

/// The filter, and the HTTP filters after it.
fn present<'a>(target: &'a Target) -> Result<(Plugin<'a>, &'a [Value])> {
    let plugin = Plugin::find(&target.manager, Role::Filter).context("it has no filter")?;
    let filters = target.manager.list("http_filters");
    let later = filters.rsplit(Plugin::is_in).next().unwrap_or_default();
    Ok((plugin, later))
}
