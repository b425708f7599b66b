//! The records in a store, read and written with the module's own code.

mod by_key;
mod change;
mod entry;
pub mod erase;
mod history;
pub mod inspect;
pub mod list;
pub mod release;
pub mod resolve;
mod scan;
mod selection;
pub mod settle;

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use idempotency_core::config::{Config, Policy};
use idempotency_core::model::key::Key;
use idempotency_core::model::{Change, Millis, RecordId};
use idempotency_core::seal::{Random, Sealer, SeedableRng};
use idempotency_core::store::redis::{Script, interpret, with_arguments};
use idempotency_core::store::resp::Reply;
use idempotency_core::store::{Answer, Command, NEVER, Prior, Write};
use redis::{Cmd, ConnectionLike, RedisError, Value};

use crate::confirm;
use crate::envoy::File;
use crate::envoy::plugin::Plugin;
use crate::exit::Exit;
use crate::keygen::random;
use crate::server::{self, Server};
use crate::settings::Settings;
use entry::Entry;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub server: server::Args,
    /// The filter's settings, or an Envoy config or Istio manifest that has them. Needed for
    /// protected records, along with the keys' environment variables
    #[arg(long, env = "IDEMCTL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The filter's namespace [default: that of --config, or idempotency]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// How many replicas must hold a change [default: that of --config, or 0]
    #[arg(long, env = "IDEMCTL_REPLICAS", value_name = "N")]
    replicas: Option<u8>,
}

impl Args {
    pub fn replicas(&self, filters: &[Config]) -> u8 {
        let configured = filters.iter().map(|it| it.store.replicas()).max();
        self.replicas.or(configured).unwrap_or(0)
    }

    /// The settings of each filter that uses the namespace. Never empty.
    pub fn filters(&self) -> Result<Vec<Config>> {
        let Some(path) = &self.config else {
            let named = self
                .namespace
                .as_ref()
                .map(|name| serde_json::json!({"namespace": name}));
            let text = named
                .map(|settings| settings.to_string())
                .unwrap_or_default();
            return Ok(vec![Config::parse(text.as_bytes())?]);
        };
        let (file, path) = (File::read(path)?, path.display());
        let plugins = file.documents.iter().flat_map(Plugin::find_all);
        let mut filters = Vec::new();
        for text in file
            .bare_settings()
            .into_iter()
            .chain(plugins.map(|it| it.settings))
        {
            let settings = Settings::parse(&text).with_context(|| path.to_string())?;
            filters.extend(settings.map(|settings| settings.config));
        }
        let mut namespaces: Vec<_> = filters.iter().map(|it| it.namespace.clone()).collect();
        namespaces.sort();
        namespaces.dedup();
        ensure!(!filters.is_empty(), "{path} does not have the filter");
        filters.retain(|it| {
            self.namespace
                .as_ref()
                .is_none_or(|name| *name == it.namespace)
        });
        if filters.is_empty() || (self.namespace.is_none() && namespaces.len() > 1) {
            bail!(
                "--namespace must be one of those in {path}: {}",
                namespaces.join(", ")
            );
        }
        Ok(filters)
    }
}

struct Records {
    server: Server,
    connection: RefCell<Box<dyn ConnectionLike>>,
    filters: Vec<Config>,
    has_config: bool,
    replicas: u8,
    sealer: Sealer,
}

impl Records {
    fn open(args: &Args) -> Result<Self> {
        let filters = args.filters()?;
        let sealer = Sealer::new(&filters[0], &|name| std::env::var(name).ok())
            .context("idemctl needs the filter's keys in its own environment")?;
        let server = Server::discover(&args.server)?;
        Ok(Self {
            connection: server.by_key()?.into(),
            server,
            replicas: args.replicas(&filters),
            filters,
            has_config: args.config.is_some(),
            sealer,
        })
    }

    fn namespace(&self) -> &str {
        &self.filters[0].namespace
    }

    fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.filters.iter().flat_map(Config::policies)
    }

    fn largest_response(&self) -> usize {
        let sizes = self.filters.iter().map(Config::largest_response);
        sizes.max().unwrap_or_default()
    }

    fn find(&self, id: RecordId) -> Result<Option<Entry>> {
        Ok(self.entry(id, self.ask(id, &Command::Read)?))
    }

    fn get(&self, id: RecordId) -> Result<Entry> {
        self.find(id)?.ok_or_else(|| {
            let namespace = self.namespace();
            Exit::NotFound.because(format!("there is no record {id} in namespace {namespace}"))
        })
    }

    /// Reads records that are all on one shard, in one round trip.
    fn read_all(&self, shard: &mut dyn ConnectionLike, ids: &[RecordId]) -> Result<Vec<Entry>> {
        let packed = |id: &RecordId| self.encode(*id, &Command::Read).get_packed_command();
        let batch: Vec<_> = ids.iter().flat_map(packed).collect();
        let mut entries = Vec::new();
        for (id, reply) in ids
            .iter()
            .zip(shard.req_packed_commands(&batch, 0, ids.len())?)
        {
            entries.extend(self.entry(*id, decode(&Command::Read, reply.extract_error())?));
        }
        Ok(entries)
    }

    /// The new record, if the key still held `prior`.
    fn swap(&self, id: RecordId, prior: Prior, change: Change) -> Result<Option<Entry>> {
        let Change { record, expires_in } = change;
        let value = (self.sealer).seal(&id, &record, &mut Random::from_seed(random()?));
        let write = Write {
            value: Arc::new(value.context("cannot seal the record")?),
            expires_in,
        };
        let answer = self.ask(id, &Command::Swap(write, Some(prior)));
        let answer = answer.context("inspect the record to see whether it changed")?;
        Ok((answer == Answer::Written).then(|| Entry {
            id,
            stamp: record.stamp_bytes().into(),
            expires_in,
            record: Ok(record),
        }))
    }

    fn ask(&self, id: RecordId, command: &Command) -> Result<Answer> {
        let encoded = self.encode(id, command);
        let reply = if self.replicas > 0 && command.write().is_some() {
            let key = id.store_key(self.namespace());
            confirm::write(&self.server, &key, &encoded, self.replicas)?
        } else {
            encoded.query(&mut **self.connection.borrow_mut())
        };
        decode(command, reply)
    }

    fn encode(&self, id: RecordId, command: &Command) -> Cmd {
        with_arguments(
            command,
            &id.store_key(self.namespace()),
            Script::InFull,
            |arguments| {
                let mut encoded = Cmd::new();
                encoded.arg(arguments);
                encoded
            },
        )
    }

    fn entry(&self, id: RecordId, answer: Answer) -> Option<Entry> {
        let Answer::Found { value, expires_in } = answer else {
            return None;
        };
        Some(Entry::open(
            &self.sealer,
            id,
            value,
            expires_in.unwrap_or(NEVER),
        ))
    }
}

fn decode(command: &Command, reply: Result<Value, RedisError>) -> Result<Answer> {
    let reply = match &reply {
        Ok(Value::BulkString(bytes)) => Reply::Bulk(bytes),
        Err(error) if error.code() == Some("WRONGTYPE") => Reply::Error(b"WRONGTYPE"),
        Err(error) => return Err(Exit::StoreFailed.because(format!("Redis: {error}"))),
        Ok(_) => Reply::Nil,
    };
    interpret(command, reply).map_err(|_| Exit::StoreFailed.because("an unexpected Redis reply"))
}

pub fn parse_id(text: &str) -> Result<RecordId> {
    text.trim()
        .parse()
        .map_err(|_| anyhow!("expected the 64 hex digits of a record id"))
}

fn parse_key(text: &str) -> Result<Key> {
    Key::from_header([text.as_bytes()].into_iter())
        .map_err(|error| anyhow!("it is not a valid key: {}", error.cause()))?
        .context("it is empty")
}

/// Seconds, or text such as `1h 30m`.
pub fn parse_span(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse().ok();
    let seconds = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
    (seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok()))
        .context("expected seconds, or a duration such as 90s or 2h")
}

fn unix_time() -> Result<Millis> {
    Ok(std::time::UNIX_EPOCH.elapsed()?.as_millis().try_into()?)
}

/// Reads `Name: value`. The line stays out of errors, as it may be a credential.
pub fn parse_header(line: &str) -> Result<(String, String)> {
    let text = format!("{}\r\n\r\n", line.trim());
    let mut lines = [httparse::EMPTY_HEADER; 1];
    match httparse::parse_headers(text.as_bytes(), &mut lines) {
        Ok(httparse::Status::Complete((length, [header]))) if length == text.len() => Ok((
            header.name.to_ascii_lowercase(),
            str::from_utf8(header.value)?.into(),
        )),
        _ => bail!("--header takes one `Name: value`"),
    }
}
