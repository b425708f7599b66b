//! The `EnvoyProxy` of a `Gateway`: its bootstrap, and its pods' module and secrets.

use anyhow::{Result, bail, ensure};
use serde_norway::Value;

use super::{Plan, SECRET, Source, for_applying, resource, template};
use crate::add::native;
use crate::add::parts::Parts;
use crate::envoy::message::Message;
use crate::envoy::{METRIC_NAMES_FLAG, RUNTIME_LAYERS, render, yaml};
use crate::resources::{ENVOY_GATEWAY, Resource};

pub const MOUNTED_MODULE: &str = "/etc/idempotency/plugin.wasm";
const VOLUME: &str = "idempotency";
const OWN_REFERENCE: &str = "spec.infrastructure.parameters_ref";

pub fn prepare(
    plan: &mut Plan,
    gateway: &Value,
    class: &Value,
    variables: &[String],
) -> Result<()> {
    let (own, shared) = (gateway.at(OWN_REFERENCE), class.at("spec.parameters_ref"));
    let named = match (own.has("name"), shared.has("name")) {
        (true, _) => Some((gateway.namespace(), own.text("name"))),
        (_, true) => Some((shared.text("namespace"), shared.text("name"))),
        _ => None,
    };
    let present = named.map(|(namespace, name)| plan.input.require("EnvoyProxy", namespace, name));
    let present = present.transpose()?.map(for_applying);
    let name = format!("idempotency-{}", gateway.name());
    let new = || {
        resource(
            ENVOY_GATEWAY,
            "EnvoyProxy",
            (gateway.namespace(), &name),
            Value::Null,
        )
    };
    let mut proxy = present.clone().unwrap_or_else(new);
    let of_class = plan
        .input
        .get("EnvoyProxy", shared.text("namespace"), shared.text("name"));
    if let Some(proxy) = of_class
        .into_iter()
        .chain([&proxy])
        .find(|it| it.flag("spec.merge_gateways"))
    {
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
        let reference = template(
            "{group: gateway.envoyproxy.io, kind: EnvoyProxy, name: $0}",
            &[name.into()],
        );
        gateway.set("spec.infrastructure.parametersRef", reference);
        plan.resources.push(gateway);
    }
    Ok(())
}

/// Internal listeners for the Wasm module, and its metrics' names for the native one.
fn extend_bootstrap(native: bool, bootstrap: &mut Value) -> Result<()> {
    let (mark, list, part) = match native {
        true => (
            METRIC_NAMES_FLAG,
            RUNTIME_LAYERS,
            native::Parts::load("")?.layer,
        ),
        false => (
            "InternalListener",
            "bootstrap_extensions",
            Parts::load("")?.internal_listener_extension(),
        ),
    };
    if render::flow(bootstrap).contains(mark) {
        return Ok(());
    }
    if bootstrap.text("type") == "JSONPatch" {
        let path = format!("/{}", list.replace('.', "/"));
        let exists = native || render::flow(bootstrap).contains(&path);
        let patch = match exists {
            true => template(
                "{op: add, path: $0, value: $1}",
                &[format!("{path}/-").into(), part],
            ),
            false => template("{op: add, path: $0, value: [$1]}", &[path.into(), part]),
        };
        bootstrap.list_mut("jsonPatches").push(patch);
        return Ok(());
    }
    if !bootstrap.has("value") {
        bootstrap.set("type", "Merge");
    }
    let mut config = yaml::parse(bootstrap.text("value"))?
        .pop()
        .unwrap_or_default();
    config.list_mut(list).push(part);
    bootstrap.set("value", render::block(&config) + "\n");
    Ok(())
}

fn equip_pods(plan: &mut Plan, proxy: &mut Value, variables: &[String]) -> Result<()> {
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
    let kind = if provider.has("envoyDaemonSet") {
        "envoyDaemonSet"
    } else {
        "envoyDeployment"
    };
    let mut put = |list: &str, item: Value| {
        let items = provider.at_mut(kind).list_mut(list);
        match items.iter_mut().find(|it| it["name"] == item["name"]) {
            Some(present) if item["name"] == VOLUME => *present = item,
            Some(_) => {}
            None => items.push(item),
        }
    };
    if let Source::Image(image) = plan.source {
        put(
            "pod.volumes",
            template(
                "{name: $0, image: {reference: $1}}",
                &[VOLUME.into(), image.into()],
            ),
        );
        put(
            "container.volumeMounts",
            template("{name: $0, mountPath: /etc/idempotency}", &[VOLUME.into()]),
        );
        plan.notes.push(
            "the image is mounted as a volume, which needs Kubernetes 1.35 or its ImageVolume feature; otherwise mount the module, and give its file:// path".into(),
        );
    }
    for name in variables {
        let values = [name.as_str().into(), SECRET.into()];
        put(
            "container.env",
            template(
                "{name: $0, valueFrom: {secretKeyRef: {name: $1, key: $0}}}",
                &values,
            ),
        );
    }
    if !variables.is_empty() {
        plan.ask_for_secret("envoy-gateway-system", variables);
    }
    Ok(())
}
