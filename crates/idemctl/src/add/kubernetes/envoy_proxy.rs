//! The `EnvoyProxy` of a `Gateway`: its bootstrap, and its pods' module and secrets.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use serde_norway::Value;

use super::plan::{Plan, SECRET, Source, resource};
use crate::envoy::Message;
use crate::envoy::bootstrap::{EXTENSIONS, RUNTIME_LAYERS};
use crate::envoy::text::{self, render};
use crate::resources::{ENVOY_GATEWAY, Resource, missing};
use crate::wiring::filters::METRIC_NAMES_FLAG;
use crate::wiring::{part, yaml};

pub const MOUNTED_MODULE: &str = "/etc/idempotency/plugin.wasm";
const KIND: &str = "EnvoyProxy";
const VOLUME: &str = "idempotency";
const OWN_REFERENCE: &str = "spec.infrastructure.parameters_ref";

/// Adds the `EnvoyProxy` to the plan if it must change, and the `Gateway` if that must name it.
pub fn prepare(
    plan: &mut Plan,
    gateway: &Value,
    class: &Value,
    variables: &BTreeSet<&str>,
) -> Result<()> {
    let (own, shared) = (gateway.at(OWN_REFERENCE), class.at("spec.parameters_ref"));
    let of_class = plan
        .input
        .get(KIND, shared.text("namespace"), shared.text("name"));
    let require = |namespace: &str, name: &str| {
        let query = format!("envoyproxy {name} -n {namespace}");
        let proxy = plan.input.get(KIND, namespace, name).map(for_applying);
        proxy.ok_or_else(|| missing(&format!("{KIND} {name}"), &query))
    };
    let present = match (own.has("name"), shared.has("name")) {
        (true, _) => Some(require(gateway.namespace(), own.text("name"))?),
        (_, true) => Some(require(shared.text("namespace"), shared.text("name"))?),
        _ => None,
    };
    let name = format!("idempotency-{}", gateway.name());
    let api = (ENVOY_GATEWAY, KIND);
    let new = resource(api, gateway.namespace(), &name, Value::Null);
    let mut proxy = present.clone().unwrap_or(new);
    let merges = |proxy: &&Value| proxy.flag("spec.merge_gateways");
    if let Some(proxy) = of_class.into_iter().chain([&proxy]).find(merges) {
        bail!(
            "{} merges Gateways into one Envoy, whose listeners add cannot tell from one Gateway",
            proxy.label()
        );
    }
    extend_bootstrap(plan.args.native, proxy.at_mut("spec.bootstrap"))?;
    equip_pods(plan, &mut proxy, variables)?;
    if present.as_ref() != Some(&proxy) {
        plan.notes.push(format!(
            "{} changes, which restarts the Envoys; keyed requests get 503 from one that has not restarted yet",
            proxy.label()
        ));
        if !plan.resources.contains(&proxy) {
            plan.resources.push(proxy);
        }
    }
    if present.is_none() {
        let mut gateway = for_applying(gateway);
        let reference = "{group: gateway.envoyproxy.io, kind: EnvoyProxy, name: $name}";
        gateway.set("spec.infrastructure.parametersRef", yaml!(reference, name));
        plan.resources.push(gateway);
    }
    Ok(())
}

/// Internal listeners for the Wasm module, and its metrics' names for the native one.
fn extend_bootstrap(native: bool, bootstrap: &mut Value) -> Result<()> {
    let (mark, list, part) = match native {
        true => (METRIC_NAMES_FLAG, RUNTIME_LAYERS, part!("metric_names")),
        false => ("InternalListener", EXTENSIONS, part!("internal_listeners")),
    };
    if render::flow(bootstrap).contains(mark) {
        return Ok(());
    }
    if bootstrap.text("type") == "JSONPatch" {
        let path = format!("/{}", list.replace('.', "/"));
        let exists = native || render::flow(bootstrap).contains(&path);
        let (path, value) = match exists {
            true => (format!("{path}/-"), part),
            false => (path, vec![part].into()),
        };
        let patch = yaml!("{op: add, path: $path, value: $value}", path, value);
        bootstrap.push("jsonPatches", patch);
        return Ok(());
    }
    if !bootstrap.has("value") {
        bootstrap.set("type", "Merge");
    }
    let mut config = text::parse(bootstrap.text("value"))?;
    config.list_mut(list).push(part);
    bootstrap.set("value", render::block(&config) + "\n");
    Ok(())
}

fn equip_pods(plan: &mut Plan, proxy: &mut Value, variables: &BTreeSet<&str>) -> Result<()> {
    let is_host = proxy.text("spec.provider.type") == "Host";
    match plan.source {
        Source::File(path) => plan.notes.push(format!(
            "each Envoy must have the module at {path} before you apply this"
        )),
        Source::Image(_) => ensure!(
            !is_host,
            "Envoy Gateway fetches no image for a patch, and a host mounts none; give a file:// path"
        ),
    }
    if is_host || (variables.is_empty() && matches!(plan.source, Source::File(_))) {
        return Ok(());
    }
    proxy.set("spec.provider.type", "Kubernetes");
    let provider = proxy.at_mut("spec.provider.kubernetes");
    let kind = match provider.has("envoyDaemonSet") {
        true => "envoyDaemonSet",
        false => "envoyDeployment",
    };
    let mut put = |list: &str, item: Value| {
        let items = provider.at_mut(kind).list_mut(list);
        let is_it = |present: &&mut Value| present["name"] == item["name"];
        match items.iter_mut().find(is_it) {
            Some(present) if item["name"] == VOLUME => *present = item,
            Some(_) => {}
            None => items.push(item),
        }
    };
    if let Source::Image(image) = plan.source {
        let volume = yaml!("{name: $VOLUME, image: {reference: $image}}", VOLUME, image);
        put("pod.volumes", volume);
        let mount = yaml!("{name: $VOLUME, mountPath: /etc/idempotency}", VOLUME);
        put("container.volumeMounts", mount);
        plan.notes.push(
            "the image is mounted as a volume, which needs Kubernetes 1.35 or its ImageVolume feature; otherwise mount the module, and give its file:// path".into(),
        );
    }
    for name in variables {
        let variable = "{name: $name, valueFrom: {secretKeyRef: {name: $SECRET, key: $name}}}";
        put("container.env", yaml!(variable, name, SECRET));
    }
    if !variables.is_empty() {
        plan.ask_for_secret("envoy-gateway-system", variables);
    }
    Ok(())
}

/// A user's resource, without what the cluster has written into it.
fn for_applying(present: &Value) -> Value {
    let mut resource = present.clone();
    resource.unset("status");
    let metadata = resource.at_mut("metadata");
    let written = "creation_timestamp generation managed_fields resource_version uid";
    written.split(' ').for_each(|field| metadata.unset(field));
    for annotations in metadata.items_mut("annotations") {
        annotations.unset("kubectl.kubernetes.io/last-applied-configuration");
    }
    resource
}
