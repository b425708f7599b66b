//! `idemctl doctor`.

use anyhow::Result;
use idempotency_core::config::StoreSettings;
use idempotency_ops::doctor::{Demands, Report, Verdict, examine};

use crate::exit::Exit;
use crate::output::Output;
use crate::store;

pub fn run(args: &store::Args, output: Output) -> Result<Exit> {
    let filters = args.filters()?;
    let demands = Demands {
        namespace: &filters[0].namespace,
        replicas: args.replicas(&filters),
        topology: match &filters[0].store {
            StoreSettings::Redis(redis) => redis.topology,
            StoreSettings::Memory(_) => None,
        },
    };
    let report = examine(&mut args.connect()?, demands);
    output.print_as(&report, text)?;
    Ok(Exit::refused_if(!report.ok))
}

fn text(report: &Report) -> String {
    let mut text = String::new();
    for shard in report.checks.chunk_by(|one, next| one.shard == next.shard) {
        text += &format!("{}\n", shard[0].shard);
        for found in shard {
            let verdict = match found.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Failed => "FAILED",
            };
            text += &format!("  {verdict:<8} {:<12} {}\n", found.check, found.detail);
        }
    }
    text
}
