//! One listener with a TLS server, a route table and an origin for each server name.

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{Config, Setup, Stack, issue_certificate, unique};

/// Requires a client certificate.
const PARTNERS: &str = "partners.test";
/// Has routes for its own name only.
const PUBLIC: &str = "public.test";
/// Has a route for any host.
const CATCH_ALL: &str = "any.test";

struct Gateway {
    stack: Stack,
    certificates: TempDir,
}

impl Gateway {
    async fn start() -> Gateway {
        let certificates = TempDir::new().unwrap();
        let names = format!("DNS:{PARTNERS},DNS:{PUBLIC},DNS:{CATCH_ALL}");
        for name in ["ca", "server", "partner"] {
            issue_certificate(certificates.path(), name, &names);
        }
        let routes = [PARTNERS, PUBLIC, CATCH_ALL].map(
            |name| json!({"match": {"server_name": name}, "forward": {"cluster": origin(name)}}),
        );
        let edit = |config: Config| {
            let config = config.settings(json!({"routes": routes}));
            config.edit(|root| add_servers(&mut root["static_resources"], &certificates))
        };
        Gateway {
            stack: Setup::MEMORY.start(edit).await,
            certificates,
        }
    }

    /// The status and body of a POST. Only on the partners' server is a certificate shown.
    async fn post(&self, server: &str, host: &str, path: &str, keyed: bool) -> String {
        let port = self.stack.envoy.port;
        let mut curl = Command::new("curl");
        curl.current_dir(&self.certificates)
            .args(["--silent", "--show-error", "--max-time", "60"])
            .args(["--noproxy", "*", "--cacert", "ca.pem", "--data", "{}"])
            .args(["--write-out", "%{http_code}"])
            .args(["--resolve", &format!("{server}:{port}:127.0.0.1")])
            .args(["--header", &format!("Host: {host}")])
            .arg(format!("https://{server}:{port}{path}"));
        if server == PARTNERS {
            curl.args(["--cert", "partner.pem", "--key", "partner.key"]);
        }
        if keyed {
            curl.args(["--header", &format!("Idempotency-Key: {path}")]);
        }
        let output = curl.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// For each run of `path`, the server whose route table it took.
    fn tables(&self, path: &str) -> Vec<String> {
        let runs = self.stack.upstream.seen(path);
        let tables = runs.iter().map(|run| run.header("x-table").unwrap().into());
        tables.collect()
    }

    /// Sends a keyed request twice, and asserts one run on the server's own routes.
    async fn assert_protected(&self, server: &str, host: &str) -> String {
        let path = unique("/op");
        let first = self.post(server, host, &path, true).await;
        assert!(first.ends_with("201"), "{first}");
        assert_eq!(self.post(server, host, &path, true).await, first);
        assert_eq!(self.tables(&path), [server]);
        path
    }

    async fn origin_calls(&self, server: &str) -> u64 {
        let stat = format!("cluster.{}.upstream_rq_total", origin(server));
        self.stack.envoy.stat(&stat).await
    }
}

fn origin(server: &str) -> String {
    format!("origin_{}", server.replace('.', "_"))
}

/// Replaces the public listener's filter chain by one for each server, each with its own origin.
fn add_servers(resources: &mut Value, certificates: &TempDir) {
    let copy = |list: &Value, server| -> Value {
        let mut items = list.as_array().unwrap().iter();
        let shipped = items.find(|it| it["name"] == "idempotency_origin").unwrap();
        let renamed = (shipped.to_string()).replace("idempotency_origin", &origin(server));
        serde_json::from_str(&renamed).unwrap()
    };
    let file = |name| json!({"filename": certificates.path().join(name)});
    let mut chains = Vec::new();
    for (server, domain) in [(PARTNERS, PARTNERS), (PUBLIC, PUBLIC), (CATCH_ALL, "*")] {
        let set_routes = |chain: &mut Value| {
            let table = &mut chain["filters"][0]["typed_config"]["route_config"];
            table["virtual_hosts"][0]["domains"] = json!([domain]);
            table["virtual_hosts"][0]["routes"][0]["request_headers_to_add"] =
                json!([{"header": {"key": "x-table", "value": server}}]);
        };
        let mut listener = copy(&resources["listeners"], server);
        set_routes(&mut listener["filter_chains"][0]);
        let cluster = copy(&resources["clusters"], server);
        resources["listeners"]
            .as_array_mut()
            .unwrap()
            .push(listener);
        resources["clusters"].as_array_mut().unwrap().push(cluster);

        let mut chain = resources["listeners"][0]["filter_chains"][0].clone();
        set_routes(&mut chain);
        chain["filter_chain_match"] = json!({"server_names": [server]});
        chain["transport_socket"] = json!({"name": "tls", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
            "require_client_certificate": server == PARTNERS,
            "common_tls_context": {
                "tls_certificates": [{"certificate_chain": file("server.pem"), "private_key": file("server.key")}],
                "validation_context": {"trusted_ca": file("ca.pem")},
            },
        }});
        chains.push(chain);
    }
    let public = &mut resources["listeners"][0];
    public["filter_chains"] = json!(chains);
    public["listener_filters"] = json!([{"name": "tls_inspector", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
    }}]);
}

#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn a_key_and_another_servers_host_open_none_of_its_routes_or_records() {
    let gateway = Gateway::start().await;
    gateway.assert_protected(PUBLIC, PUBLIC).await;
    let recorded = gateway.assert_protected(PARTNERS, PARTNERS).await;

    let path = unique("/op");
    for keyed in [false, true] {
        assert_eq!(gateway.post(PUBLIC, PARTNERS, &path, keyed).await, "404");
    }
    assert_eq!(gateway.stack.upstream.runs(&path), 0);
    assert_eq!(gateway.post(PUBLIC, PARTNERS, &recorded, true).await, "404");
    assert_eq!(gateway.stack.envoy.metric("unrouted").await, 2);

    gateway.assert_protected(CATCH_ALL, PARTNERS).await;
}

#[support::tag(wasm_only, each_envoy)]
#[tokio::test]
async fn the_server_name_picks_the_origin_whatever_the_host() {
    let gateway = Gateway::start().await;
    for (server, host) in [
        (PARTNERS, PARTNERS),
        (PUBLIC, PUBLIC),
        (CATCH_ALL, PARTNERS),
    ] {
        gateway.assert_protected(server, host).await;
        assert_eq!(gateway.origin_calls(server).await, 1, "{server}");
    }
}
