//! `idemctl settle`: the filter's lookup, for records that no retry has come back to.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use idempotency_core::config::{DEFAULT_NOT_RUN_AFTER, bearer};
use idempotency_core::model::{
    Action, Conclusion, Details, Event, LookupPath, Millis, Outcome, Question, RecordId, Response,
    Text, Token,
};
use idempotency_core::store::Prior;
use serde::Serialize;

use super::change::Author;
use super::entry::{State, as_text, span, text};
use super::selection::Selection;
use super::{Records, scan};
use crate::exit::Exit;
use crate::http::{self, Client};
use crate::keygen::random;
use crate::output::{Output, harmless};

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
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = super::parse_span)]
    timeout: Duration,
    /// Ask the service, but change no record
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    author: Author,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    store: super::Args,
}

fn cluster(name: &str) -> Result<Text> {
    ensure!(!name.trim().is_empty(), "it is empty");
    Ok(Text::new(name.trim().as_bytes()))
}

fn not_run_after(text: &str) -> Result<Millis> {
    match text.trim().to_lowercase().as_str() {
        "null" | "none" => Ok(0),
        text => Ok(super::parse_span(text)?.as_millis().try_into()?),
    }
}

#[derive(Serialize)]
struct Settled {
    #[serde(serialize_with = "as_text")]
    record: RecordId,
    result: &'static str,
    /// Why it was left.
    cause: Option<String>,
}

#[derive(Serialize)]
struct Report(Vec<Settled>);

struct Settler<'a> {
    args: &'a Args,
    records: Records,
    service: Client,
    path: LookupPath,
    bearer: Option<String>,
    /// The clusters that the namespace's records were routed to. Finding them reads every record.
    clusters: OnceCell<BTreeSet<Text>>,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let (origin, path) = http::split_url(&args.ask).context("--ask")?;
    let token = |name| {
        bearer(name, &|name| std::env::var(name).ok())
            .map_err(|_| anyhow!("--token-env must name a variable that holds one token"))
    };
    let settler = Settler {
        args,
        service: Client::new(origin, args.timeout),
        path: path.parse().map_err(|cause| anyhow!("--ask: {cause}"))?,
        bearer: args.token_env.as_deref().map(token).transpose()?,
        records: Records::open(&args.store)?,
        clusters: OnceCell::new(),
    };
    let mut report = Vec::new();
    for summary in scan::find(&settler.records, &[State::Unknown], &args.selection)? {
        let is_ours = |name: &String| args.service.contains(&Text::new(name.as_bytes()));
        if !args.service.is_empty() && !summary.service.as_ref().is_none_or(is_ours) {
            continue;
        }
        let (result, cause) = match settler.settle(summary.record) {
            Ok(result) => (result, None),
            Err(error) if Exit::of(&error) == Exit::StoreFailed => {
                output.print(&Report(report))?;
                return Err(error.context(format!("unconfirmed {}", summary.record)));
            }
            Err(error) => ("left", Some(format!("{error:#}"))),
        };
        report.push(Settled {
            record: summary.record,
            result,
            cause,
        });
    }
    let is_any_left = report.iter().any(|it| it.cause.is_some());
    output.print(&Report(report))?;
    Ok(Exit::refused_if(is_any_left))
}

impl Settler<'_> {
    fn settle(&self, id: RecordId) -> Result<&'static str> {
        const CHANGED: &str = "it changed in the meantime";
        let entry = self.records.find(id)?.context("it has expired")?;
        ensure!(entry.state() == State::Unknown, CHANGED);
        let record = entry.record.as_ref().ok();
        let question = record.and_then(|it| Question::about(it, entry.expires_in));
        let question = question.context("the service was not told a run id for it")?;
        let (prior, token) = (Prior::new(&entry.stamp, question.left), Token(random()?));
        let limit = self.records.largest_response();
        let (action, change) = match self.ask(&id, &question, limit)? {
            Some(response) => (Action::Resolve, question.completed(token, response, limit)),
            None => (
                Action::Release,
                question.record.released(token, entry.time_left()),
            ),
        };
        if !self.args.dry_run {
            let note = Event::of_lookup(action, &self.args.author.by, super::unix_time()?);
            let written = self.records.swap(id, prior, change.noted(note))?;
            written.context(CHANGED)?;
        }
        Ok(match (action, self.args.dry_run) {
            (Action::Resolve, false) => "resolved",
            (Action::Resolve, true) => "would-resolve",
            (_, false) => "released",
            (_, true) => "would-release",
        })
    }

    /// The run's response, or `None` if it has not run and never will.
    fn ask(&self, id: &RecordId, question: &Question, limit: usize) -> Result<Option<Response>> {
        let mut headers = question.headers(id, &self.path);
        if let Some(bearer) = &self.bearer {
            headers.push("authorization", bearer);
        }
        let mut reply = self.service.send("GET", &headers, b"", limit + 1)?;
        let (status, outcome) = (reply.status, Outcome::take_from(&mut reply.headers));
        let lookups = self.records.policies().filter_map(|it| it.lookup.as_ref());
        let configured = lookups.filter_map(|it| it.not_run_after);
        let wait = (self.args.not_run_after)
            .unwrap_or_else(|| configured.fold(DEFAULT_NOT_RUN_AFTER, Millis::max));
        let doubt = match outcome {
            Some(Outcome::NotRun) => self.doubt_about(&question.record.details)?,
            _ => None,
        };
        match question.conclude(outcome, reply, Some(wait), doubt.is_none()) {
            Conclusion::NotItsRun => Err(anyhow!(
                "the service says not-run, but {}",
                doubt.unwrap_or_default()
            )),
            Conclusion::Completed(response) => Ok(Some(response)),
            Conclusion::NotRun => Ok(None),
            Conclusion::TooEarly(wait) => Err(anyhow!(
                "the service says not-run, which can be believed in {}",
                span(wait.div_ceil(1000))
            )),
            Conclusion::None => Err(anyhow!(
                "the service answered {status}, with no Idempotency-Outcome of completed or not-run"
            )),
        }
    }

    /// Why the service that is asked may never have kept this run's id, if there is a reason.
    fn doubt_about(&self, run: &Details) -> Result<Option<String>> {
        if run.service.is_empty() {
            let advice = "the record does not say which service ran it; if this one, use release";
            return Ok(Some(advice.into()));
        }
        if self.args.service.contains(&run.service) {
            return Ok(None);
        }
        let clusters = self.clusters()?;
        let names: Vec<_> = clusters.iter().filter_map(text).collect();
        let names = harmless(&names.join(", "));
        Ok(if !self.args.service.is_empty() || clusters.len() > 1 {
            Some(format!(
                "the namespace has records of several services ({names}); name the one that is \
                 asked with --service"
            ))
        } else if !run.had_lookup {
            Some(format!(
                "the run was made with no lookup; if the service was keeping run ids by then, pass \
                 --service {names}"
            ))
        } else {
            None
        })
    }

    fn clusters(&self) -> Result<&BTreeSet<Text>> {
        if let Some(clusters) = self.clusters.get() {
            return Ok(clusters);
        }
        let (mut clusters, all) = (BTreeSet::new(), Selection::default());
        scan::each(&self.records, State::value_variants(), &all, &mut |entry| {
            clusters.insert(entry.details().service.clone());
        })?;
        clusters.remove(&Text::default());
        Ok(self.clusters.get_or_init(|| clusters))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|it| match &it.cause {
            Some(cause) => writeln!(out, "{}  {}: {cause}", it.record, it.result),
            None => writeln!(out, "{}  {}", it.record, it.result),
        })
    }
}
