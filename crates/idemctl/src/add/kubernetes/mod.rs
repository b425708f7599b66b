//! `idemctl add` on Kubernetes resources. It prints what it adds or changes, and asks no cluster.

mod clusters;
mod envoy_gateway;
mod envoy_proxy;
mod istio;
mod servers;
mod wiring;
mod workloads;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use serde_norway::Value;

use super::settings::{self, Object};
use super::{Args, namespaces, retries, rewire, store};
use crate::check;
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::{File, render, twins};
use crate::exit::Exit;
use crate::output::{Output, print_bytes, print_json};
use crate::resources::{GATEWAY_API, Resource, Resources, missing, selects};
use crate::settings::Settings;
use wiring::Wiring;
use workloads::Workload;

/// The Secret that the proxy's variables come from.
const SECRET: &str = "idempotency";

#[derive(Clone, Copy)]
enum Source<'a> {
    Image(&'a str),
    File(&'a str),
}

struct Plan<'a> {
    args: &'a Args,
    input: Resources<'a>,
    given: Option<Object>,
    source: Source<'a>,
    resources: Vec<Value>,
    notes: Vec<String>,
    /// Those that `--listener` can name.
    listeners: Vec<String>,
    /// Their routes are not seen, so any two gateways may lead to one service.
    gateway_namespaces: BTreeSet<String>,
}

pub fn run(args: &Args, file: &File, output: Output) -> Result<()> {
    let input = Resources::of(&file.documents);
    let on_gateways = input.0.iter().filter(|resource| is_for_gateway(resource));
    let mut plan = Plan {
        args,
        gateway_namespaces: on_gateways
            .flat_map(|resource| namespaces::in_use(resource))
            .collect(),
        input,
        given: settings::given(args)?,
        source: source(args)?,
        resources: Vec::new(),
        notes: Vec::new(),
        listeners: Vec::new(),
    };
    plan.protect_all()?;
    if let Some(unknown) = args.listener.iter().find(|it| !plan.listeners.contains(it)) {
        bail!(
            "there is no listener {unknown}; there are: {}",
            plan.listeners.join(", ")
        );
    }
    ensure!(
        !plan.resources.is_empty(),
        "the input has no listener or port that takes HTTP"
    );
    plan.keep_listeners()?;
    let replaces = |new: &Value, old: &Value| new.label() == old.label();
    let kept = plan
        .input
        .0
        .iter()
        .filter(|old| !plan.resources.iter().any(|new| replaces(new, old)));
    let after = Resources(plan.resources.iter().chain(kept.copied()).collect());
    super::require_safety(&check::resources(&after))?;

    let plugins = plan.resources.iter().flat_map(Plugin::find_all);
    let mut filters = plugins.filter_map(|plugin| plugin.parse().ok().flatten());
    // On a port with TLS servers, the top level has no origin, and takes no request.
    let is_inline = |settings: Settings| {
        settings.forward_clusters().is_empty() && settings.active().any(twins::forbids_retries)
    };
    if filters.any(is_inline) {
        plan.notes.push(retries::NOT_RETRIED.into());
    }
    plan.notes.push("once it is applied, run `idemctl verify URL`: a patch that matches nothing fails in silence".into());
    plan.notes.iter().for_each(|note| eprintln!("{note}"));
    if output.json {
        return print_json(&json!({"apiVersion": "v1", "kind": "List", "items": plan.resources}));
    }
    let documents: Vec<_> = plan
        .resources
        .iter()
        .map(|it| render::block(it) + "\n")
        .collect();
    print_bytes(documents.join("---\n").as_bytes())
}

fn source(args: &Args) -> Result<Source<'_>> {
    let expected = "--module must be an oci:// image, or a file:// path in the proxy's pod";
    let module = args.module.as_deref().context(expected)?;
    match module.split_once("://").context(expected)? {
        ("oci", _) if args.native => {
            bail!(
                "no control plane fetches a native module from an image; mount it, and give its file:// path"
            )
        }
        ("oci", image) if !image.is_empty() => Ok(Source::Image(image)),
        ("file", path) if path.starts_with('/') => Ok(Source::File(path)),
        _ => bail!(expected),
    }
}

impl Plan<'_> {
    fn protect_all(&mut self) -> Result<()> {
        let mut gateways: Vec<_> = self.input.all("Gateway").collect();
        // The first gives all their namespace, which must not depend on the input's order.
        gateways.sort_by_key(|gateway| gateway.label());
        let (standard, istios): (Vec<_>, Vec<_>) = gateways
            .iter()
            .partition(|it| it.text("api_version").starts_with(GATEWAY_API));
        let mut workloads = workloads::behind_istio_gateways(self, &istios)?;
        for gateway in standard {
            let class = gateway.text("spec.gateway_class_name");
            let definition = self.input.all("GatewayClass").find(|it| it.name() == class);
            match definition.map(|it| (it, it.text("spec.controller_name"))) {
                None if class == "istio" => {
                    workloads.push(workloads::behind_gateway(self, gateway)?)
                }
                None => {
                    return Err(missing(
                        &format!("GatewayClass {class}"),
                        &format!("gatewayclass {class}"),
                    ));
                }
                Some((_, "istio.io/gateway-controller")) => {
                    workloads.push(workloads::behind_gateway(self, gateway)?)
                }
                Some((class, name)) if name.contains("envoyproxy.io") => {
                    envoy_gateway::protect(self, gateway, class)?
                }
                Some((_, other)) => {
                    let cause = format!(
                        "{} is run by {other}; add knows Istio's gateways and Envoy Gateway",
                        gateway.label()
                    );
                    ensure!(gateways.len() > 1, cause);
                    self.notes.push(format!("warning: {cause}"));
                }
            }
        }
        let is_gateway = |set: &Value| {
            let labels = set.at("spec.template.metadata.labels");
            workloads.iter().any(|it| selects(&it.labels, labels))
        };
        let sets = self
            .input
            .all("Deployment")
            .chain(self.input.all("StatefulSet"));
        let sets: Vec<_> = sets.filter(|it| !is_gateway(it)).collect();
        if gateways.is_empty() && sets.is_empty() {
            let query = "gateways.gateway.networking.k8s.io,gatewayclass,service";
            return Err(missing("a Gateway, a Deployment or a StatefulSet", query));
        }
        for set in sets {
            workloads.push(workloads::with_sidecars(self, set)?);
        }
        workloads.retain(|it| !it.ports.is_empty());
        workloads.iter_mut().for_each(Workload::add_overshadowed);
        for (index, workload) in workloads.iter().enumerate() {
            let mut earlier = workloads[..index].iter();
            if let Some(other) = earlier.find(|it| it.shares_pods_with(workload)) {
                return Err(Exit::Refused.because(format!(
                    "the selectors of {} and {} overlap, and a request must not meet two filters; give only the wider one",
                    other.name, workload.name
                )));
            }
            istio::protect(self, workload)?;
        }
        Ok(())
    }

    /// The result replaces whole resources, with any listener that they protect now.
    fn keep_listeners(&self) -> Result<()> {
        for new in self
            .resources
            .iter()
            .filter(|_| !self.args.listener.is_empty())
        {
            let old = self.input.0.iter().filter(|it| it.label() == new.label());
            let kept = attachments(new);
            if let Some(lost) = old
                .flat_map(|it| attachments(it))
                .find(|it| !kept.contains(it))
            {
                return Err(Exit::Refused.because(format!(
                    "{} protects {lost} now, and would no longer; give --listener for that too",
                    new.label()
                )));
            }
        }
        Ok(())
    }

    /// Whether `--listener` takes one that has these names.
    fn chooses(&mut self, names: &[String]) -> bool {
        self.listeners
            .extend(names.iter().filter(|it| !it.is_empty()).cloned());
        self.args.listener.is_empty() || names.iter().any(|it| self.args.listener.contains(it))
    }

    /// `present` is those of the filter that the input has for this proxy.
    fn settings(
        &mut self,
        owner: &str,
        is_gateway: bool,
        present: Option<&Object>,
    ) -> Result<Object> {
        let (args, given) = (self.args, self.given.as_ref());
        let mut settings = match present {
            Some(old) => settings::updated(args, given, old)?,
            None => settings::starting(args, given, &Value::Null)?,
        };
        if present.is_none() {
            store::require_one(&settings)?;
        }
        if present.is_none() && !settings.contains_key("namespace") {
            let own = format!("idempotency-{owner}");
            let namespace = match is_gateway {
                true => self.gateway_namespace(owner, own)?,
                false => own,
            };
            settings.insert("namespace".into(), namespace.into());
        }
        if args.native && args.inline {
            settings.insert("guard".into(), false.into());
        }
        if settings::is_in_memory(&settings) {
            self.notes.push(
                "warning: each pod keeps its own records, so a retry that reaches another runs again; give --redis".into(),
            );
        }
        Ok(settings)
    }

    /// That of the other gateways, so that a retry through any of them finds its record.
    fn gateway_namespace(&mut self, owner: &str, own: String) -> Result<String> {
        let shared = namespaces::only(&self.gateway_namespaces)
            .with_context(|| format!("gateway {owner}"))?;
        let Some(shared) = shared else {
            self.gateway_namespaces.insert(own.clone());
            return Ok(own);
        };
        self.notes.push(format!(
            "gateway {owner} shares the namespace {shared}, since gateways may lead to one service; if one stands behind another, add it with a `namespace` of its own"
        ));
        Ok(shared.into())
    }

    /// `separator` is in the name of every cluster that the control plane makes.
    fn warn(
        &mut self,
        old: Option<&Object>,
        new: &Object,
        wiring: &Wiring,
        separator: char,
    ) -> Result<()> {
        self.notes
            .extend(old.into_iter().flat_map(|it| settings::hazards(it, new)));
        for listener in wiring
            .listeners
            .iter()
            .filter(|_| self.args.store.names_redis())
        {
            self.notes.extend(rewire::compare(
                listener,
                &wiring.clusters,
                &self.args.store,
            )?);
        }
        let is_rewired = |old: &Object| {
            settings::parse(self.args, old)
                .is_err_and(|error| error.to_string().starts_with("store"))
        };
        if old.is_some_and(is_rewired) {
            self.notes.push("warning: this replaces the store's wiring, so requests that run across the change end with an unknown outcome".into());
        }
        let has_tls = wiring.clusters.iter().any(|it| it.has("transport_socket"));
        if has_tls && self.args.store.names_redis() && !self.args.store.tls.is_on() {
            self.notes.push(settings::TLS_IS_GONE.into());
        }
        let parsed = settings::parse(self.args, new)?;
        let strangers = parsed
            .config
            .lookups()
            .filter(|it| !it.cluster.contains(separator));
        self.notes.extend(strangers.map(|it| format!(
            "warning: the control plane makes no cluster {}; use a name like outbound|80||orders.shop.svc.cluster.local on Istio, or httproute/shop/orders/rule/0 on Envoy Gateway",
            it.cluster
        )));
        Ok(())
    }

    /// The step that puts the proxy's variables in a Secret.
    fn ask_for_secret(&mut self, namespace: &str, variables: &[String]) {
        let literals: String = variables
            .iter()
            .map(|it| format!(" --from-literal {it}=..."))
            .collect();
        self.notes.push(format!(
            "first create the Secret: kubectl -n {namespace} create secret generic {SECRET}{literals}"
        ));
    }
}

fn is_for_gateway(resource: &Value) -> bool {
    let parts = resource.at("spec").descendants();
    let says_so = |part: &&Value| part["context"] == "GATEWAY" || part["mode"] == "CLIENT";
    resource.text("kind") == "EnvoyPatchPolicy" || parts.iter().any(says_so)
}

/// The ports and route tables that a resource's patches or plugin apply to.
fn attachments(resource: &Value) -> Vec<String> {
    let of_part = |part: &Value| {
        let port = part.number("port_number").or(part.number("number"));
        let named = part.text("json_path").split('\'').nth(1);
        let table = part.at("rds.route_config_name").as_str().or(named);
        port.map(|it| format!("port {it}"))
            .or(table.map(Into::into))
    };
    resource
        .at("spec")
        .descendants()
        .into_iter()
        .filter_map(of_part)
        .collect()
}

fn resource(version: &str, kind: &str, (namespace, name): (&str, &str), spec: Value) -> Value {
    let mut resource = Value::Null;
    resource.set("apiVersion", version);
    resource.set("kind", kind);
    resource.set("metadata.name", name);
    resource.set("metadata.namespace", namespace);
    resource.set("spec", spec);
    resource
}

/// A user's resource, without what the cluster has written into it.
fn for_applying(present: &Value) -> Value {
    let mut resource = present.clone();
    resource.unset("status");
    let metadata = resource.at_mut("metadata");
    for field in [
        "creation_timestamp",
        "generation",
        "managed_fields",
        "resource_version",
        "uid",
    ] {
        metadata.unset(field);
    }
    if let Some(annotations) = metadata
        .get_mut("annotations")
        .and_then(Value::as_mapping_mut)
    {
        annotations.shift_remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    resource
}

/// YAML in flow style, with these as its `$0`, `$1` and so on.
fn template(text: &str, values: &[Value]) -> Value {
    fn fill(part: &mut Value, values: &[Value]) {
        match part {
            Value::String(text) => {
                let index = text
                    .strip_prefix('$')
                    .and_then(|it| it.parse::<usize>().ok());
                index.into_iter().for_each(|it| *part = values[it].clone());
            }
            Value::Sequence(items) => items.iter_mut().for_each(|it| fill(it, values)),
            Value::Mapping(fields) => fields.values_mut().for_each(|it| fill(it, values)),
            _ => {}
        }
    }
    let mut value = serde_norway::from_str(text).expect("a template is YAML");
    fill(&mut value, values);
    value
}
