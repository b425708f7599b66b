//! Calls to a service, or to Envoy's admin interface.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use idempotency_core::model::{Headers, Response};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, http};

pub struct Client {
    agent: Agent,
    origin: String,
}

/// A URL's scheme and host, and the rest. It stays out of errors, as it may hold a password.
pub fn split_url(url: &str) -> Result<(String, &str)> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let scheme = scheme.to_lowercase();
    ensure!(
        ["http", "https"].contains(&scheme.as_str())
            && !rest.contains('@')
            && host.parse::<http::uri::Authority>().is_ok(),
        "expected a URL like http://HOST:PORT, with no password in it"
    );
    Ok((format!("{scheme}://{host}"), path))
}

pub fn certificates(pem: &[u8]) -> Result<RootCerts> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(pem) {
        if let PemItem::Certificate(certificate) = item? {
            certificates.push(certificate);
        }
    }
    ensure!(!certificates.is_empty(), "it has no certificate");
    Ok(certificates.into())
}

impl Client {
    /// It talks to `origin` alone: it follows no redirect, and takes no proxy from the environment.
    pub fn new(origin: String, timeout: Duration) -> Self {
        Self::trusting(origin, timeout, None)
    }

    /// `None` is the system's certificates.
    pub fn trusting(origin: String, timeout: Duration, roots: Option<RootCerts>) -> Self {
        // The provider that `redis` uses. With a second one linked in, it could not choose.
        #[expect(deprecated, reason = "it only lacks post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(roots.unwrap_or(RootCerts::PlatformVerifier));
        let config = Agent::config_builder()
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .tls_config(tls.build());
        let agent = config.build().into();
        Self { agent, origin }
    }

    /// `headers` include `:path`. At most `limit` bytes of the body are read.
    pub fn send(
        &self,
        method: &str,
        headers: &Headers,
        body: &[u8],
        limit: usize,
    ) -> Result<Response> {
        let path = headers.get(":path").unwrap_or_default();
        let url = [self.origin.as_bytes(), path].concat();
        let mut request = http::Request::builder().method(method).uri(url);
        for (name, value) in headers.iter().filter(|(name, _)| *name != b":path") {
            request = request.header(name, value);
        }
        let exchange = || {
            let reply = match method {
                "GET" => self.agent.run(request.body(())?),
                _ => self.agent.run(request.body(body)?),
            };
            let (head, body) = reply?.into_parts();
            let mut bytes = Vec::new();
            (body.into_reader().take(limit as u64)).read_to_end(&mut bytes)?;
            let lines = head.headers.iter();
            anyhow::Ok(Response {
                status: head.status.as_u16(),
                headers: lines
                    .map(|(name, value)| (name.as_str(), value.as_bytes()))
                    .collect(),
                body: bytes.into(),
                ..Response::default()
            })
        };
        exchange().with_context(|| format!("no answer from {}", self.origin))
    }
}
