//! `idemctl release`.

use anyhow::Result;
use idempotency_core::model::{Action, Record, State, Token};

use super::Records;
use super::change::{self, Plan, Targets, guard, refuse};
use super::entry::{Entry, State as Shown};
use crate::exit::Exit;
use crate::keygen::random;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The `record` of an error response, a log line, `list` or `inspect`; - for standard input
    #[arg(required = true)]
    record: Vec<String>,
    #[command(flatten)]
    change: change::Args,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let targets = args.change.targets(&args.record)?;
    let records = Records::open(&args.change.store)?;
    let question = "The next retry will run the operation again. Release it?";
    let is_list = matches!(targets, Targets::Several(_));
    let plan = |entry: Entry| match entry.state() {
        // A lookup or a retry may have settled it since the list was made.
        Shown::Completed | Shown::NotKept | Shown::Erased | Shown::Reserved if is_list => {
            Err(refuse("it has run; to run it again, release it alone"))
        }
        _ => plan(&records, entry),
    };
    (args.change).change_all(&records, targets, (Action::Release, question), plan, output)
}

fn plan(records: &Records, entry: Entry) -> Result<Plan> {
    let (prior, token) = (guard(records, &entry)?, Token(random()?));
    // One that cannot be read gets a blank marker.
    let record = entry.record.clone().unwrap_or(Record {
        started_at: super::unix_time()?,
        ..Record::blank(State::Unknown, token, records.filters[0].policy.ttl)
    });
    Ok(Plan {
        change: record.released(token, entry.time_left()),
        entry,
        prior,
    })
}
