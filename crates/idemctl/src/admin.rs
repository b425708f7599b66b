//! Envoy's admin interface.

use std::time::Duration;

use anyhow::{Context, Result};
use idempotency_core::model::Headers;
use idempotency_ops::Failure;
use idempotency_ops::http::{self, Client};

/// A large mesh's config dump has tens of megabytes.
const LARGEST_PAGE: usize = 256 << 20;

pub struct Admin {
    client: Client,
    prefix: String,
}

impl Admin {
    pub fn new(url: &str, timeout: Duration) -> Result<Self> {
        let (origin, prefix) = http::split_url(url).context("--admin")?;
        Ok(Self {
            client: Client::new(origin, timeout),
            prefix: prefix.trim_end_matches('/').into(),
        })
    }

    pub fn call(&self, method: &str, path: &str) -> Result<String> {
        let headers = Headers::from_iter([(":path", format!("{}{path}", self.prefix))]);
        match self.client.send(method, &headers, b"", LARGEST_PAGE) {
            Ok(reply) if reply.status == 200 => Ok(String::from_utf8_lossy(&reply.body).into()),
            Ok(reply) => Err(Failure::Server.because(format!(
                "{method} {path} got {}; is that Envoy's admin interface?",
                reply.status
            ))),
            Err(error) => Err(Failure::Server.because(format!("{error:#}"))),
        }
    }
}
