//! `idemctl verify`: a plugin that matches nothing fails in silence, so this tries it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use idempotency_core::config::NEVER_KEYED;
use idempotency_core::model::{Headers, Response};
use idempotency_ops::Failure;
use idempotency_ops::http::{self, Client};
use idempotency_ops::random;

use crate::exit::Exit;

use crate::arguments::{parse_header, parse_span};
use crate::output::{Output, ask, harmless};

const KEY: &str = "{key}";

#[derive(clap::Args)]
pub struct Args {
    /// Where to send it. A new UUID goes in Idempotency-Key, or wherever the request says {key}
    url: String,
    #[arg(long, short = 'X', default_value = "POST")]
    method: String,
    /// A request header, such as Authorization or Host; may be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The request's body
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<String>,
    /// The PEM certificates to trust [default: the system's]
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// For each of the two requests
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_span)]
    timeout: Duration,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(serde::Serialize)]
struct Verdict {
    protected: bool,
    key: String,
    statuses: [u16; 2],
    reason: String,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let method = args.method.trim().to_ascii_uppercase();
    ensure!(
        !NEVER_KEYED.contains(&&*method),
        "{method} requests are never keyed"
    );
    let key = uuid::Builder::from_random_bytes(random()?)
        .into_uuid()
        .to_string();
    let (origin, path) = http::split_url(&args.url)?;
    let lines = args
        .header
        .iter()
        .map(|line| parse_header(&line.replace(KEY, &key)));
    let mut headers: Headers = lines.collect::<Result<_>>()?;
    let mut parts = args.header.iter().chain(&args.data).chain([&args.url]);
    if !parts.any(|part| part.contains(KEY)) && headers.get("idempotency-key").is_none() {
        headers.push("idempotency-key", &key);
    }
    headers.push(":path", path.replace(KEY, &key));
    let body = args.data.as_deref().unwrap_or_default().replace(KEY, &key);
    let pem = args.tls_ca.as_deref().map(crate::read_file).transpose()?;
    let trusted = pem.as_deref().map(http::certificates).transpose();
    let client = Client::trusting(origin, args.timeout, trusted.context("--tls-ca")?);

    let question = format!(
        "{method} {} will really run, and twice if it is not protected. Send it?",
        harmless(&args.url)
    );
    if !args.yes && !ask(&question)? {
        return Err(Failure::Refused.because("nothing was sent; answer y, or pass --yes"));
    }
    let send = || {
        let reply = client.send(&method, &headers, body.as_bytes(), 1 << 20);
        reply.map_err(|error| Failure::Server.because(format!("{error:#}")))
    };
    let (first, second) = (send()?, send()?);
    let (protected, reason) = judge(&first, &second);
    let statuses = [first.status, second.status];
    output.print(&Verdict {
        protected,
        key,
        statuses,
        reason,
    })?;
    Ok(Exit::refused_if(!protected))
}

fn judge(first: &Response, second: &Response) -> (bool, String) {
    let is_replay = second
        .headers
        .iter()
        .any(|(name, value)| name.windows(6).any(|word| word == b"replay") && value == b"true");
    let reason = match (problem(first), problem(second), first.status) {
        _ if is_replay && first.status == second.status => {
            return (
                true,
                format!(
                    "the second answer is a replay of the first, a {}",
                    first.status
                ),
            );
        }
        (None, Some((code, _)), status)
            if ["response-not-kept", "outcome-unknown"].contains(&&*code) =>
        {
            return (
                true,
                format!("the first answer was {status}, and the second was refused as {code}"),
            );
        }
        (Some((code, detail)), ..) | (_, Some((code, detail)), _) => {
            format!("the filter is there, but answered {code}: {detail}")
        }
        (.., 200..400) => "the second answer is no replay, so the operation ran twice. The filter \
            does not see this request, or only observes it, or looks for its key elsewhere; see \
            `idemctl check --admin`"
            .into(),
        (.., status) => format!(
            "the answer was {status}, which the filter may not store; try a request that succeeds"
        ),
    };
    (false, reason)
}

/// The code and detail of one of the filter's own answers.
fn problem(response: &Response) -> Option<(String, String)> {
    let document: serde_json::Value = serde_json::from_slice(&response.body).ok()?;
    let text = |name| document.get(name)?.as_str().map(harmless);
    text("code")
        .zip(text("detail"))
        .filter(|_| document["error"]["type"] == "idempotency_error")
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.protected {
            "protected"
        } else {
            "not protected"
        };
        writeln!(out, "{verdict}: {}", self.reason)
    }
}
