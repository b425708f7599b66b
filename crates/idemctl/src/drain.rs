//! `idemctl drain`: lets an Envoy finish its keyed requests before it is stopped.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use idempotency_ops::Failure;

use crate::admin::Admin;
use crate::arguments::parse_span;
use crate::exit::Exit;
use crate::output::Output;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The gauges lag, a response takes time to leave, and an open connection can bring one more request.
const QUIET_TIME: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Envoy's admin interface
    #[arg(long, value_name = "URL")]
    admin: String,
    /// Give up after this long. Keep it above your slowest request
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = parse_span)]
    timeout: Duration,
    /// Close only listeners whose traffic_direction is INBOUND, as a sidecar must
    #[arg(long)]
    inbound_only: bool,
}

#[derive(PartialEq, Default, serde::Serialize)]
struct Pending {
    in_flight: u64,
    pending_writes: u64,
}

pub fn run(args: &Args, output: Output) -> Result<Exit> {
    let admin = Admin::new(&args.admin, CALL_TIMEOUT)?;
    // An Envoy without the filter is the wrong one, and is left alone.
    admin.pending()?;
    // The first closes each connection after its response, and the second refuses new ones.
    admin.call("POST", "/healthcheck/fail")?;
    let scope = if args.inbound_only {
        "?inboundonly"
    } else {
        ""
    };
    admin.call("POST", &format!("/drain_listeners{scope}"))?;

    let (started, mut last_busy) = (Instant::now(), Instant::now());
    loop {
        let pending = admin.pending()?;
        if pending != Pending::default() {
            last_busy = Instant::now();
        }
        if last_busy.elapsed() >= QUIET_TIME || started.elapsed() >= args.timeout {
            output.print(&pending)?;
            return Ok(Exit::refused_if(pending != Pending::default()));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

impl Admin {
    fn pending(&self) -> Result<Pending> {
        let page = self.call("GET", "/stats?filter=idempotency")?;
        let gauge = |name: &str| {
            let end = format!(".idempotency.{name}: ");
            let values = page
                .lines()
                .filter_map(|line| line.split_once(&end)?.1.parse().ok());
            values.reduce(u64::saturating_add).ok_or_else(|| {
                Failure::Refused.because(format!(
                    "this Envoy has no stat idempotency.{name}: it does not run the filter, or \
                     its stats_matcher hides it"
                ))
            })
        };
        Ok(Pending {
            in_flight: gauge("in_flight")?,
            pending_writes: gauge("pending_writes")?,
        })
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            in_flight,
            pending_writes,
        } = self;
        match *self == Self::default() {
            true => writeln!(out, "drained"),
            false => writeln!(
                out,
                "not drained in time: {in_flight} keyed requests and {pending_writes} writes are pending"
            ),
        }
    }
}
