//! `idemctl settle`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use idempotency_core::config::bearer;
use idempotency_core::model::{Action, Millis, Text};
use idempotency_ops::http::{self, Client};
use idempotency_ops::settle::{Service, Settler};
use idempotency_ops::{Failure, State};
use serde::Serialize;

use super::{list, selection};
use crate::arguments::parse_span;
use crate::exit::Exit;
use crate::output::Output;
use crate::store;

#[derive(clap::Args)]
pub struct Args {
    /// The service's lookup, with {run} for the run's id
    #[arg(long, value_name = "URL")]
    ask: String,
    /// The Envoy cluster that leads to that service; may be repeated. Other clusters' records are
    /// passed over [default: the namespace's only one, for runs that were made with a lookup]
    #[arg(long, value_name = "CLUSTER", value_parser = cluster)]
    service: Vec<Text>,
    /// A variable that holds a bearer token for the service
    #[arg(long, value_name = "VAR")]
    token_env: Option<String>,
    /// How long an outcome must have been unknown before not-run is believed; 0 for a service
    /// that fences [default: the longest in --config, and at least 60s]
    #[arg(long, value_name = "TIME", value_parser = not_run_after)]
    not_run_after: Option<Millis>,
    /// For each lookup
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_span)]
    timeout: Duration,
    /// Ask the service, but change no record
    #[arg(long)]
    dry_run: bool,
    /// Who makes the changes, to be kept in the records
    #[arg(long, env = "USER", value_name = "NAME", default_value = "idemctl")]
    by: String,
    #[command(flatten)]
    selection: selection::Args,
    #[command(flatten)]
    store: store::Args,
}

fn cluster(name: &str) -> Result<Text> {
    ensure!(!name.trim().is_empty(), "it is empty");
    Ok(Text::new(name.trim().as_bytes()))
}

fn not_run_after(text: &str) -> Result<Millis> {
    match text.trim().to_lowercase().as_str() {
        "null" | "none" => Ok(0),
        text => Ok(parse_span(text)?.as_millis().try_into()?),
    }
}

#[derive(Serialize)]
struct Settled {
    record: String,
    result: &'static str,
    /// Why it was left.
    cause: Option<String>,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let (origin, path) = http::split_url(&args.ask).context("--ask")?;
    let token = |name| {
        bearer(name, &|name| std::env::var(name).ok())
            .map_err(|_| anyhow!("--token-env must name a variable that holds one token"))
    };
    let service = Service {
        client: Client::new(origin, args.timeout),
        path: path.parse().map_err(|cause| anyhow!("--ask: {cause}"))?,
        bearer: args.token_env.as_deref().map(token).transpose()?,
        clusters: args.service.clone(),
        not_run_after: args.not_run_after,
    };
    let mut settler = Settler::new(service, (!args.dry_run).then(|| args.by.clone()));
    let records = &mut args.store.records()?;
    let mut unknown = list::find(records, &[State::Unknown], &args.selection.get())?;
    unknown.retain(|summary| settler.covers(summary));
    let mut report = Vec::new();
    for id in unknown.iter().map(|summary| summary.record) {
        let (result, cause) = match (settler.settle(records, id), args.dry_run) {
            (Ok(Action::Resolve), false) => ("resolved", None),
            (Ok(Action::Resolve), true) => ("would-resolve", None),
            (Ok(_), false) => ("released", None),
            (Ok(_), true) => ("would-release", None),
            (Err(error), _) if Failure::of(&error) == Some(Failure::Server) => {
                output.print_as(&report[..], text)?;
                return Err(error.context(format!("unconfirmed {id}")));
            }
            (Err(error), _) => ("left", Some(format!("{error:#}"))),
        };
        report.push(Settled {
            record: id.to_string(),
            result,
            cause,
        });
    }
    output.print_as(&report[..], text)?;
    let is_any_left = report.iter().any(|settled| settled.cause.is_some());
    Ok(Exit::refused_if(is_any_left))
}

fn text(report: &[Settled]) -> String {
    let line = |settled: &Settled| match &settled.cause {
        Some(cause) => format!("{}  {}: {cause}\n", settled.record, settled.result),
        None => format!("{}  {}\n", settled.record, settled.result),
    };
    report.iter().map(line).collect()
}
