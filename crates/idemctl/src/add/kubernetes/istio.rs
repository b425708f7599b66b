//! Istio's resources for one workload: a `WasmPlugin` for the reader and for each port, and an
//! `EnvoyFilter` for the rest.

use anyhow::{Result, bail};
use idempotency_core::config::Role;
use serde_norway::Value;

use super::servers::{self, Server};
use super::wiring::{self, Wiring};
use super::workloads::Workload;
use super::{Plan, SECRET, Source, clusters, resource, template};
use crate::add::lookups;
use crate::add::parts::{STORE, network_filters};
use crate::add::settings::{self, Object};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{METRIC_NAMES_FLAG, PART_LABEL};
use crate::resources::{Resource, selects};

const MANAGER: &str = "envoy.filters.network.http_connection_manager";

/// What the input has for the workload already, which keeps its names.
struct Present<'a> {
    patches: Option<&'a Value>,
    plugins: Vec<(&'a Value, Role)>,
    wiring: Wiring,
}

impl<'a> Present<'a> {
    fn of(plan: &Plan<'a>, workload: &Workload) -> Self {
        let is_its = |it: &&Value| {
            let selector = [
                it.at("spec.selector.match_labels"),
                it.at("spec.workload_selector.labels"),
            ];
            let overlaps =
                |it: &&Value| selects(it, &workload.labels) || selects(&workload.labels, it);
            it.namespace() == workload.namespace
                && selector.iter().any(overlaps)
                && it.name().contains("idempotency")
        };
        let patches = plan.input.all("EnvoyFilter").find(is_its);
        let added = |target: &str| {
            let all = patches
                .into_iter()
                .flat_map(|it| it.list("spec.config_patches"));
            let all = all
                .filter(|it| it.text("apply_to") == target && it.text("patch.operation") == "ADD");
            all.map(|it| it.at("patch.value").clone()).collect()
        };
        let plugins = plan.input.all("WasmPlugin").filter(is_its);
        Self {
            patches,
            plugins: plugins
                .filter_map(|it| Some((it, Plugin::at(it)?.role())))
                .collect(),
            wiring: Wiring {
                listeners: added("LISTENER"),
                clusters: added("CLUSTER"),
            },
        }
    }

    fn settings(&self) -> Result<Option<Object>> {
        let resources = self.plugins.iter().map(|it| it.0).chain(self.patches);
        let filter = resources
            .flat_map(Plugin::find_all)
            .find(|it| it.role() == Role::Filter);
        let Some(mut settings) = filter
            .map(|it| settings::object(&it.settings))
            .transpose()?
        else {
            return Ok(None);
        };
        servers::pick_origins(&mut settings, &[]);
        Ok(Some(settings))
    }

    fn plugin_name(&self, role: Role, port: Option<u64>) -> Option<&str> {
        let first_port = |it: &Value| {
            it.list("spec.match")
                .first()?
                .list("ports")
                .first()?
                .number("number")
        };
        let is_it =
            |it: &&(&Value, Role)| it.1 == role && (port.is_none() || first_port(it.0) == port);
        Some(self.plugins.iter().find(is_it)?.0.name())
    }
}

pub fn protect(plan: &mut Plan, workload: &Workload) -> Result<()> {
    let present = Present::of(plan, workload);
    let Workload {
        namespace, name, ..
    } = workload;
    let old = present.settings()?;
    let mut settings = plan.settings(
        &format!("{namespace}-{}", workload.owner),
        workload.is_gateway,
        old.as_ref(),
    )?;
    let notes = lookups::name_services(&mut settings, |cluster| {
        clusters::of_istio(plan, workload, cluster)
    });
    plan.notes.extend(notes);
    plan.warn(old.as_ref(), &settings, &present.wiring, '|')?;
    let variables = wiring::variables(plan.args, &settings)?;
    if !variables.is_empty() {
        plan.ask_for_secret(namespace, &variables);
        plan.notes.push(match workload.is_gateway {
            true => format!("then give it to the gateway, and let its pods roll: kubectl -n {namespace} set env deployment/NAME --from secret/{SECRET}"),
            false => format!("then give it to the sidecars, and let the pods roll: kubectl -n {namespace} patch {} {name} --patch-file envoy/istio/sidecar-secrets.patch.yaml", workload.kind),
        });
    }
    let stem = present
        .patches
        .map_or(format!("idempotency-{name}"), |it| it.name().into());
    let mut patches = Patches {
        context: if workload.is_gateway {
            "GATEWAY"
        } else {
            "SIDECAR_INBOUND"
        },
        list: Vec::new(),
    };
    let plugins = match (plan.args.native, plan.source) {
        (true, _) if !present.plugins.is_empty() => {
            bail!("{name} has the Wasm module; remove that before you add the native one")
        }
        (true, Source::File(path)) => {
            patches.add_native(plan, workload, path, &settings)?;
            Vec::new()
        }
        _ => add_wasm(
            plan,
            workload,
            (&present, &stem),
            (&settings, &variables),
            &mut patches,
        )?,
    };
    if !patches.list.is_empty() {
        let spec = template(
            "{workloadSelector: {labels: $0}, configPatches: $1}",
            &[workload.labels.clone(), patches.list.into()],
        );
        let mut patches = resource(
            "networking.istio.io/v1alpha3",
            "EnvoyFilter",
            (namespace, &stem),
            spec,
        );
        patches.at_mut("metadata.labels")[PART_LABEL] = "wiring".into();
        plan.resources.push(patches);
    }
    plan.resources.extend(plugins);
    if let Source::File(path) = plan.source {
        plan.notes.push(format!(
            "each proxy of {name} must have the module at {path} before you apply this"
        ));
    }
    let ports: Vec<_> = workload.ports.iter().map(|it| it.0.to_string()).collect();
    let place = format!("the pods' port {}", ports.join(", "));
    let coverage = settings::coverage(&settings::parse(plan.args, &settings)?, &place);
    plan.notes.push(format!("{namespace}/{name}: {coverage}"));
    Ok(())
}

/// Returns the plugins.
fn add_wasm(
    plan: &mut Plan,
    workload: &Workload,
    (present, stem): (&Present, &str),
    (settings, variables): (&Object, &[String]),
    patches: &mut Patches,
) -> Result<Vec<Value>> {
    let plugin = |name: &str, ports: Vec<u64>, priority: i64, settings: Value| {
        let mode = if workload.is_gateway {
            "CLIENT"
        } else {
            "SERVER"
        };
        let ports = ports
            .into_iter()
            .map(|it| template("{number: $0}", &[it.into()]));
        // STATS runs after authorization, and the higher priority first.
        let mut spec = template(
            "{selector: {matchLabels: $0}, match: [{mode: $1, ports: $2}], url: $3, phase: STATS, priority: $4, failStrategy: FAIL_RELOAD}",
            &[
                workload.labels.clone(),
                mode.into(),
                ports.collect(),
                plan.args.module().into(),
                priority.into(),
            ],
        );
        // The plugins share a VM, which gets the first one's environment.
        for name in variables {
            spec.list_mut("vmConfig.env").push(template(
                "{name: $0, valueFrom: HOST}",
                &[name.as_str().into()],
            ));
        }
        spec.set("pluginConfig", settings);
        let mut plugin = resource(
            "extensions.istio.io/v1alpha1",
            "WasmPlugin",
            (&workload.namespace, name),
            spec,
        );
        plugin.at_mut("metadata.labels")[PART_LABEL] = "filter".into();
        plugin
    };
    let reader = present
        .plugin_name(Role::Reader, None)
        .map_or(format!("{stem}-reader"), Into::into);
    if workload.is_gateway {
        patches.add_cors(&format!("{}.{reader}", workload.namespace));
    }
    let ports = workload.ports.iter().map(|it| it.0).collect();
    let mut plugins = vec![plugin(
        &reader,
        ports,
        -100,
        template("{role: reader}", &[]),
    )];
    let mut wiring = Wiring::default();
    for (port, servers) in &workload.ports {
        let mut origins = Vec::new();
        for server in servers.iter().filter(|_| !plan.args.inline) {
            let name = present.wiring.origin_name(&server.target);
            route(wiring.add_origin(&name)?, workload, *port, server);
            origins.push((server, name));
        }
        let mut settings = settings.clone();
        servers::pick_origins(&mut settings, &origins);
        let name = present
            .plugin_name(Role::Filter, Some(*port))
            .map_or(format!("{stem}-{port}"), Into::into);
        plugins.push(plugin(
            &name,
            vec![*port],
            -101,
            serde_norway::to_value(settings)?,
        ));
    }
    let parsed = settings::parse(plan.args, settings)?;
    plan.notes
        .extend(wiring.spare_origins(&present.wiring, &parsed));
    let path = plan.args.module().trim_start_matches("file://");
    wiring.add_store(plan.args, path, &present.wiring)?;
    patches.add_wiring(plan, wiring, present);
    Ok(plugins)
}

fn route(origin: &mut Value, workload: &Workload, port: u64, server: &Server) {
    let filters = if workload.is_gateway {
        wiring::subscribe(origin, &server.target);
        // Without the first, a sidecar whose port names no protocol takes the request for plain TCP.
        template(
            "[{name: istio.alpn, is_optional: true, typed_config: {
                '@type': type.googleapis.com/xds.type.v3.TypedStruct,
                type_url: type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig,
                value: {alpn_override: [{upstream_protocol: HTTP11, alpn_override: [istio-http/1.1, istio, http/1.1]},
                                        {upstream_protocol: HTTP2, alpn_override: [istio-h2, istio, h2]}]}}},
              {name: envoy.filters.http.fault, typed_config: {
                '@type': type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault}}]",
            &[],
        )
    } else {
        let table = "{validate_clusters: false, virtual_hosts: [{name: inbound, domains: ['*'],
            routes: [{match: {prefix: /}, route: {cluster: $0, timeout: 0s}}]}]}";
        origin.set(
            "route_config",
            template(table, &[server.target.as_str().into()]),
        );
        // Istio's inbound cluster connects to the address that the client dialled, and an internal
        // connection has none.
        let address = match workload.is_ipv6 {
            true => format!("[%ENVIRONMENT(INSTANCE_IP)%]:{port}"),
            false => format!("%ENVIRONMENT(INSTANCE_IP)%:{port}"),
        };
        template(
            "[{name: envoy.filters.http.set_filter_state, typed_config: {
                '@type': type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config,
                on_request_headers: [{object_key: envoy.network.transport_socket.original_dst_address,
                                      format_string: {text_format_source: {inline_string: $0}}}]}}]",
            &[address.into()],
        )
    };
    for filter in filters.as_sequence().into_iter().flatten() {
        wiring::before_router(origin, filter.clone());
    }
}

struct Patches {
    context: &'static str,
    list: Vec<Value>,
}

impl Patches {
    /// Returns its `match`.
    fn push(&mut self, target: &str, operation: &str, value: Value) -> &mut Value {
        let values = [target.into(), self.context.into(), operation.into(), value];
        let patch = template(
            "{applyTo: $0, match: {context: $1}, patch: {operation: $2, value: $3}}",
            &values,
        );
        self.list.push_mut(patch).at_mut("match")
    }

    fn before_http_filter(&mut self, name: &str, filter: Value) -> &mut Value {
        let listener = self
            .push("HTTP_FILTER", "INSERT_BEFORE", filter)
            .at_mut("listener");
        listener.set("filterChain.filter.name", MANAGER);
        listener.set("filterChain.filter.subFilter.name", name);
        listener
    }

    /// Istio's CORS filter stands after every plugin, where replays and refusals never pass. The
    /// reader has one name up to Istio 1.29, and another since.
    fn add_cors(&mut self, reader: &str) {
        let cors = "{name: envoy.filters.http.cors, typed_config: {'@type': type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors}}";
        for name in [
            format!("wasmplugin/{reader}"),
            format!("trafficextension/{reader}~istio-translated-wasmplugin"),
        ] {
            self.before_http_filter(&format!("extensions.istio.io/{name}"), template(cors, &[]));
        }
    }

    fn add_wiring(&mut self, plan: &Plan, wiring: Wiring, present: &Present) {
        for mut listener in wiring.listeners {
            if listener.text("name") == STORE {
                self.load_bridge(plan, &mut network_filters(&mut listener)[0], present);
            }
            self.push("LISTENER", "ADD", listener);
        }
        for cluster in wiring.clusters {
            self.push("CLUSTER", "ADD", cluster);
        }
    }

    /// The bridge needs a VM of its own, which a `WasmPlugin` cannot have. Istio's agent downloads
    /// the module of an extension config just as it does a plugin's.
    fn load_bridge(&mut self, plan: &Plan, bridge: &mut Value, present: &Present) {
        let earlier = present
            .patches
            .into_iter()
            .flat_map(|it| it.list("spec.config_patches"));
        let mut earlier = earlier.filter(|it| it.text("apply_to") == "EXTENSION_CONFIG");
        if let Some(extension) = earlier.next().filter(|_| bridge.has("config_discovery")) {
            *bridge = extension.at("patch.value").clone();
        }
        let code = bridge.at_mut("typed_config.config.vm_config.code");
        if let Source::File(path) = plan.source {
            *code = template("{local: {filename: $0}}", &[path.into()]);
            return;
        }
        *code = template(
            "{remote: {http_uri: {uri: $0, timeout: 30s}}}",
            &[plan.args.module().into()],
        );
        // The second type is what the agent puts there, denying everything, when the download fails.
        let discovered = template(
            "{name: $0, config_discovery: {config_source: $1, type_urls: [
                type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm,
                type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC]}}",
            &[bridge["name"].clone(), wiring::ads()],
        );
        let extension = std::mem::replace(bridge, discovered);
        self.list.push(template(
            "{applyTo: EXTENSION_CONFIG, patch: {operation: ADD, value: $0}}",
            &[extension],
        ));
    }

    fn add_native(
        &mut self,
        plan: &mut Plan,
        workload: &Workload,
        path: &str,
        settings: &Object,
    ) -> Result<()> {
        let (guard, filters) = wiring::native_filters(plan.args, path, settings)?;
        for (port, _) in &workload.ports {
            if let Some(guard) = &guard {
                let listener = self
                    .push("NETWORK_FILTER", "INSERT_BEFORE", guard.clone())
                    .at_mut("listener");
                listener.set("portNumber", *port);
                listener.set("filterChain.filter.name", MANAGER);
            }
            for filter in &filters {
                self.before_http_filter("envoy.filters.http.router", filter.clone())
                    .set("portNumber", *port);
            }
        }
        plan.notes.push(format!(
            "the native module needs Istio 1.31 or later. For its metrics' usual names, set the runtime value {METRIC_NAMES_FLAG} in the proxy's config"
        ));
        Ok(())
    }
}
