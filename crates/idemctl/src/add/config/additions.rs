//! What the edited listeners need from the rest of the config. It is gathered first, and added once.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use idempotency_core::config::Module;
use serde_norway::Value;

use super::idle;
use super::input::{Input, Target};
use crate::add::settings::{NOT_RETRIED, TLS_IS_GONE};
use crate::envoy::bootstrap::{self, CLUSTERS, EXTENSIONS, LISTENERS, RUNTIME_LAYERS};
use crate::envoy::clusters::{self, IDLE_TIMEOUT};
use crate::envoy::compare;
use crate::envoy::listeners::{self, MANAGER};
use crate::envoy::message::Message;
use crate::envoy::xds::LISTENER_TYPE;
use crate::exit::Exit;
use crate::settings::Settings;
use crate::wiring::filters::METRIC_NAMES_FLAG;
use crate::wiring::origin::{self, ORIGIN};
use crate::wiring::trace::{self, TRACE};
use crate::wiring::tunnel::{self, STORE};
use crate::wiring::{self, Hop, part, template};

#[derive(Default)]
pub struct Additions {
    /// For the user.
    pub notes: Vec<String>,
    /// The names of the origins that are new.
    pub origins: HashSet<String>,
    /// Those that the updated filters forward to.
    pub updated_origins: HashSet<String>,
    /// Some keyed requests may lose retries that are safe.
    pub loses_retries: bool,
    /// Each new origin, and whether it goes in the file of listeners.
    hops: Vec<(Hop, bool)>,
    /// How many names have been tried for an origin, by their stem.
    attempts: HashMap<String, usize>,
    idle_services: HashSet<String>,
    needs_tunnel: bool,
    needs_trace: bool,
    needs_metric_names: bool,
}

impl Additions {
    pub fn unused_origin_name(&mut self, input: &Input, target: &Target) -> String {
        // A bootstrap and its listeners' file are changed apart, and must agree on the name.
        let stem = match target.is_discovered {
            true => format!("{ORIGIN}_{}", listeners::name(target.listener)),
            false => ORIGIN.into(),
        };
        let number = self.attempts.entry(stem.clone()).or_default();
        loop {
            *number += 1;
            let name = if *number == 1 {
                stem.clone()
            } else {
                format!("{stem}_{number}")
            };
            let is_taken = self.origins.contains(&name)
                || input.bootstrap.listener(&name).is_some()
                || (input.bootstrap.cluster(&name).is_some() && !target.is_discovered);
            if !is_taken {
                return name;
            }
        }
    }

    /// `later` are the filters that stand after ours. Returns the origin's connection manager.
    pub fn add_origin(
        &mut self,
        input: &Input,
        target: &Target,
        name: &str,
        later: &[Value],
    ) -> &mut Value {
        let mut hop = origin::write(name, &target.manager, &input.bootstrap);
        origin::imitate(hop.manager(), &target.manager, later);
        self.origins.insert(name.into());
        self.hops.push_mut((hop, target.is_discovered)).0.manager()
    }

    /// Writes the origin of a filter that is there, if it is one of ours and the config lacks it.
    pub fn restore_origin(
        &mut self,
        input: &Input,
        target: &Target,
        settings: &Settings,
        later: &[Value],
    ) {
        let Some(name) = settings
            .config
            .policy
            .forward
            .as_ref()
            .map(|forward| &*forward.cluster)
        else {
            return;
        };
        let lacks = [
            input.bootstrap.listener(name),
            input.bootstrap.cluster(name),
        ]
        .map(|part| part.is_none());
        // The halves of a discovered listener's origin are in two files.
        let is_lacking = lacks == [true; 2] || (target.is_discovered && lacks.contains(&true));
        if is_lacking && name.starts_with(ORIGIN) && !self.origins.contains(name) {
            self.add_origin(input, target, name, later);
            self.close_idle_connections(input, target);
        }
    }

    /// A timeout that the user has set stays, and `check` judges it.
    pub fn close_idle_connections(&mut self, input: &Input, target: &Target) {
        let services = input.bootstrap.http1_services(&target.manager).into_iter();
        let unset = services.filter(|service| !clusters::http_options(service).has(IDLE_TIMEOUT));
        self.idle_services
            .extend(unset.map(|service| service.text("name").into()));
    }

    /// Notes what a connection manager's filter needs besides an origin.
    pub fn need_filter_parts(
        &mut self,
        input: &Input,
        manager: &Value,
        settings: &Settings,
        is_edited: bool,
    ) {
        let lacks = |name| input.bootstrap.cluster(name).is_none();
        let is_traced = manager
            .list("http_filters")
            .iter()
            .any(|filter| filter["name"] == TRACE);
        self.needs_trace |= is_traced && lacks(TRACE);
        self.needs_tunnel |=
            settings.config.store.cluster() == Some(STORE) && (is_edited || lacks(STORE));
        let is_native = settings.config.module == Module::Native;
        self.needs_metric_names |=
            is_native && (is_edited || input.discovered.listener_file.is_some());
    }

    /// Adds it all to a bootstrap and its `discovered` listeners.
    pub fn apply(
        &mut self,
        input: &Input,
        bootstrap: &mut Value,
        discovered: &mut Vec<Value>,
    ) -> Result<()> {
        self.complete_origins(
            input,
            bootstrap
                .items_mut(LISTENERS)
                .iter_mut()
                .chain(&mut *discovered),
        );
        self.notes
            .extend(idle::close_early(bootstrap, &self.idle_services));
        self.notes
            .extend(self.loses_retries.then(|| NOT_RETRIED.into()));
        if self.needs_trace {
            self.hops.push((trace::hop(input.bootstrap.config), false));
        }
        self.needs_tunnel &= input.args.store.names_redis();
        if (self.needs_tunnel || !self.hops.is_empty())
            && !bootstrap::allows_internal_listeners(bootstrap)
        {
            bootstrap
                .list_mut(EXTENSIONS)
                .push(part("internal_listeners", &[]));
        }
        for (hop, is_discovered) in self.hops.drain(..) {
            let name = hop.cluster.text("name").to_owned();
            if input.bootstrap.cluster(&name).is_none() {
                bootstrap.list_mut(CLUSTERS).push(hop.cluster);
            }
            match input.bootstrap.listener(&name) {
                Some(_) => {}
                None if is_discovered => {
                    let typed =
                        discovered.push_mut(template("{'@type': $0}", &[LISTENER_TYPE.into()]));
                    wiring::extend(typed, hop.listener);
                }
                None => bootstrap.list_mut(LISTENERS).push(hop.listener),
            }
        }
        if self.needs_tunnel {
            self.add_tunnel(input, bootstrap)?;
        }
        if let Some(path) = input.args.module.as_ref().filter(|_| input.args.update) {
            tunnel::move_bridge(bootstrap.items_mut(LISTENERS), path);
        }
        if self.needs_metric_names {
            name_metrics(bootstrap);
        }
        Ok(())
    }

    /// Gives the origins of the updated filters what a new one has.
    fn complete_origins<'a>(
        &mut self,
        input: &Input,
        listeners: impl Iterator<Item = &'a mut Value>,
    ) {
        // A file of listeners has no clusters, and `add` names both alike.
        let names =
            self.updated_origins
                .iter()
                .filter_map(|name| match input.bootstrap.cluster(name) {
                    Some(cluster) => clusters::internal_target(cluster),
                    None => Some(name.as_str()),
                });
        let names: HashSet<_> = names.collect();
        for listener in listeners.filter(|listener| names.contains(listener.text("name"))) {
            let before = listener.clone();
            listener.visit_mut(&mut |part| {
                if part.type_name().ends_with(MANAGER) {
                    origin::complete(part);
                }
            });
            if *listener != before {
                let label = listeners::label(listener);
                self.notes.push(format!(
                    "{label}: now sends a request once, and marks each reply with its cluster"
                ));
            }
        }
    }

    /// Only `--update` replaces a part that is there.
    fn add_tunnel(&mut self, input: &Input, bootstrap: &mut Value) -> Result<()> {
        const CODE: &str = "vm_config.code";
        let args = input.args;
        // The bridge gets the module where an updated filter does, unless the options move it.
        let code = match input
            .present
            .as_ref()
            .filter(|filter| filter.config.has(CODE))
        {
            Some(filter) if args.update && args.module.is_none() => filter.config.at(CODE).clone(),
            _ => tunnel::local_code(args.module()),
        };
        for (list, new) in args.store.tunnel(code).into_parts() {
            let (name, parts) = (new.text("name").to_owned(), bootstrap.list_mut(list));
            match parts.iter_mut().find(|present| present["name"] == name) {
                None => parts.push(new),
                Some(present) if compare::same(present, &new) => {}
                Some(present) if args.update => {
                    if present.has("transport_socket") && !new.has("transport_socket") {
                        self.notes.push(TLS_IS_GONE.into());
                    }
                    self.notes.push(format!("replaced {name} in {list}"));
                    *present = new;
                }
                Some(_) => return Err(Exit::Refused.because(format!("{list} has another {name}"))),
            }
        }
        Ok(())
    }
}

fn name_metrics(config: &mut Value) {
    if bootstrap::runtime_value(config, METRIC_NAMES_FLAG).is_some() {
        return;
    }
    let layers = config.list_mut(RUNTIME_LAYERS);
    // Envoy has one by itself only while there are no layers.
    if layers.is_empty() {
        layers.push(template("{name: admin, admin_layer: {}}", &[]));
    }
    layers.insert(0, part("metric_names", &[]));
}
