//! What `resolve`, `release` and `erase` share: asking first, the swap, and its trace.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use idempotency_core::model::{self, Action, Change, Event, RecordId, Stamp};
use idempotency_core::seal::Unreadable;
use idempotency_core::store::{NEVER, Prior};

use super::Records;
use super::entry::{Entry, State, Summary};
use super::list::Listing;
use crate::exit::Exit;
use crate::output::{Output, ask};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Why, to be kept in the record
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    author: Author,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub store: super::Args,
}

#[derive(clap::Args)]
pub struct Author {
    /// Who makes the change, to be kept in the record
    #[arg(long, env = "USER", value_name = "NAME", default_value = "idemctl")]
    pub by: String,
}

/// A change that is ready to be made.
pub(super) struct Plan {
    pub entry: Entry,
    pub prior: Prior,
    pub change: Change,
}

/// The records that a command is given.
pub(super) enum Targets {
    /// Its result is printed alone, and its failure is the command's.
    One(RecordId),
    Several(BTreeSet<RecordId>),
}

impl Args {
    /// `words` are ids, or `-` for those on standard input.
    pub(super) fn targets(&self, words: &[String]) -> Result<Targets> {
        let parse = |word: &str| super::parse_id(word).context("a record's id is wrong");
        let mut ids = BTreeSet::new();
        for word in words {
            if word != "-" && words.len() == 1 {
                return Ok(Targets::One(parse(word)?));
            } else if word != "-" {
                ids.insert(parse(word)?);
                continue;
            }
            ensure!(self.yes, "- leaves no way to ask first; add --yes");
            let input = String::from_utf8(crate::read_file(Path::new("-"))?)?;
            for word in input.split_whitespace() {
                ids.insert(parse(word)?);
            }
        }
        Ok(Targets::Several(ids))
    }

    /// Asks once. Of several records, one that cannot be changed is reported and left.
    pub(super) fn change_all(
        &self,
        records: &Records,
        targets: Targets,
        (action, question): (Action, &str),
        plan: impl Fn(Entry) -> Result<Plan>,
        output: Output,
    ) -> Result<Exit> {
        let ids = match targets {
            Targets::One(id) => {
                let plan = plan(records.get(id)?)?;
                self.confirm(&plan.entry.summary(), question)?;
                output.print(&self.apply(records, action, plan)?)?;
                return Ok(Exit::Done);
            }
            Targets::Several(ids) => ids,
        };
        let mut exit = Exit::Done;
        let mut leave = |id: RecordId, error: anyhow::Error| {
            match Exit::of(&error) {
                // The change may have been made.
                Exit::StoreFailed => eprintln!("unconfirmed {id}: {error:#}"),
                _ => eprintln!("left {id}: {error:#}"),
            }
            exit = exit.max(Exit::of(&error));
        };
        let mut plans = Vec::new();
        for id in ids {
            match records.get(id).and_then(&plan) {
                Ok(plan) => plans.push(plan),
                Err(error) if Exit::of(&error) == Exit::StoreFailed => return Err(error),
                Err(error) => leave(id, error),
            }
        }
        if !plans.is_empty() {
            let shown = Listing(plans.iter().map(|it| it.entry.summary()).collect());
            self.confirm(&shown, question)?;
        }
        let mut changed = Vec::new();
        for plan in plans {
            let id = plan.entry.id;
            match self.apply(records, action, plan) {
                Ok(summary) => changed.push(summary),
                Err(error) => leave(id, error),
            }
        }
        output.print(&Listing(changed))?;
        Ok(exit)
    }

    pub(super) fn confirm(&self, subject: &impl Display, question: &str) -> Result<()> {
        match self.yes || ask(&format!("{subject}{question}"))? {
            true => Ok(()),
            false => Err(refuse("nothing was changed; answer y, or pass --yes")),
        }
    }

    pub(super) fn apply(&self, records: &Records, action: Action, plan: Plan) -> Result<Summary> {
        let (by, reason) = (&self.author.by, self.reason.as_deref().unwrap_or_default());
        let event = Event::change(
            action,
            super::unix_time()?,
            by.as_bytes(),
            reason.trim().as_bytes(),
        );
        let change = plan.change.noted(event);
        let written = records.swap(plan.entry.id, plan.prior, change)?;
        let left = || refuse("the record changed in the meantime and was left alone; inspect it");
        Ok(written.ok_or_else(left)?.summary())
    }
}

/// What the store must still hold when the change lands: this record, with no live lease.
pub(super) fn guard(records: &Records, entry: &Entry) -> Result<Prior> {
    let was_running = Stamp::of(&entry.stamp).is_some_and(|it| it.state == model::State::Running);
    let ttl = match &entry.record {
        _ if entry.state() == State::Released => {
            return Err(Exit::NotFound.because("the record has been released; its key is free"));
        }
        _ if entry.stamp.is_empty() && entry.expires_in == NEVER => {
            return Err(refuse(
                "the Redis key holds something that is no record; use DEL on it",
            ));
        }
        Err(cause) if !records.has_config && (was_running || *cause == Unreadable::UnknownKey) => {
            return Err(refuse(
                "the record is protected or damaged; pass the filter's --config",
            ));
        }
        Ok(record) => record.ttl,
        // Its own ttl cannot be read, so assume the one that gives the longest lease.
        Err(_) => records.policies().map(|it| it.ttl).min().unwrap_or(0),
    };
    let prior = Prior::unless_leased(&entry.stamp, ttl);
    if entry.expires_in > prior.max_expires_in {
        let seconds = (entry.expires_in - prior.max_expires_in).div_ceil(1000);
        return Err(refuse(format!(
            "the request may still be running; unless it is renewed, its lease ends in {seconds}s"
        )));
    }
    Ok(prior)
}

pub(super) fn refuse(reason: impl Display) -> anyhow::Error {
    Exit::Refused.because(reason)
}
