//! Puts the filter on a config's listeners, with all that it needs around it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use idempotency_core::config::Role;
use serde_json::json;
use serde_norway::Value;

use super::manager::{self, Need, expose_claims, preserve_key};
use super::namespaces::Namespaces;
use super::parts::{self, Hop, ORIGIN, Parts, REDIS, STORE};
use super::settings::{self, Object};
use super::{Args, idle, logs, lookups, native, origin, retries, store, trace, tunnel};
use crate::envoy::message::{Message, same};
use crate::envoy::plugin::Plugin;
use crate::envoy::xds::{self, Discovered};
use crate::envoy::{self, BUFFER_LIMIT, CLUSTERS, DEFAULT_BUFFER_LIMIT, LISTENERS, order, routes};
use crate::exit::Exit;
use crate::settings::Settings;

const CODE: &str = "vm_config.code";

pub struct Addition<'a> {
    pub args: &'a Args,
    pub given: Option<Object>,
    pub native: native::Parts,
    /// The bootstrap, and the listeners that it discovers. `add` prints one of the two.
    pub result: Value,
    pub discovered: Discovered,
    /// The origins that it has added.
    pub origins: Vec<String>,
    pub notes: Vec<String>,
    pub(super) parts: Parts<'a>,
    /// Where the filter that is being updated gets the module, unless the options move it.
    present_code: Option<Value>,
    settings: Object,
    namespaces: Namespaces,
    /// Those of the filters that it has updated.
    pub(super) updated_origins: BTreeSet<String>,
    /// Some keyed requests may lose retries that are safe.
    loses_retries: bool,
    /// Why listeners were left as they are.
    reasons: BTreeSet<&'static str>,
}

/// A listener as it was, and whether it comes from LDS.
#[derive(Clone, Copy)]
struct Listener<'a> {
    config: &'a Value,
    is_discovered: bool,
}

impl<'a> Addition<'a> {
    pub fn new(args: &'a Args, bootstrap: Value, discovered: Discovered) -> Result<Self> {
        let given = settings::given(args)?;
        let whole = discovered.join(&bootstrap);
        let plugins = Plugin::find_all(&whole);
        let mut filters = plugins
            .iter()
            .filter(|plugin| plugin.role() == Role::Filter);
        // Before any other refusal, since this one says how to rewire an old store.
        if let Some(error) = filters.clone().find_map(|filter| filter.parse().err())
            && !args.update
        {
            return Err(
                Exit::Refused.because(format!("the filter that is there would not load: {error}"))
            );
        }
        let present = filters.find(|filter| filter.config.has(CODE));
        let present = present.filter(|_| args.update && args.module.is_none());
        Ok(Self {
            present_code: present.map(|filter| filter.config.at(CODE).clone()),
            args,
            parts: Parts::load(args.module())?,
            native: native::Parts::load(args.module())?,
            settings: settings::starting(args, given.as_ref(), &whole)?,
            namespaces: Namespaces::choose(&whole, discovered.listeners.len(), &args.listener),
            given,
            result: bootstrap,
            discovered,
            origins: Vec::new(),
            notes: Vec::new(),
            updated_origins: BTreeSet::new(),
            loses_retries: false,
            reasons: BTreeSet::new(),
        })
    }

    pub fn whole(&self) -> Value {
        self.discovered.join(&self.result)
    }

    pub fn protect_listeners(&mut self) -> Result<()> {
        let lists = [
            self.result.list(LISTENERS).to_vec(),
            self.discovered.listeners.clone(),
        ];
        let names: Vec<_> = lists.iter().flatten().map(envoy::listener_name).collect();
        let chosen = &self.args.listener;
        if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
            bail!(
                "there is no listener {unknown}; there are: {}",
                names.join(", ")
            );
        }
        for (list, is_discovered) in lists.iter().zip([false, true]) {
            for (index, config) in list.iter().enumerate() {
                let wanted = match chosen.is_empty() {
                    true => !config.has("internal_listener"),
                    false => chosen.contains(&envoy::listener_name(config)),
                };
                if wanted {
                    let protected = self.protect_listener(Listener {
                        config,
                        is_discovered,
                    });
                    self.listeners(is_discovered)[index] =
                        protected.with_context(|| envoy::place(config))?;
                }
            }
        }
        self.complete_origins()?;
        self.notes
            .extend(self.loses_retries.then(|| retries::NOT_RETRIED.into()));
        let whole = self.whole();
        if !Plugin::find_all(&whole).is_empty() {
            return Ok(());
        }
        let mut reasons = Vec::from_iter(self.reasons.iter().copied());
        if whole.has("dynamic_resources.lds_config") && !whole.has(xds::ASSUMED) {
            reasons.push(
                "listeners come from LDS, and not from a file that can be read here; give add \
                 that file, or your control plane's Kubernetes resources",
            );
        } else if reasons.is_empty() {
            reasons.push("it has no listener");
        }
        Err(Exit::Refused.because(format!(
            "there is nothing to protect: {}",
            reasons.join("; ")
        )))
    }

    pub(super) fn listeners(&mut self, discovered: bool) -> &mut Vec<Value> {
        match discovered {
            true => &mut self.discovered.listeners,
            false => self.result.list_mut(LISTENERS),
        }
    }

    fn protect_listener(&mut self, original: Listener) -> Result<Value> {
        let mut listener = original.config.clone();
        let (mut notes, mut reason) = (Vec::new(), "it has no HTTP connection manager");
        let mut buffer_limit = None;
        for chains in ["filter_chains", "default_filter_chain"] {
            let chains = match listener.has(chains).then(|| listener.at_mut(chains)) {
                Some(Value::Sequence(chains)) => &mut chains[..],
                Some(lone) => std::slice::from_mut(lone),
                None => continue,
            };
            for chain in chains.iter_mut().filter(|chain| chain.has("filters")) {
                let filters = chain.list_mut("filters");
                let Some(entry) = filters.last_mut().filter(|it| it.has("typed_config")) else {
                    continue;
                };
                let manager = entry.at_mut("typed_config");
                let mut routed = manager.clone();
                self.discovered.resolve(&mut routed);
                let protects_calls = self.protects_calls();
                match manager::need(&routed, self.args.kind(), protects_calls)? {
                    Need::None(why) => reason = why,
                    Need::Update if self.args.update => {
                        notes.extend(self.update(manager, &routed)?)
                    }
                    Need::Update => {
                        self.complete(&routed)?;
                        reason = "it has the filter already; --update changes its settings";
                    }
                    Need::Filter => {
                        let limit = self.protect(manager, &routed, original, &mut notes)?;
                        buffer_limit = buffer_limit.max(limit);
                        if self.args.native && !self.args.inline && !envoy::is_quic(original.config)
                        {
                            filters.insert(filters.len() - 1, self.native.guard());
                        }
                        notes.push("added the filter".into());
                    }
                }
            }
        }
        if let Some(limit) = buffer_limit {
            if listener.has(BUFFER_LIMIT) {
                notes.push(format!(
                    "raised {BUFFER_LIMIT} to {limit}, to hold a keyed request"
                ));
            }
            listener.set(BUFFER_LIMIT, limit);
        }
        if notes.is_empty() {
            notes.push(format!("left as it is, since {reason}"));
            self.reasons.insert(reason);
        }
        let place = envoy::place(original.config);
        self.notes
            .extend(notes.iter().map(|note| format!("{place}: {note}")));
        Ok(listener)
    }

    fn protects_calls(&self) -> bool {
        let parsed = settings::parse(self.args, &self.settings);
        parsed.is_ok_and(|it| it.active().any(|policy| policy.grpc))
    }

    /// Adds the filter to one connection manager. `routed` is that manager with any discovered
    /// routes. Returns the buffer limit that its listener needs, unless it has that.
    fn protect(
        &mut self,
        manager: &mut Value,
        routed: &Value,
        listener: Listener,
        notes: &mut Vec<String>,
    ) -> Result<Option<u64>> {
        let (args, mut settings) = (self.args, self.settings.clone());
        store::require_one(&settings)?;
        if !settings.contains_key("namespace")
            && let Some(namespace) = self.namespaces.of(listener.config)?
        {
            notes.push(format!(
                "its records are in the namespace {namespace}; a Redis user needs the key pattern ~{namespace}:*"
            ));
            settings.insert("namespace".into(), namespace.into());
        }
        let place = order::place_among(manager.list("http_filters"), self.protects_calls());
        notes.extend(expose_claims(manager));
        notes.extend(idle::close_early(&mut self.result, routed));
        notes.extend(logs::show_outcome(manager));
        let later = &manager.list("http_filters")[place..];
        notes.extend(settings::distrust_transcoded(&mut settings, later));
        notes.extend(lookups::name_services(&mut settings, |cluster| {
            lookups::weighted_with(routed.at("route_config"), cluster)
        }));
        let (added, buffer_limit) = if args.native {
            if args.inline {
                settings.insert("guard".into(), false.into());
            }
            if !manager.has("local_reply_config") {
                settings.entry("route_headers").or_insert(true.into());
            }
            self.native.name_metrics(&mut self.result);
            (vec![self.native.filter(&settings::text(&settings))], None)
        } else {
            self.wire_store()?;
            if !args.inline {
                let forward = self.add_origin(routed, place, listener, notes)?;
                settings.insert("forward".into(), forward);
            }
            self.wasm_filters(manager, routed, listener.config, &mut settings, notes)?
        };
        let parsed = settings::parse(args, &settings)?;
        notes.extend(preserve_key(manager, &parsed));
        notes.extend(self.keep_safe_retries(manager, routed, &parsed));
        let filters = manager.list_mut("http_filters");
        filters.splice(place..place, added);
        if args.native {
            self.native.copy_metadata(filters, &parsed);
        }
        Ok(buffer_limit)
    }

    pub(super) fn keep_safe_retries(
        &mut self,
        manager: &mut Value,
        routed: &Value,
        settings: &Settings,
    ) -> Option<String> {
        let written = retries::write_twins(&self.whole(), manager, routed, settings);
        self.loses_retries |= written.has_gap;
        written.note
    }

    /// The filter and those that serve it, and the buffer limit that their listener needs.
    fn wasm_filters(
        &mut self,
        manager: &mut Value,
        routed: &Value,
        listener: &Value,
        settings: &mut Object,
        notes: &mut Vec<String>,
    ) -> Result<(Vec<Value>, Option<u64>)> {
        let keyed = routes::keyed(routed.at("route_config"));
        let of_routes = keyed.iter().filter_map(routes::Route::buffer_limit).min();
        if let Some(limit) = of_routes.filter(|it| self.args.inline && *it < DEFAULT_BUFFER_LIMIT) {
            settings.entry("max_request_size").or_insert(limit.into());
            notes.push(format!(
                "a route's buffer limit of {limit} bytes bounds keyed requests"
            ));
        }
        let parsed = settings::parse(self.args, settings)?;
        let sizes = parsed.active().map(|policy| policy.max_request_size as u64);
        let largest = sizes.max().unwrap_or_default();
        // With room to spare, the filter's 413 comes before Envoy's bare one.
        let roomy = (2 * largest.max(DEFAULT_BUFFER_LIMIT)).min(u32::MAX.into());
        let own = listener.number(BUFFER_LIMIT);
        let is_tight = own
            .into_iter()
            .chain(of_routes)
            .any(|limit| limit < largest);

        // Envoy refuses a variable that is listed twice.
        let variables = Vec::from_iter(BTreeSet::from_iter(parsed.variables()));
        let filter = self.parts.filter(&settings::text(settings), variables)?;
        let mut filters = Vec::new();
        if manager.has("tracing") && !self.args.inline {
            filters.push(trace::filter(&parsed)?);
            trace::tag_outcome(manager)?;
            self.insert_hop(trace::hop(&self.whole())?)?;
            notes.push("a Lua filter keeps keyed requests in their trace".into());
        }
        if is_tight && !self.args.inline {
            filters.push(parts::reader_for(&filter));
            notes.push("a reader takes keyed bodies past the buffer limit".into());
        }
        filters.push(filter);
        let raises = own.is_none_or(|limit| self.args.inline && limit < largest);
        Ok((filters, raises.then_some(roomy)))
    }

    /// `place` is where the filter will stand. Returns the `forward` setting.
    fn add_origin(
        &mut self,
        public: &Value,
        place: usize,
        listener: Listener,
        notes: &mut Vec<String>,
    ) -> Result<serde_json::Value> {
        let whole = self.whole();
        // A bootstrap and its listeners' file are changed apart, and must agree on the name.
        let stem = match listener.is_discovered {
            true => format!("{ORIGIN}_{}", envoy::listener_name(listener.config)),
            false => ORIGIN.into(),
        };
        let is_free = |name: &String| {
            envoy::named(&whole, LISTENERS, name).is_none()
                && (listener.is_discovered || envoy::named(&whole, CLUSTERS, name).is_none())
        };
        let numbered = (2..).map(|number| format!("{stem}_{number}"));
        let name = [stem.clone()]
            .into_iter()
            .chain(numbered)
            .find(is_free)
            .expect("endless");

        let mut hop = self.parts.origin(&name)?;
        let origin = parts::network_filters(&mut hop.listener)[0].at_mut("typed_config");
        origin::imitate(origin, public, place);
        origin::refuse_loops(origin, public, &name);
        notes.extend(logs::copy_to_origin(origin, public));
        notes.push("a keyed request's response is sent whole, and without trailers".into());
        origin::make_room(&mut hop, &whole, public);
        if listener.is_discovered {
            let mut typed = Value::Null;
            typed.set("@type", xds::LISTENER_TYPE);
            let fields = hop.listener.as_mapping().cloned().unwrap_or_default();
            typed.as_mapping_mut().expect("just set").extend(fields);
            self.discovered.listeners.push(typed);
            self.allow_internal_listeners();
            self.insert(CLUSTERS, hop.cluster)?;
        } else {
            self.insert_hop(hop)?;
        }
        self.origins.push(name.clone());
        Ok(json!({"cluster": name, "timeout": origin::FORWARD_TIMEOUT}))
    }

    /// Gives a bootstrap what a filter in its listeners' file lacks.
    fn complete(&mut self, manager: &Value) -> Result<()> {
        let plugins = Plugin::find_all(manager);
        for plugin in plugins.iter().filter(|it| it.role() == Role::Filter) {
            store::require_safeguards(&self.settings, &plugin.settings)?;
            let (whole, parsed) = (self.whole(), plugin.parse().ok().flatten());
            let lacks = |name: &str| envoy::named(&whole, CLUSTERS, name).is_none();
            let is_discovered = |name: &str| {
                self.discovered
                    .listeners
                    .iter()
                    .any(|it| it["name"] == name)
            };
            let origins = parsed.iter().flat_map(Settings::forward_clusters);
            for name in origins
                .filter(|it| lacks(it) && is_discovered(it))
                .collect::<Vec<_>>()
            {
                let mut hop = self.parts.origin(name)?;
                origin::make_room(&mut hop, &whole, manager);
                self.allow_internal_listeners();
                self.insert(CLUSTERS, hop.cluster)?;
                self.notes
                    .extend(idle::close_early(&mut self.result, manager));
            }
            if parsed
                .as_ref()
                .is_some_and(|it| it.config.store.cluster() == Some(STORE))
                && lacks(STORE)
            {
                self.wire_store()?;
            }
            if manager
                .list("http_filters")
                .iter()
                .any(|it| it["name"] == envoy::TRACE)
                && lacks(envoy::TRACE)
            {
                self.insert_hop(trace::hop(&whole)?)?;
            }
            if self.args.native && self.discovered.listener_file.is_some() {
                self.native.name_metrics(&mut self.result);
            }
        }
        Ok(())
    }

    /// Adds the Wasm module's way to the store that the options name, if they name one.
    pub(super) fn wire_store(&mut self) -> Result<()> {
        let store = &self.args.store;
        if self.args.native || !store.names_redis() {
            return Ok(());
        }
        let (mut hop, clusters) = tunnel::wiring(self.args.module(), store)?;
        if let Some(code) = &self.present_code {
            let bridge = &mut parts::network_filters(&mut hop.listener)[0];
            bridge.at_mut("typed_config.config").set(CODE, code.clone());
        }
        self.insert_hop(hop)?;
        clusters
            .into_iter()
            .try_for_each(|it| self.insert(CLUSTERS, it))
    }

    fn allow_internal_listeners(&mut self) {
        if self
            .result
            .at("bootstrap_extensions")
            .find_all(".InternalListener")
            .is_empty()
        {
            let extension = self.parts.internal_listener_extension();
            self.result.list_mut("bootstrap_extensions").push(extension);
        }
    }

    fn insert_hop(&mut self, Hop { listener, cluster }: Hop) -> Result<()> {
        self.allow_internal_listeners();
        self.insert(LISTENERS, listener)?;
        self.insert(CLUSTERS, cluster)
    }

    fn insert(&mut self, list: &str, part: Value) -> Result<()> {
        let name = part.text("name").to_owned();
        let is_replaced = self.args.update && (name == STORE || name.starts_with(REDIS));
        let parts = self.result.list_mut(list);
        match parts.iter_mut().find(|it| it.text("name") == name) {
            None => parts.push(part),
            Some(present) if same(present, &part) => {}
            Some(present) if is_replaced => {
                if present.has("transport_socket") && !part.has("transport_socket") {
                    self.notes.push(settings::TLS_IS_GONE.into());
                }
                self.notes.push(format!("replaced {name} in {list}"));
                *present = part
            }
            Some(_) => return Err(Exit::Refused.because(format!("{list} has another {name}"))),
        }
        Ok(())
    }
}
