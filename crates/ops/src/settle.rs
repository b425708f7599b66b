//! The filter's lookup, for unknown outcomes that no retry has come back to.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use idempotency_core::config::DEFAULT_NOT_RUN_AFTER;
use idempotency_core::model::{
    Action, Asked, Conclusion, Doubt, Event, Happened, LookupPath, Millis, Outcome, Question,
    RecordId, Response, Text, Token,
};
use idempotency_core::store::Prior;

use crate::http::Client;
use crate::{Entry, Pace, Records, Selection, State, Summary, random, unix_time};

/// Whom to ask, and about which records.
pub struct Lookups {
    pub services: Vec<Service>,
    pub selection: Selection,
    /// Default: the longest in the filter's settings.
    pub not_run_after: Option<Millis>,
    /// Ask, but change no record.
    pub is_dry_run: bool,
}

pub struct Service {
    pub client: Client,
    /// For people to read.
    pub url: String,
    pub path: LookupPath,
    /// The value of `Authorization`.
    pub bearer: Option<String>,
    /// The Envoy clusters that lead to it. If there is none, the namespace must have only one.
    pub clusters: Vec<Text>,
    /// Those of them that another lookup answers for too. Either may be the one that knows a run.
    pub shared_clusters: Vec<Text>,
    /// The operator named the clusters, and so vouches for runs that were made with no lookup.
    pub is_named: bool,
    /// Its address is the one that Envoy uses, which from this machine may lead somewhere else.
    pub is_from_config: bool,
}

impl Service {
    /// False for a record that is known to be another service's.
    fn covers(&self, record: &Summary) -> bool {
        let is_ours = |name: &String| self.clusters.contains(&Text::new(name.as_bytes()));
        self.clusters.is_empty() || record.service.as_ref().is_none_or(is_ours)
    }

    fn ask(&self, id: &RecordId, question: &Question, limit: usize) -> Result<Answer> {
        let mut headers = question.headers(id, &self.path);
        if let Some(bearer) = &self.bearer {
            headers.push("authorization", bearer);
        }
        // As the filter does, since a cluster's address may serve several hosts.
        let host = &question.record.details.host;
        if self.is_from_config && !host.is_empty() {
            headers.push("host", host.as_bytes());
        }
        let mut reply = self.client.send("GET", &headers, b"", limit)?;
        Ok((Outcome::take_from(&mut reply.headers), reply))
    }
}

type Answer = (Option<Outcome>, Response);

impl Lookups {
    pub fn covers(&self, record: &Summary) -> bool {
        self.services.iter().any(|service| service.covers(record))
    }
}

/// For one pass over the records: what it learns of the store is not read again.
pub struct Settler<'a> {
    lookups: &'a Lookups,
    /// Who is named in the records' histories.
    author: &'a str,
    /// The clusters that the namespace's records were routed to. Finding them reads every record.
    clusters_in_use: Option<BTreeSet<Text>>,
    /// For each cluster, a run that its service is known to have completed.
    witnesses: BTreeMap<Text, Option<(RecordId, Question)>>,
}

impl<'a> Settler<'a> {
    pub fn new(lookups: &'a Lookups, author: &'a str) -> Self {
        Self {
            lookups,
            author,
            clusters_in_use: None,
            witnesses: BTreeMap::new(),
        }
    }

    /// Resolves or releases the record, as the service says. The error is why it did neither.
    pub fn settle(&mut self, records: &mut Records, id: RecordId) -> Result<Action> {
        const CHANGED: &str = "it changed in the meantime";
        let entry = records.find(id)?.context("it has expired")?;
        ensure!(entry.state() == State::Unknown, CHANGED);
        ensure!(
            self.lookups.selection.includes(&entry),
            "the options that choose records, such as --path, leave it out"
        );
        let record = entry.record.as_ref().ok();
        let question = record.and_then(|record| Question::about(record, entry.expires_in));
        let question = question.context("the service was not told a run id for it")?;
        let (prior, token) = (Prior::new(&entry.stamp, question.left), Token(random()?));

        let mut answer = Err(anyhow!("no lookup answers for its service"));
        let summary = entry.summary();
        for service in &self.lookups.services {
            if answer.is_err() && service.covers(&summary) {
                answer = self.ask(records, service, &id, &question);
            }
        }
        let limit = records.largest_response();
        let (action, change) = match answer? {
            Some(response) => (Action::Resolve, question.completed(token, response, limit)),
            None => (
                Action::Release,
                question.record.released(token, entry.time_left()),
            ),
        };
        if !self.lookups.is_dry_run {
            let change = change.noted(Event::of_lookup(action, self.author, unix_time()?));
            records.swap(id, prior, change)?.context(CHANGED)?;
        }
        Ok(action)
    }

    /// The run's response, or `None` if it has not run and never will.
    fn ask(
        &mut self,
        records: &mut Records,
        service: &Service,
        id: &RecordId,
        question: &Question,
    ) -> Result<Option<Response>> {
        let (outcome, reply) = service.ask(id, question, records.largest_response() + 1)?;
        let status = reply.status;
        let wait = self.lookups.not_run_after.unwrap_or_else(|| {
            let policies = records.policies();
            let waits = policies.filter_map(|policy| policy.lookup.as_ref()?.not_run_after);
            waits.fold(DEFAULT_NOT_RUN_AFTER, Millis::max)
        });
        let cluster = &question.record.details.service;
        let asked = Asked {
            not_run_after: Some(wait),
            got_the_run: !cluster.is_empty() && !service.shared_clusters.contains(cluster),
            always_kept_ids: service.is_named,
        };
        match question.conclude(outcome, reply, &asked) {
            Conclusion::Completed(response) => Ok(Some(response)),
            Conclusion::NotRun => {
                self.require_its_address(records, service, cluster)
                    .context("the service says not-run, but it may not be the one that ran it")?;
                Ok(None)
            }
            Conclusion::TooEarly(wait) => bail!(
                "the service says not-run, which can be believed in {}",
                humantime::format_duration(Duration::from_secs(wait.div_ceil(1000)))
            ),
            Conclusion::Doubted(doubt) => {
                bail!("the service says not-run, but {}", explain(doubt, cluster))
            }
            Conclusion::None if outcome == Some(Outcome::Unknown) => {
                bail!("the service says that it does not know either")
            }
            Conclusion::None => bail!(
                "the service answered {status}, with no Idempotency-Outcome of completed or not-run"
            ),
        }
    }

    /// Fails if the other records suggest that the address leads to another service than `cluster`.
    fn require_its_address(
        &mut self,
        records: &mut Records,
        service: &Service,
        cluster: &Text,
    ) -> Result<()> {
        if !service.clusters.contains(cluster) {
            self.require_only_service(records, service, cluster)?;
        }
        match service.is_named && !service.is_from_config {
            true => Ok(()),
            false => self.require_witness_known(records, service, cluster),
        }
    }

    fn require_only_service(
        &mut self,
        records: &mut Records,
        service: &Service,
        its: &Text,
    ) -> Result<()> {
        let in_use = match &self.clusters_in_use {
            Some(in_use) => in_use,
            None => self.clusters_in_use.insert(clusters_in_use(records)?),
        };
        ensure!(
            service.clusters.is_empty() && in_use.iter().all(|cluster| cluster == its),
            "the namespace has records of several services ({}); name the one that is asked with \
             --service",
            in_use.iter().map(name).collect::<Vec<_>>().join(", ")
        );
        Ok(())
    }

    /// Another service denies every run, and so does a test copy on the operator's own 127.0.0.1.
    fn require_witness_known(
        &mut self,
        records: &mut Records,
        service: &Service,
        cluster: &Text,
    ) -> Result<()> {
        if !self.witnesses.contains_key(cluster) {
            let found = completed_run(records, cluster)?;
            self.witnesses.insert(cluster.clone(), found);
        }
        if let Some((id, question)) = &self.witnesses[cluster] {
            ensure!(
                service.ask(id, question, 0)?.0 != Some(Outcome::NotRun),
                "{} also denies record {id}, which did run; name the right one with --ask and --service",
                service.url
            );
        }
        Ok(())
    }
}

fn explain(doubt: Doubt, cluster: &Text) -> String {
    match doubt {
        Doubt::Restored => "the record was restored, and a later run may have been lost".into(),
        _ if cluster.is_empty() => {
            "the record does not say which service ran it; if this one, use release".into()
        }
        Doubt::RanWithNoLookup => format!(
            "the run was made with no lookup; if the service was keeping run ids by then, pass \
             --service {}",
            name(cluster)
        ),
        Doubt::OtherService => format!(
            "--config has several lookups for {}; choose with --ask and --path",
            name(cluster)
        ),
    }
}

fn name(cluster: &Text) -> String {
    cluster.as_bytes().escape_ascii().to_string()
}

fn clusters_in_use(records: &mut Records) -> Result<BTreeSet<Text>> {
    let (mut clusters, mut pace) = (BTreeSet::new(), Pace::start());
    let note = |entry: &Entry| clusters.extend([entry.details().service.clone()]);
    records.scan(&State::LISTED, &Selection::default(), note, |_| {
        pace.rest();
        ControlFlow::Continue(())
    })?;
    clusters.remove(&Text::default());
    Ok(clusters)
}

/// Any run that this cluster answered with success while it was keeping run ids.
fn completed_run(records: &mut Records, cluster: &Text) -> Result<Option<(RecordId, Question)>> {
    let question_about = |entry: &Entry| {
        let record = entry.record.as_ref().ok()?;
        let (details, last) = (&record.details, record.details.history.events().last()?);
        let is_witness = details.service == *cluster
            && details.had_lookup
            && last.what == Happened::Completed
            && record.response.as_ref()?.status / 100 == 2;
        Some(Question {
            run: record.run().filter(|_| is_witness)?,
            record: record.clone(),
            left: entry.expires_in,
            age: 0,
        })
    };
    let (found, mut pace) = (OnceCell::new(), Pace::start());
    let note = |entry: &Entry| {
        if let Some(question) = question_about(entry) {
            found.get_or_init(|| (entry.id, question));
        }
    };
    records.scan(&[State::Completed], &Selection::default(), note, |_| {
        pace.rest();
        match found.get() {
            Some(_) => ControlFlow::Break(()),
            None => ControlFlow::Continue(()),
        }
    })?;
    Ok(found.into_inner())
}
