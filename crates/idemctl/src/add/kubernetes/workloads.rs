//! The pods that Istio gives a proxy, their ports, and the names of their route tables.

use anyhow::{Result, bail};
use serde_norway::{Mapping, Value};

use super::plan::Plan;
use super::servers::Server;
use crate::envoy::Message;
use crate::resources::{self, Resource, Resources, missing, selects};

const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
/// Either can tie a Service to a gateway.
const SERVICE_LABELS: [&str; 2] = ["spec.selector", "metadata.labels"];

/// The pods that get one set of resources.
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
            is_ipv6: service.at("spec.ip_families")[0] == "IPv6",
            ports: Vec::new(),
        }
    }

    fn add(&mut self, port: u64, server: Server) {
        match self.ports.iter_mut().find(|(own, _)| *own == port) {
            Some((_, servers)) if servers.iter().any(|known| known.target == server.target) => {}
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
            let on_port = self.ports.iter().filter(|(own, _)| *own == port);
            let mut chosen = on_port.flat_map(|(_, servers)| servers);
            if chosen.any(|chosen| chosen.overshadows(&server)) {
                self.add(port, server);
            }
        }
    }

    pub fn shares_pods_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && resources::overlap(&self.labels, &other.labels)
    }
}

/// Several of Istio's own `Gateway`s can share one workload.
pub fn behind_istio_gateways(plan: &mut Plan, gateways: &[&Value]) -> Result<Vec<Workload>> {
    let mut workloads: Vec<Workload> = Vec::new();
    for gateway in gateways {
        let selector = gateway.at("spec.selector");
        let fits = |service: &&Value| {
            SERVICE_LABELS
                .iter()
                .any(|path| selects(selector, service.at(path)))
        };
        let mut services: Vec<_> = plan.input.all("Service").filter(fits).collect();
        services.sort_by_key(|service| service.namespace());
        services.dedup_by_key(|service| service.namespace());
        if services.is_empty() {
            let labels = selector.as_mapping().into_iter().flatten();
            let labels = labels.filter_map(|(name, value)| {
                Some(format!("{}={}", name.as_str()?, value.as_str()?))
            });
            let query = format!("service -A -l {}", labels.collect::<Vec<_>>().join(","));
            return Err(no_service(gateway, &query));
        }
        for service in services {
            let is_its = |known: &Workload| {
                known.name == service.name() && known.namespace == service.namespace()
            };
            let workload = match workloads.iter().position(is_its) {
                Some(index) => &mut workloads[index],
                None => workloads.push_mut(Workload::new(service, service, selector, true)),
            };
            add_servers(plan, workload, gateway, service)?;
        }
    }
    Ok(workloads)
}

fn no_service(gateway: &Value, query: &str) -> anyhow::Error {
    missing(&format!("the Service of {}", gateway.label()), query)
}

fn add_servers(
    plan: &mut Plan,
    workload: &mut Workload,
    gateway: &Value,
    service: &Value,
) -> Result<()> {
    let owner = format!("{}.{}", gateway.name(), gateway.namespace());
    for server in gateway.list("spec.servers") {
        let number = server.number("port.number").unwrap_or_default();
        let name = server.text("port.name");
        let passes = server.text("tls.mode").ends_with("PASSTHROUGH");
        let is_secure = match &*server.text("port.protocol").to_uppercase() {
            "HTTPS" if !passes => true,
            "HTTP" | "HTTP2" | "GRPC" | "GRPC-WEB" => false,
            _ => continue,
        };
        let is_chosen = plan.chooses(&[name, server.text("name"), &number.to_string()]);
        let hosts = server.list("hosts").iter();
        let hosts = hosts.filter_map(|host| host.as_str()?.rsplit('/').next());
        let address = server.at("bind").as_str();
        let bind = address.map_or(String::new(), |address| format!(".{address}"));
        let table = format!("https.{number}.{name}.{owner}{bind}");
        let served = pod_port(&plan.input, service, number).map(|port| match is_secure {
            true => (port, secure(table, hosts)),
            false => (port, plain(format!("http.{port}{bind}"))),
        });
        workload.offer(is_chosen, served)?;
    }
    Ok(())
}

/// For a `Gateway` of the Gateway API.
pub fn behind_gateway(plan: &mut Plan, gateway: &Value) -> Result<Workload> {
    let (name, namespace) = (gateway.name(), gateway.namespace());
    let own = format!("{name}-{}", gateway.text("spec.gateway_class_name"));
    let is_its = |service: &&Value| {
        let is_labelled = |path: &&str| service.at(path)[GATEWAY_LABEL] == name;
        service.namespace() == namespace
            && (service.name() == own || SERVICE_LABELS.iter().any(is_labelled))
    };
    let Some(service) = plan.input.all("Service").find(is_its) else {
        let query = format!("service {own} -n {namespace}");
        return Err(no_service(gateway, &query));
    };
    let mut workload = Workload::new(gateway, service, service.at("spec.selector"), true);
    if workload.labels.is_null() {
        workload.labels[GATEWAY_LABEL] = name.into();
    }
    for listener in gateway.list("spec.listeners") {
        let number = listener.number("port").unwrap_or_default();
        let (section, protocol) = (listener.text("name"), listener.text("protocol"));
        if !["HTTP", "HTTPS"].contains(&protocol) {
            continue;
        }
        let is_chosen = plan.chooses(&[section, &number.to_string()]);
        let table = format!(
            "https.{number}.default.{name}~istio-autogenerated-k8s-gateway~{section}.{namespace}"
        );
        let hosts = listener.at("hostname").as_str().into_iter();
        let served = pod_port(&plan.input, service, number).map(|port| match protocol {
            "HTTPS" => (port, secure(table, hosts)),
            _ => (port, plain(format!("http.{port}"))),
        });
        workload.offer(is_chosen, served)?;
    }
    Ok(workload)
}

/// For a `Deployment` or a `StatefulSet`.
pub fn with_sidecars(plan: &mut Plan, set: &Value) -> Result<Workload> {
    let pod = set.at("spec.template");
    let serves = |service: &&Value| {
        service.namespace() == set.namespace()
            && selects(service.at("spec.selector"), pod.at("metadata.labels"))
    };
    let services: Vec<_> = plan.input.all("Service").filter(serves).collect();
    for marks in [pod.at("metadata.labels"), pod.at("metadata.annotations")] {
        if marks["sidecar.istio.io/inject"] == "false" {
            bail!("{} has no sidecar; leave it out of the input", set.label());
        }
    }
    let narrowness = |service: &Value| service.at("spec.selector").as_mapping().map(Mapping::len);
    let widest = services
        .iter()
        .min_by_key(|service| (narrowness(service), service.name()));
    let Some(widest) = widest else {
        let what = format!("a Service that selects {}", set.label());
        return Err(missing(&what, &format!("service -n {}", set.namespace())));
    };
    let labels = match set.pod_selector() {
        Value::Null => pod.at("metadata.labels"),
        labels => labels,
    };
    let mut workload = Workload::new(set, widest, labels, false);
    for service in services {
        let entries = service.list("spec.ports").iter();
        for entry in entries.filter(|entry| may_be_http(entry)) {
            let number = entry.number("port").unwrap_or_default();
            let port = pod_port(&plan.input, service, number)?;
            if plan.chooses(&[entry.text("name"), &number.to_string(), &port.to_string()]) {
                workload.add(port, plain(format!("inbound|{port}||")));
            }
        }
    }
    Ok(workload)
}

/// Istio sniffs a port that names no protocol.
fn may_be_http(port: &Value) -> bool {
    let by_name = port.text("name").split('-').next();
    let named = port.at("app_protocol").as_str().or(by_name);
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
    if names.iter().any(|name| name == "*") {
        names.clear();
    }
    Server { target, names }
}

/// The port on the pods that this port of a Service leads to.
pub fn pod_port(input: &Resources, service: &Value, number: u64) -> Result<u64> {
    let with_number = |field| {
        let mut entries = service.list("spec.ports").iter();
        entries.find(|entry| entry["protocol"] != "UDP" && entry.number(field) == Some(number))
    };
    let label = service.label();
    let Some(entry) = with_number("port").or_else(|| with_number("target_port")) else {
        bail!("{label} has no port {number}; leave that listener out with --listener");
    };
    if entry.number("target_port").is_some() || !entry.has("target_port") {
        return Ok(entry.number("target_port").unwrap_or(number));
    }
    let name = entry.text("target_port");
    let pods = input.0.iter().map(|resource| resource.at("spec.template"));
    let pods = pods.filter(|pod| selects(service.at("spec.selector"), pod.at("metadata.labels")));
    let mut ports = pods.flat_map(|pod| pod.each("spec.containers.ports"));
    let named = ports.find(|port| port["name"] == name);
    let number = named.and_then(|port| port.number("container_port"));
    number.ok_or_else(|| {
        let what = format!("the workload that has the port {name} of {label}");
        missing(&what, &format!("deployment -n {}", service.namespace()))
    })
}
