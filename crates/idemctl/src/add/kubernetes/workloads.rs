//! The pods that Istio gives a proxy, their ports, and the names of their route tables.

use anyhow::{Result, bail};
use serde_norway::Value;

use super::Plan;
use super::servers::Server;
use crate::envoy::message::Message;
use crate::resources::{Resource, missing, selects};

const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

pub struct Workload {
    pub namespace: String,
    pub name: String,
    /// In lower case.
    pub kind: String,
    /// What its records are named after. Every version behind one Service must find the same ones.
    pub owner: String,
    pub labels: Value,
    /// All of its pods', of which `labels` selects them by some. Null for a gateway.
    pub pod_labels: Value,
    pub is_gateway: bool,
    pub is_ipv6: bool,
    /// The pod's own, not its Service's.
    pub ports: Vec<(u64, Vec<Server>)>,
    /// Those that `--listener` leaves out.
    others: Vec<(u64, Server)>,
}

impl Workload {
    fn new(owner: &Value, service: &Value, labels: &Value, is_gateway: bool) -> Self {
        Self {
            namespace: service.namespace().into(),
            name: owner.name().into(),
            kind: owner.text("kind").to_lowercase(),
            owner: if is_gateway { owner } else { service }.name().into(),
            others: Vec::new(),
            labels: labels.clone(),
            pod_labels: owner.at("spec.template.metadata.labels").clone(),
            is_gateway,
            is_ipv6: service
                .list("spec.ip_families")
                .first()
                .is_some_and(|it| it == "IPv6"),
            ports: Vec::new(),
        }
    }

    fn add(&mut self, port: u64, server: Server) {
        match self.ports.iter_mut().find(|it| it.0 == port) {
            Some((_, servers)) if servers.iter().any(|it| it.target == server.target) => {}
            Some((_, servers)) => servers.push(server),
            None => self.ports.push((port, vec![server])),
        }
    }

    /// A port that the Service lacks matters only for a server that is chosen.
    fn offer(&mut self, is_chosen: bool, served: Result<(u64, Server)>) -> Result<()> {
        match is_chosen {
            true => served.map(|(port, server)| self.add(port, server))?,
            false => self.others.extend(served.ok()),
        }
        Ok(())
    }

    /// A plugin serves its whole port, so a server that another's wildcard takes needs its own origin.
    pub fn add_overshadowed(&mut self) {
        for (port, server) in std::mem::take(&mut self.others) {
            let mut chosen = self
                .ports
                .iter()
                .filter(|it| it.0 == port)
                .flat_map(|it| &it.1);
            if chosen.any(|it| it.overshadows(&server)) {
                self.add(port, server);
            }
        }
    }

    pub fn shares_pods_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace
            && (selects(&self.labels, &other.labels) || selects(&other.labels, &self.labels))
    }
}

/// Several of Istio's own `Gateway`s can share one workload.
pub fn behind_istio_gateways(plan: &mut Plan, gateways: &[&Value]) -> Result<Vec<Workload>> {
    let mut workloads: Vec<Workload> = Vec::new();
    for gateway in gateways {
        let selector = gateway.at("spec.selector");
        let fits = |it: &&Value| {
            selects(selector, it.at("spec.selector")) || selects(selector, it.at("metadata.labels"))
        };
        let mut services: Vec<_> = plan.input.all("Service").filter(fits).collect();
        services.sort_by_key(|it| it.namespace());
        services.dedup_by_key(|it| it.namespace());
        if services.is_empty() {
            let labels = selector.as_mapping().into_iter().flatten();
            let labels =
                labels.filter_map(|it| Some(format!("{}={}", it.0.as_str()?, it.1.as_str()?)));
            let query = format!("service -A -l {}", labels.collect::<Vec<_>>().join(","));
            return Err(missing(
                &format!("the Service of {}", gateway.label()),
                &query,
            ));
        }
        for service in services {
            let is_it =
                |it: &Workload| it.name == service.name() && it.namespace == service.namespace();
            let index = workloads.iter().position(is_it).unwrap_or_else(|| {
                workloads.push(Workload::new(service, service, selector, true));
                workloads.len() - 1
            });
            add_servers(plan, &mut workloads[index], gateway, service)?;
        }
    }
    Ok(workloads)
}

fn add_servers(
    plan: &mut Plan,
    workload: &mut Workload,
    gateway: &Value,
    service: &Value,
) -> Result<()> {
    for server in gateway.list("spec.servers") {
        let (number, name) = (
            server.number("port.number").unwrap_or_default(),
            server.text("port.name"),
        );
        let passes = server.text("tls.mode").ends_with("PASSTHROUGH");
        let is_secure = match &*server.text("port.protocol").to_uppercase() {
            "HTTPS" if !passes => true,
            "HTTP" | "HTTP2" | "GRPC" | "GRPC-WEB" => false,
            _ => continue,
        };
        let is_chosen =
            plan.chooses(&[name.into(), server.text("name").into(), number.to_string()]);
        let hosts = server.list("hosts").iter();
        let hosts = hosts.filter_map(|it| it.as_str()?.rsplit('/').next());
        let table = format!(
            "https.{number}.{name}.{}.{}",
            gateway.name(),
            gateway.namespace()
        );
        let served = pod_port(plan, service, number).map(|port| {
            let mut served = match is_secure {
                true => secure(table, hosts),
                false => plain(format!("http.{port}")),
            };
            let address = server.at("bind").as_str();
            served.target.extend(address.map(|it| format!(".{it}")));
            (port, served)
        });
        workload.offer(is_chosen, served)?;
    }
    Ok(())
}

/// For a `Gateway` of the Gateway API.
pub fn behind_gateway(plan: &mut Plan, gateway: &Value) -> Result<Workload> {
    let (name, namespace) = (gateway.name(), gateway.namespace());
    let own = format!("{name}-{}", gateway.text("spec.gateway_class_name"));
    let is_its = |it: &&Value| {
        it.namespace() == namespace
            && (it.name() == own
                || ["spec.selector", "metadata.labels"]
                    .iter()
                    .any(|at| it.at(at)[GATEWAY_LABEL] == name))
    };
    let query = format!("service {own} -n {namespace}");
    let service = plan.input.all("Service").find(is_its);
    let service =
        service.ok_or_else(|| missing(&format!("the Service of {}", gateway.label()), &query))?;
    let mut workload = Workload::new(gateway, service, service.at("spec.selector"), true);
    if workload.labels.is_null() {
        workload.labels[GATEWAY_LABEL] = name.into();
    }
    for listener in gateway.list("spec.listeners") {
        let (number, section) = (
            listener.number("port").unwrap_or_default(),
            listener.text("name"),
        );
        let protocol = listener.text("protocol");
        if !["HTTP", "HTTPS"].contains(&protocol) {
            continue;
        }
        let is_chosen = plan.chooses(&[section.into(), number.to_string()]);
        let table = format!(
            "https.{number}.default.{name}~istio-autogenerated-k8s-gateway~{section}.{namespace}"
        );
        let served = pod_port(plan, service, number).map(|port| match protocol {
            "HTTPS" => (
                port,
                secure(table, listener.at("hostname").as_str().into_iter()),
            ),
            _ => (port, plain(format!("http.{port}"))),
        });
        workload.offer(is_chosen, served)?;
    }
    Ok(workload)
}

pub fn with_sidecars(plan: &mut Plan, set: &Value) -> Result<Workload> {
    let pod = set.at("spec.template");
    let serves = |it: &&Value| {
        it.namespace() == set.namespace()
            && selects(it.at("spec.selector"), pod.at("metadata.labels"))
    };
    let services: Vec<_> = plan.input.all("Service").filter(serves).collect();
    for marks in [pod.at("metadata.labels"), pod.at("metadata.annotations")] {
        if marks["sidecar.istio.io/inject"] == "false" {
            bail!("{} has no sidecar; leave it out of the input", set.label());
        }
    }
    let narrowness = |it: &&&Value| it.at("spec.selector").as_mapping().map(|it| it.len());
    let Some(widest) = services
        .iter()
        .min_by_key(|service| (narrowness(service), service.name()))
    else {
        let query = format!("service -n {}", set.namespace());
        return Err(missing(
            &format!("a Service that selects {}", set.label()),
            &query,
        ));
    };
    let labels = [
        set.at("spec.selector.match_labels"),
        pod.at("metadata.labels"),
    ];
    let labels = labels.into_iter().find(|it| !it.is_null()).unwrap_or(pod);
    let mut workload = Workload::new(set, widest, labels, false);
    for service in services {
        for entry in service
            .list("spec.ports")
            .iter()
            .filter(|it| may_be_http(it))
        {
            let number = entry.number("port").unwrap_or_default();
            let port = pod_port(plan, service, number)?;
            if plan.chooses(&[
                entry.text("name").into(),
                number.to_string(),
                port.to_string(),
            ]) {
                workload.add(port, plain(format!("inbound|{port}||")));
            }
        }
    }
    Ok(workload)
}

/// Istio sniffs a port that names no protocol.
fn may_be_http(port: &Value) -> bool {
    let named = port
        .at("app_protocol")
        .as_str()
        .or(port.text("name").split('-').next());
    let opaque = ["https", "mongo", "mysql", "redis", "tcp", "tls", "udp"];
    ["", "TCP"].contains(&port.text("protocol"))
        && !opaque.contains(&&*named.unwrap_or_default().to_lowercase())
}

fn plain(target: String) -> Server {
    let names = Vec::new();
    Server { target, names }
}

fn secure<'a>(target: String, hosts: impl Iterator<Item = &'a str>) -> Server {
    let mut names: Vec<String> = hosts.map(Into::into).collect();
    if names.iter().any(|it| it == "*") {
        names.clear();
    }
    Server { target, names }
}

pub fn pod_port(plan: &Plan, service: &Value, number: u64) -> Result<u64> {
    let ports = service
        .list("spec.ports")
        .iter()
        .filter(|it| it.text("protocol") != "UDP");
    let is_target = |it: &&Value| it.number("target_port") == Some(number);
    let entry = ports
        .clone()
        .find(|it| it.number("port") == Some(number))
        .or(ports.clone().find(is_target));
    let Some(entry) = entry else {
        bail!(
            "{} has no port {number}; leave that listener out with --listener",
            service.label()
        );
    };
    if entry.number("target_port").is_some() || !entry.has("target_port") {
        return Ok(entry.number("target_port").unwrap_or(number));
    }
    let name = entry.text("target_port");
    let pods = plan.input.0.iter().map(|it| it.at("spec.template"));
    let pods = pods.filter(|it| selects(service.at("spec.selector"), it.at("metadata.labels")));
    let mut ports = pods
        .flat_map(|it| it.list("spec.containers"))
        .flat_map(|it| it.list("ports"));
    let found = ports
        .find(|it| it.text("name") == name)
        .and_then(|it| it.number("container_port"));
    found.ok_or_else(|| {
        let what = format!(
            "the workload that has the port {name} of {}",
            service.label()
        );
        missing(&what, &format!("deployment -n {}", service.namespace()))
    })
}
