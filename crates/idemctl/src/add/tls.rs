//! TLS to Redis. Envoy checks neither the signer nor the name unless it is told to.

use std::net::IpAddr;

use serde_norway::Value;

use crate::envoy::Message;
use crate::wiring::yaml;

const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";
const CONTEXT: &str =
    "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Reach Redis, and any Sentinels, over TLS. The other --tls options imply it
    #[arg(long, requires = "servers")]
    tls: bool,
    /// Where Envoy will find the PEM certificates to trust [default: the system's]
    #[arg(long, value_name = "PATH", requires = "servers")]
    tls_ca: Option<String>,
    /// The name in every server's certificate [default: the host that it is reached by]
    #[arg(long, value_name = "NAME", requires = "servers")]
    tls_name: Option<String>,
    /// Where Envoy will find its PEM client certificate
    #[arg(long, value_name = "PATH", requires_all = ["servers", "tls_key"])]
    tls_cert: Option<String>,
    /// Where Envoy will find that certificate's key
    #[arg(long, value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<String>,
}

impl Args {
    pub fn is_on(&self) -> bool {
        self.tls || self.tls_ca.is_some() || self.tls_name.is_some() || self.tls_cert.is_some()
    }

    /// The native module's `tls` setting, if it needs one.
    pub fn files(&self) -> Option<serde_json::Value> {
        let files = [
            ("ca", &self.tls_ca),
            ("cert", &self.tls_cert),
            ("key", &self.tls_key),
            ("name", &self.tls_name),
        ];
        let given = files.map(|(name, path)| Some((name, path.as_deref()?)));
        let given: Vec<_> = given.into_iter().flatten().collect();
        (!given.is_empty()).then(|| given.into_iter().collect())
    }

    /// `hosts` is empty for a cluster that checks each server by the name that it was given.
    pub fn secure(&self, cluster: &mut Value, hosts: &[&str]) {
        if !self.is_on() {
            return;
        }
        let names = match &self.tls_name {
            Some(name) => &[name.as_str()],
            None => hosts,
        };
        let is_address = |name: &str| name.parse::<IpAddr>().is_ok();
        cluster.set("transport_socket.name", "envoy.transport_sockets.tls");
        let context = cluster.at_mut("transport_socket.typed_config");
        context.set("@type", CONTEXT);
        if let [name] = names
            && !is_address(name)
        {
            context.set("sni", *name);
        }
        let common = context.at_mut("common_tls_context");
        // Envoy's default for upstream connections stops at TLS 1.2.
        common.set("tls_params.tls_maximum_protocol_version", "TLSv1_3");
        if let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) {
            let pair =
                "{certificate_chain: {filename: $certificate}, private_key: {filename: $key}}";
            common.push("tls_certificates", yaml!(pair, certificate, key));
        }
        let validation = common.at_mut("validation_context");
        let trusted = self.tls_ca.as_deref().unwrap_or(SYSTEM_CERTIFICATES);
        validation.set("trusted_ca.filename", trusted);
        for &name in names {
            let kind = if is_address(name) {
                "IP_ADDRESS"
            } else {
                "DNS"
            };
            let matcher = yaml!("{san_type: $kind, matcher: {exact: $name}}", kind, name);
            validation.push("match_typed_subject_alt_names", matcher);
        }
    }

    /// For the cluster of the servers that a Sentinel or a node names.
    pub fn secure_nodes(&self, nodes: &mut Value) {
        self.secure(nodes, &[]);
        if self.tls_name.is_some() {
            // Otherwise the name that a node is announced by would replace the given one.
            let resolver = nodes.at_mut("cluster_type.typed_config");
            resolver.set("allow_insecure_cluster_options", true);
            nodes.set("upstream_http_protocol_options.auto_sni", false);
        }
    }
}
