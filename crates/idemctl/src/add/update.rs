//! `--update`: new settings for a filter that is there, with the rest of its wiring kept.

use anyhow::{Result, ensure};
use idempotency_core::config::{Module, Role};
use serde_norway::Value;

use super::addition::Addition;
use super::manager::preserve_key;
use super::{lookups, origin, parts, settings, trace};
use crate::envoy::message::Message;
use crate::envoy::plugin::{HOST_ENV_KEYS, Plugin};
use crate::envoy::{self, CLUSTERS, LISTENERS, MANAGER, TRACE};

const STRING_VALUE: &str = "type.googleapis.com/google.protobuf.StringValue";

impl Addition<'_> {
    /// `routed` is the connection manager with any discovered routes. Returns notes for the user.
    pub(super) fn update(&mut self, manager: &mut Value, routed: &Value) -> Result<Vec<String>> {
        let (before, args) = (manager.clone(), self.args);
        let plugins = Plugin::find_all(&before);
        let Some(present) = plugins.iter().find(|it| it.role() == Role::Filter) else {
            return Ok(Vec::new());
        };
        ensure!(
            present.module == args.kind(),
            "--update keeps the module, so give --native if and only if the config has that one"
        );
        let old = settings::object(&present.settings)?;
        let mut new = settings::updated(args, self.given.as_ref(), &old)?;
        let filters = before.list("http_filters");
        let own = filters
            .iter()
            .rposition(|it| !Plugin::find_all(it).is_empty());
        settings::distrust_transcoded(&mut new, &filters[own.unwrap_or_default()..]);
        let mut notes = lookups::name_services(&mut new, |cluster| {
            lookups::weighted_with(routed.at("route_config"), cluster)
        });
        let (text, parsed) = (settings::text(&new), settings::parse(args, &new)?);
        manager.visit_mut(&mut |part| {
            let Some(role) = Plugin::at(part).map(|it| it.role()) else {
                return;
            };
            let (plugin, field, file) = match args.kind() {
                Module::Native => (
                    part,
                    "filter_config",
                    "dynamic_module_config.module.local.filename",
                ),
                Module::Wasm => (
                    part.at_mut("config"),
                    "configuration",
                    "vm_config.code.local.filename",
                ),
            };
            if role == Role::Filter && new != old {
                plugin.at_mut(field)["@type"] = STRING_VALUE.into();
                plugin.at_mut(field)["value"] = text.as_str().into();
            }
            args.module
                .iter()
                .for_each(|path| plugin.set(file, path.as_str()));
            for name in parsed.variables().filter(|_| !args.native) {
                if !present.gets_variable(name) && !plugin.lists_name(HOST_ENV_KEYS, name) {
                    plugin.list_mut(HOST_ENV_KEYS).push(name.into());
                }
            }
        });
        let filters = manager.list_mut("http_filters");
        if let Some(script) = filters.iter_mut().find(|it| it.text("name") == TRACE) {
            *script = trace::filter(&parsed)?;
        }
        if args.native {
            self.native.copy_metadata(filters, &parsed);
        }
        self.wire_store()?;
        if let Some(path) = &args.module
            && self.result.has(LISTENERS)
        {
            parts::move_bridge(self.result.list_mut(LISTENERS), path);
        }
        notes.extend(settings::hazards(&old, &new));
        notes.extend(self.keep_safe_retries(manager, routed, &parsed));
        let origins = parsed.forward_clusters().into_iter();
        self.updated_origins.extend(origins.map(String::from));
        notes.extend(preserve_key(manager, &parsed));
        notes.push(match *manager == before {
            true => "its settings are as they were".into(),
            false => "updated the filter".into(),
        });
        Ok(notes)
    }

    /// Gives the origins of the updated filters what a new one has.
    pub(super) fn complete_origins(&mut self) -> Result<()> {
        let whole = self.whole();
        let target = |name: &String| match envoy::named(&whole, CLUSTERS, name) {
            Some(cluster) => envoy::internal_target(cluster).map(String::from),
            // A file of listeners has no clusters, and `add` names both alike.
            None => Some(name.clone()),
        };
        let names: Vec<_> = self.updated_origins.iter().filter_map(target).collect();
        let mut shipped = self.parts.origin(parts::ORIGIN)?.listener;
        let shipped = parts::network_filters(&mut shipped)[0].at("typed_config");
        let mut notes = Vec::new();
        for is_discovered in [false, true] {
            if !is_discovered && !self.result.has(LISTENERS) {
                continue;
            }
            let listeners = self.listeners(is_discovered).iter_mut();
            for listener in
                listeners.filter(|listener| names.iter().any(|name| listener["name"] == *name))
            {
                let before = listener.clone();
                listener.visit_mut(&mut |part| {
                    if part.type_name().ends_with(MANAGER) {
                        origin::complete(part, shipped);
                    }
                });
                if *listener != before {
                    notes.push(format!(
                        "{}: now sends a request once, and marks each reply with its cluster",
                        envoy::place(listener)
                    ));
                }
            }
        }
        self.notes.extend(notes);
        Ok(())
    }
}
