//! The filter's lookup, for unknown outcomes that no retry has come back to.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use idempotency_core::config::DEFAULT_NOT_RUN_AFTER;
use idempotency_core::model::{
    Action, Conclusion, Details, Event, LookupPath, Millis, Outcome, Question, RecordId, Response,
    Text, Token,
};
use idempotency_core::store::Prior;

use crate::http::Client;
use crate::{Entry, Records, Selection, State, Summary, random, unix_time};

/// The service that is asked.
pub struct Service {
    pub client: Client,
    pub path: LookupPath,
    /// The value of `Authorization`.
    pub bearer: Option<String>,
    /// The Envoy clusters that lead to it. If none is named, the namespace must have only one.
    pub clusters: Vec<Text>,
    /// Default: the longest in the filter's settings.
    pub not_run_after: Option<Millis>,
}

pub struct Settler {
    service: Service,
    /// Who is named in the records' histories. With `None` it asks, but changes nothing.
    author: Option<String>,
    /// The clusters that the namespace's records were routed to. Finding them reads every record.
    clusters_in_use: Option<BTreeSet<Text>>,
}

impl Settler {
    pub fn new(service: Service, author: Option<String>) -> Self {
        Self {
            service,
            author,
            clusters_in_use: None,
        }
    }

    /// False for a record that is known to be another service's.
    pub fn covers(&self, record: &Summary) -> bool {
        let clusters = &self.service.clusters;
        let is_named = |name: &String| clusters.contains(&Text::new(name.as_bytes()));
        clusters.is_empty() || record.service.as_ref().is_none_or(is_named)
    }

    /// Resolves or releases the record, as the service says. The error is why it did neither.
    pub fn settle(&mut self, records: &mut Records, id: RecordId) -> Result<Action> {
        const CHANGED: &str = "it changed in the meantime";
        let entry = records.find(id)?.context("it has expired")?;
        ensure!(entry.state() == State::Unknown, CHANGED);
        let record = entry.record.as_ref().ok();
        let question = record.and_then(|record| Question::about(record, entry.expires_in));
        let question = question.context("the service was not told a run id for it")?;
        let (prior, token) = (Prior::new(&entry.stamp, question.left), Token(random()?));
        let limit = records.largest_response();
        let (action, change) = match self.ask(records, &id, &question)? {
            Some(response) => (Action::Resolve, question.completed(token, response, limit)),
            None => (
                Action::Release,
                question.record.released(token, entry.time_left()),
            ),
        };
        if let Some(author) = &self.author {
            let change = change.noted(Event::of_lookup(action, author, unix_time()?));
            records.swap(id, prior, change)?.context(CHANGED)?;
        }
        Ok(action)
    }

    /// The run's response, or `None` if it has not run and never will.
    fn ask(
        &mut self,
        records: &mut Records,
        id: &RecordId,
        question: &Question,
    ) -> Result<Option<Response>> {
        let mut headers = question.headers(id, &self.service.path);
        if let Some(bearer) = &self.service.bearer {
            headers.push("authorization", bearer);
        }
        let limit = records.largest_response() + 1;
        let mut reply = self.service.client.send("GET", &headers, b"", limit)?;
        let (status, outcome) = (reply.status, Outcome::take_from(&mut reply.headers));
        if outcome == Some(Outcome::NotRun) {
            let is_its_run = self.require_its_run(records, &question.record.details);
            is_its_run
                .context("the service says not-run, but it may not be the one that ran it")?;
        }
        let wait = self.service.not_run_after.unwrap_or_else(|| {
            let policies = records.policies();
            let waits = policies.filter_map(|policy| policy.lookup.as_ref()?.not_run_after);
            waits.fold(DEFAULT_NOT_RUN_AFTER, Millis::max)
        });
        match question.conclude(outcome, reply, Some(wait), true) {
            Conclusion::Completed(response) => Ok(Some(response)),
            Conclusion::NotRun => Ok(None),
            Conclusion::TooEarly(wait) => bail!(
                "the service says not-run, which can be believed in {}",
                humantime::format_duration(Duration::from_secs(wait.div_ceil(1000)))
            ),
            Conclusion::None | Conclusion::NotItsRun => bail!(
                "the service answered {status}, with no Idempotency-Outcome of completed or not-run"
            ),
        }
    }

    /// Fails if the service that is asked may never have kept this run's id.
    fn require_its_run(&mut self, records: &mut Records, run: &Details) -> Result<()> {
        ensure!(
            !run.service.is_empty(),
            "the record does not say which service ran it; if this one, use release"
        );
        if self.service.clusters.contains(&run.service) {
            return Ok(());
        }
        let in_use = match &self.clusters_in_use {
            Some(in_use) => in_use,
            None => self.clusters_in_use.insert(clusters_in_use(records)?),
        };
        let name = |cluster: &Text| cluster.as_bytes().escape_ascii().to_string();
        let names = in_use.iter().map(name).collect::<Vec<_>>().join(", ");
        ensure!(
            self.service.clusters.is_empty() && in_use.len() <= 1,
            "the namespace has records of several services ({names}); name the one that is asked \
             with --service"
        );
        ensure!(
            run.had_lookup,
            "the run was made with no lookup; if the service was keeping run ids by then, pass \
             --service {names}"
        );
        Ok(())
    }
}

fn clusters_in_use(records: &mut Records) -> Result<BTreeSet<Text>> {
    let mut clusters = BTreeSet::new();
    let note = |entry: &Entry| clusters.extend([entry.details().service.clone()]);
    records.scan(&State::LISTED, &Selection::default(), note, |_| {})?;
    clusters.remove(&Text::default());
    Ok(clusters)
}
