//! `idemctl erase`.

use anyhow::Result;
use clap::ValueEnum;
use idempotency_core::model::{Action, Text, Token};
use idempotency_core::store::{NEVER, Prior};

use super::change::{self, Plan, Targets, refuse};
use super::entry::{Entry, State};
use super::selection::{self, Selection};
use super::{Records, scan};
use crate::exit::Exit;
use crate::keygen::random;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The `record` of an error response, a log line, `list` or `inspect`; - for standard input
    #[arg(required_unless_present = "label", conflicts_with = "label")]
    record: Vec<String>,
    /// Erase every record with this value of the `label` setting
    #[arg(long, allow_hyphen_values = true, value_parser = selection::label)]
    label: Option<Text>,
    #[command(flatten)]
    change: change::Args,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let mut targets = args.change.targets(&args.record)?;
    let records = Records::open(&args.change.store)?;
    if let Some(label) = &args.label {
        let selection = Selection::labelled(label.clone());
        let found = scan::find(&records, State::value_variants(), &selection)?;
        if found.is_empty() {
            return Err(Exit::NotFound.because("no readable record has that label"));
        }
        targets = Targets::Several(found.iter().map(|it| it.record).collect());
    }
    let question = "Retries will get response-not-kept, and this cannot be undone. Erase it?";
    (args.change).change_all(&records, targets, (Action::Erase, question), plan, output)
}

fn plan(entry: Entry) -> Result<Plan> {
    let record = match (entry.state(), &entry.record) {
        (State::Running, _) => return Err(refuse("it is running; erase it once it has ended")),
        (State::Unknown, _) => return Err(refuse("its outcome is unknown; settle it first")),
        (State::Reserved, _) => {
            return Err(refuse("it is a key's reservation, which holds no data"));
        }
        (_, Err(unreadable)) => {
            let cause = unreadable.cause();
            return Err(refuse(format!("it cannot be read, since {cause}")));
        }
        (_, Ok(record)) => record.clone(),
    };
    Ok(Plan {
        prior: Prior::new(&entry.stamp, NEVER),
        change: record.erased(Token(random()?), entry.time_left()),
        entry,
    })
}
