//! `idemctl add` on Kubernetes resources. It prints what it adds or changes, and asks no cluster.

mod clusters;
mod envoy_gateway;
mod envoy_proxy;
mod istio;
mod patched;
mod plan;
mod servers;
mod workloads;

use std::collections::HashSet;

use anyhow::{Result, ensure};
use idempotency_ops::Failure;
use serde_json::json;
use serde_norway::Value;

use super::Args;
use super::settings::NOT_RETRIED;
use crate::check;
use crate::envoy::text::render;
use crate::envoy::{File, Message, Plugin};
use crate::output::{Output, print_bytes, print_json};
use crate::resources::{GATEWAY_API, Resource, Resources, missing, selects};
use crate::settings::Settings;
use crate::wiring::twins;
use plan::Plan;
use workloads::Workload;

pub fn run(args: &Args, file: &File, output: Output) -> Result<()> {
    let mut plan = Plan::new(args, Resources::of(&file.documents))?;
    protect_all(&mut plan)?;
    args.require_listeners(&plan.listeners)?;
    ensure!(
        !plan.resources.is_empty(),
        "the input has no listener or port that takes HTTP"
    );
    if !args.listener.is_empty() {
        keep_listeners(&plan)?;
    }
    let replaced: HashSet<_> = plan.resources.iter().map(Value::label).collect();
    let mut kept = plan.input.0.clone();
    kept.retain(|old| !replaced.contains(&old.label()));
    let after = Resources(plan.resources.iter().chain(kept).collect());
    super::require_safety(&check::resources(&after))?;

    let plugins = plan.resources.iter().flat_map(Plugin::find_all);
    let mut filters = plugins.filter_map(|plugin| Settings::of(&plugin).ok().flatten());
    // On a port with TLS servers, the top level has no origin, and takes no request.
    if filters.any(|settings| {
        settings.origins.is_empty() && settings.active().any(twins::forbids_retries)
    }) {
        plan.notes.push(NOT_RETRIED.into());
    }
    plan.notes.push("once it is applied, run `idemctl verify URL`: a patch that matches nothing fails in silence".into());
    plan.notes.iter().for_each(|note| eprintln!("{note}"));
    if output.json {
        return print_json(&json!({"apiVersion": "v1", "kind": "List", "items": plan.resources}));
    }
    let documents: Vec<_> = plan.resources.iter().map(render::block).collect();
    print_bytes((documents.join("\n---\n") + "\n").as_bytes())
}

fn protect_all(plan: &mut Plan) -> Result<()> {
    let mut gateways: Vec<_> = plan.input.all("Gateway").collect();
    // The first gives all their namespace, which must not depend on the input's order.
    gateways.sort_by_key(|gateway| gateway.label());
    let is_standard = |gateway: &&Value| gateway.text("api_version").starts_with(GATEWAY_API);
    let (standard, istios): (Vec<_>, Vec<_>) = gateways.iter().copied().partition(is_standard);
    let mut workloads = workloads::behind_istio_gateways(plan, &istios)?;
    for gateway in standard {
        let name = gateway.text("spec.gateway_class_name");
        let mut classes = plan.input.all("GatewayClass");
        let class = classes
            .find(|class| class.name() == name)
            .unwrap_or(&Value::Null);
        let controller = class.text("spec.controller_name");
        if controller == "istio.io/gateway-controller" || (class.is_null() && name == "istio") {
            workloads.push(workloads::behind_gateway(plan, gateway)?);
        } else if class.is_null() {
            let query = format!("gatewayclass {name}");
            return Err(missing(&format!("GatewayClass {name}"), &query));
        } else if controller.contains("envoyproxy.io") {
            envoy_gateway::protect(plan, gateway, class)?;
        } else {
            let known = "add knows Istio's gateways and Envoy Gateway";
            let cause = format!("{} is run by {controller}; {known}", gateway.label());
            ensure!(gateways.len() > 1, cause);
            plan.notes.push(format!("warning: {cause}"));
        }
    }
    let is_gateway = |set: &Value| {
        let labels = set.at("spec.template.metadata.labels");
        workloads
            .iter()
            .any(|gateway| selects(&gateway.labels, labels))
    };
    let sets = ["Deployment", "StatefulSet"].map(|kind| plan.input.all(kind));
    let mut sets: Vec<_> = sets.into_iter().flatten().collect();
    sets.retain(|set| !is_gateway(set));
    if gateways.is_empty() && sets.is_empty() {
        let query = "gateways.gateway.networking.k8s.io,gatewayclass,service";
        return Err(missing("a Gateway, a Deployment or a StatefulSet", query));
    }
    for set in sets {
        workloads.push(workloads::with_sidecars(plan, set)?);
    }
    workloads.retain(|workload| !workload.ports.is_empty());
    workloads.iter_mut().for_each(Workload::add_overshadowed);
    for (index, workload) in workloads.iter().enumerate() {
        let mut earlier = workloads[..index].iter();
        if let Some(other) = earlier.find(|other| other.shares_pods_with(workload)) {
            return Err(Failure::Refused.because(format!(
                "the selectors of {} and {} overlap, and a request must not meet two filters; give only the wider one",
                other.name, workload.name
            )));
        }
        istio::protect(plan, workload)?;
    }
    Ok(())
}

/// The result replaces whole resources, so it must have every listener that they protect now.
fn keep_listeners(plan: &Plan) -> Result<()> {
    for new in &plan.resources {
        let (label, kept) = (new.label(), attachments(new));
        let old = plan.input.0.iter().filter(|old| old.label() == label);
        let mut protected = old.flat_map(|old| attachments(old));
        if let Some(lost) = protected.find(|place| !kept.contains(place)) {
            return Err(Failure::Refused.because(format!(
                "{label} protects {lost} now, and would no longer; give --listener for that too"
            )));
        }
    }
    Ok(())
}

/// The ports and route tables that a resource's patches or plugin apply to.
fn attachments(resource: &Value) -> Vec<String> {
    let of_part = |part: &Value| {
        let port = part.number("port_number").or(part.number("number"));
        let named = part.text("json_path").split('\'').nth(1);
        let table = part.at("rds.route_config_name").as_str().or(named);
        port.map(|port| format!("port {port}"))
            .or(table.map(Into::into))
    };
    let parts = resource.at("spec").descendants();
    parts.filter_map(of_part).collect()
}
