//! Envoy Gateway's resources for one `Gateway`. The filter goes in by a patch, directly before the
//! router: an `EnvoyExtensionPolicy` would stand before authorization, and one on a route would
//! replace it.

use anyhow::{Result, bail};
use idempotency_core::config::Role;
use idempotency_core::model::caller::names;
use serde_json::json;
use serde_norway::Value;

use super::wiring::{self, Wiring};
use super::{Plan, Source, clusters, envoy_proxy, resource, servers, template};
use crate::add::lookups;
use crate::add::parts::{self, Parts};
use crate::add::settings::{self, Object};
use crate::envoy::message::Message;
use crate::envoy::plugin::Plugin;
use crate::envoy::xds::LISTENER_TYPE;
use crate::envoy::{PART_LABEL, yaml};
use crate::exit::Exit;
use crate::resources::{ENVOY_GATEWAY, Resource};

const CLUSTER_TYPE: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";

/// A filter chain: its xDS listener, and its route table.
struct Chain {
    listener: String,
    table: String,
}

pub fn protect(plan: &mut Plan, gateway: &Value, class: &Value) -> Result<()> {
    let chains = chains(plan, gateway);
    if chains.is_empty() {
        return Ok(());
    }
    let mut clients = plan.input.policies("ClientTrafficPolicy", gateway);
    if let Some(policy) = clients.find(|it| it.has("spec.http3")) {
        return Err(Exit::Refused.because(format!(
            "{} turns on HTTP/3, whose listener add does not protect; remove its http3",
            policy.label()
        )));
    }
    let (namespace, stem) = (
        gateway.namespace(),
        format!("idempotency-{}", gateway.name()),
    );
    let names = ["wiring", "filter"].map(|part| format!("{stem}-{part}"));
    let [old_wiring, old_filter] = names
        .each_ref()
        .map(|it| plan.input.get("EnvoyPatchPolicy", namespace, it));
    let mut others = plan
        .input
        .all("EnvoyExtensionPolicy")
        .filter(|it| it.namespace() == namespace);
    if let Some(other) = others.find(|it| !Plugin::find_all(it).is_empty()) {
        bail!(
            "{} has the filter already, and a request must not meet two; delete it as you apply this, and leave it out of the input",
            other.label()
        );
    }
    let present = old_filter
        .into_iter()
        .flat_map(Plugin::find_all)
        .find(|it| it.role() == Role::Filter);
    let old = present
        .map(|it| settings::object(&it.settings))
        .transpose()?;
    let mut settings = plan.settings(
        &format!("{namespace}-{}", gateway.name()),
        true,
        old.as_ref(),
    )?;
    settings.remove("forward");
    name_caller(plan, gateway, old.as_ref(), &mut settings)?;
    plan.notes
        .extend(lookups::name_services(&mut settings, |cluster| {
            clusters::of_envoy_gateway(&plan.input, cluster)
        }));
    let parsed = settings::parse(plan.args, &settings)?;
    let variables = wiring::variables(plan.args, &settings)?;
    let path = match plan.source {
        Source::File(path) => path,
        Source::Image(_) => envoy_proxy::MOUNTED_MODULE,
    };
    envoy_proxy::prepare(plan, gateway, class, &variables)?;

    let (mut wiring, mut patches) = (Wiring::default(), Vec::new());
    for chain in &chains {
        let mut settings = settings.clone();
        if !plan.args.native && !plan.args.inline {
            let name = Wiring::default().origin_name(&chain.table);
            wiring::subscribe(wiring.add_origin(&name)?, &chain.table);
            settings.insert("forward".into(), servers::forward(&name));
        }
        patches.extend(chain.patches(plan, path, &settings, &variables)?);
    }
    let added = |kind: &str| {
        let all = old_wiring
            .into_iter()
            .flat_map(|it| it.list("spec.json_patches"));
        all.filter(|it| it.text("type") == kind)
            .map(|it| it.at("operation.value").clone())
            .collect()
    };
    let present = Wiring {
        listeners: added(LISTENER_TYPE),
        clusters: added(CLUSTER_TYPE),
    };
    plan.warn(old.as_ref(), &settings, &present, '/')?;
    plan.notes.extend(wiring.spare_origins(&present, &parsed));
    wiring.add_store(plan.args, path, &present)?;
    let add = |kind: &'static str| {
        move |part: Value| {
            template(
                "{type: $0, name: $1, operation: {op: add, path: '', value: $2}}",
                &[kind.into(), part["name"].clone(), part],
            )
        }
    };
    let clusters = wiring.clusters.into_iter().map(add(CLUSTER_TYPE));
    let hops: Vec<_> = clusters
        .chain(wiring.listeners.into_iter().map(add(LISTENER_TYPE)))
        .collect();
    for (name, part, patches) in [(&names[0], "wiring", hops), (&names[1], "filter", patches)] {
        if patches.is_empty() {
            continue;
        }
        let spec = template(
            "{targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: $0}, type: JSONPatch, jsonPatches: $1}",
            &[gateway.name().into(), patches.into()],
        );
        let mut policy = resource(ENVOY_GATEWAY, "EnvoyPatchPolicy", (namespace, name), spec);
        policy.at_mut("metadata.labels")[PART_LABEL] = part.into();
        plan.resources.push(policy);
    }
    plan.notes.push(
        "Envoy Gateway's own config must have extensionApis.enableEnvoyPatchPolicy: true".into(),
    );
    let tables: Vec<_> = chains.iter().map(|it| it.table.as_str()).collect();
    let coverage = settings::coverage(&parsed, &tables.join(", "));
    plan.notes.push(format!("{}: {coverage}", gateway.label()));
    Ok(())
}

/// Listeners on one port share an xDS listener, and those without TLS share a route table too.
fn chains(plan: &mut Plan, gateway: &Value) -> Vec<Chain> {
    let configs = plan
        .input
        .all("ConfigMap")
        .filter_map(|it| it["data"]["envoy-gateway.yaml"].as_str());
    let configs: Vec<_> = configs.flat_map(yaml::parse).flatten().collect();
    let by_port = configs
        .iter()
        .any(|it| it.lists_name("runtime_flags.enabled", "XDSNameSchemeV2"));
    let listeners = gateway.list("spec.listeners");
    let full = |it: &Value| {
        format!(
            "{}/{}/{}",
            gateway.namespace(),
            gateway.name(),
            it.text("name")
        )
    };
    let mut chains: Vec<Chain> = Vec::new();
    for listener in listeners {
        let (port, protocol) = (
            listener.number("port").unwrap_or_default(),
            listener.text("protocol"),
        );
        if !["HTTP", "HTTPS"].contains(&protocol)
            || !plan.chooses(&[listener.text("name").into(), port.to_string()])
        {
            continue;
        }
        let shares =
            |it: &&Value| it.number("port") == Some(port) && it.text("protocol") == protocol;
        let first = listeners.iter().find(shares).unwrap_or(listener);
        let chain = Chain {
            listener: if by_port {
                format!("tcp-{port}")
            } else {
                full(first)
            },
            table: match protocol {
                "HTTPS" => full(listener),
                _ if by_port => format!("http-{port}"),
                _ => full(first),
            },
        };
        if chains.iter().all(|it| it.table != chain.table) {
            chains.push(chain);
        }
    }
    chains
}

/// Sets `caller` only where the filter would see no credentials. It sees any provider's claims,
/// through `envoy/filters/name-claims.yaml`, and Envoy Gateway leaves each token in its place.
fn name_caller(
    plan: &mut Plan,
    gateway: &Value,
    old: Option<&Object>,
    settings: &mut Object,
) -> Result<()> {
    const CLIENT_ID: &str = "spec.api_key_auth.forwardClientIDHeader";
    if settings.contains_key("caller") {
        return Ok(());
    }
    let policies: Vec<_> = plan.input.policies("SecurityPolicy", gateway).collect();
    let is_whole = |target: &&Value| {
        target.text("kind") == "Gateway"
            && target.text("name") == gateway.name()
            && !target.has("section_name")
    };
    let own = policies.iter().find(|policy| {
        policy.namespace() == gateway.namespace() && policy.targets().iter().any(is_whole)
    });
    let verifies = |policy: &&Value| policy.has("spec.jwt") && !policy.flag("spec.jwt.optional");
    let has_claims = own.is_some() && policies.iter().all(verifies);
    let caller = match own {
        _ if has_claims => Some(json!([{"jwt_claim": "iss"}, {"jwt_claim": "sub"}])),
        Some(only) if policies.len() == 1 && only.has(CLIENT_ID) => {
            Some(json!([{"header": only.text(CLIENT_ID)}]))
        }
        _ => None,
    };
    let is_credential =
        |name: &Value| (name.as_str()).is_some_and(|name| names::is_credential(name.as_bytes()));
    let hides_key = |policy: &&&Value| {
        let places = policy.list("spec.api_key_auth.extract_from").iter();
        let mut places =
            places.flat_map(|from| from.list("headers").iter().chain(from.list("cookies")));
        !is_credential(policy.at(CLIENT_ID))
            && (policy.flag("spec.api_key_auth.sanitize") || !places.all(is_credential))
    };
    let hidden = policies.iter().find(hides_key);
    let hidden = hidden.map(|policy| {
        (
            *policy,
            "leaves the filter no API key that it knows for one",
        )
    });
    let mut filters = plan.input.all("HTTPRouteFilter");
    let injector = filters.find(|filter| filter.has("spec.credential_injection"));
    let injector = injector.map(|filter| (filter, "gives every request the same credentials"));
    // Another caller would leave the records behind.
    let was_named = caller.is_some() && old.and_then(|old| old.get("caller")) == caller.as_ref();
    match (caller, hidden.or(injector)) {
        (Some(caller), cause) if was_named || cause.is_some() => {
            plan.notes.push(format!("the caller is {caller}"));
            settings.insert("caller".into(), caller);
            Ok(())
        }
        (_, Some((source, cause))) => Err(Exit::Refused.because(format!(
            "{} {cause}; give --config a `caller` that tells users apart",
            source.label()
        ))),
        (_, None) => Ok(()),
    }
}

impl Chain {
    fn patches(
        &self,
        plan: &Plan,
        path: &str,
        settings: &Object,
        variables: &[String],
    ) -> Result<Vec<Value>> {
        let (guard, filters) = if plan.args.native {
            wiring::native_filters(plan.args, path, settings)?
        } else {
            let variables = variables.iter().map(String::as_str).collect();
            let filter = Parts::load(path)?.filter(&settings::text(settings), variables)?;
            (None, vec![parts::reader_for(&filter), filter])
        };
        let claims = yaml::parse(include_str!(
            "../../../../../envoy/filters/name-claims.yaml"
        ))?;
        let manager = format!(
            "..filters[?(@.typed_config.rds.route_config_name=='{}')]",
            self.table
        );
        let router =
            format!("{manager}.typed_config.http_filters[?(@.name=='envoy.filters.http.router')]");
        let before = |place: &str, filter: Value| {
            let values = [
                LISTENER_TYPE.into(),
                self.listener.as_str().into(),
                place.into(),
                filter,
            ];
            template(
                "{type: $0, name: $1, operation: {op: add, jsonPath: $2, value: $3}}",
                &values,
            )
        };
        let filters = [claims[0][0].clone()].into_iter().chain(filters);
        let mut patches: Vec<_> = filters.map(|it| before(&router, it)).collect();
        patches.extend(guard.map(|it| before(&manager, it)));
        if plan.args.inline && !plan.args.native {
            // An inline body must fit in Envoy's buffer, which is 32 KiB here.
            let size = 2 * settings::parse(plan.args, settings)?.config.largest_body() as u64;
            let values = [
                LISTENER_TYPE.into(),
                self.listener.as_str().into(),
                size.into(),
            ];
            let patch = "{type: $0, name: $1, operation: {op: add, path: /per_connection_buffer_limit_bytes, value: $2}}";
            patches.push(template(patch, &values));
        }
        Ok(patches)
    }
}
