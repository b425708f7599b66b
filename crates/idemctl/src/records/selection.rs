//! Picking records by what they say of their operation, with no credential at hand.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use idempotency_core::model::target::Target;
use idempotency_core::model::{Headers, KeyDigest, Millis, Text};

use super::entry::Entry;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Which records")]
#[group(skip)]
pub struct Selection {
    /// Only those with this idempotency key, from any caller
    #[arg(long, allow_hyphen_values = true, value_parser = key)]
    key: Option<KeyDigest>,
    /// Only those with this value of the `label` setting
    #[arg(long, allow_hyphen_values = true, value_parser = label)]
    label: Option<Text>,
    /// Only requests to this host
    #[arg(long, value_parser = host)]
    host: Option<Text>,
    /// Only requests to this path, or to one below it
    #[arg(long, value_parser = path)]
    path: Option<Text>,
    /// Only those that started since: 2h, or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Millis>,
    /// Only those that started before, written the same way
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Millis>,
}

impl Selection {
    pub fn labelled(label: Text) -> Self {
        Self {
            label: Some(label),
            ..Self::default()
        }
    }

    pub(super) fn includes(&self, entry: &Entry) -> bool {
        let record = entry.record.as_ref().ok();
        let started = record.map(|it| it.started_at).filter(|at| *at > 0);
        let details = entry.details();
        let is_below = |wanted: &Text| {
            let rest = details.path.as_bytes().strip_prefix(wanted.as_bytes());
            rest.is_some_and(|it| it.starts_with(b"/")) || details.path == *wanted
        };
        self.key.is_none_or(|it| details.key == Some(it))
            && self.label.as_ref().is_none_or(|it| details.label == *it)
            && self.host.as_ref().is_none_or(|it| details.host == *it)
            && self.path.as_ref().is_none_or(is_below)
            && self
                .since
                .is_none_or(|it| started.is_some_and(|at| at >= it))
            && self
                .until
                .is_none_or(|it| started.is_some_and(|at| at < it))
    }

    /// Bytes that every included record holds, unless it is encrypted.
    pub(super) fn needle(&self) -> &[u8] {
        let texts = [&self.label, &self.path, &self.host].into_iter().flatten();
        let key = self.key.iter().map(|it| &it.0[..]);
        key.chain(texts.map(Text::as_bytes)).next().unwrap_or(&[])
    }
}

fn key(text: &str) -> Result<KeyDigest> {
    Ok(KeyDigest::of(&super::parse_key(text)?))
}

/// An empty one, as from an unset variable, would select every record that has no label.
pub fn label(text: &str) -> Result<Text> {
    ensure!(!text.trim().is_empty(), "it is empty");
    Ok(Text::new(text.as_bytes()))
}

fn host(text: &str) -> Result<Text> {
    let headers = Headers::from_iter([(":authority", text.trim())]);
    let host = Target::of(&headers).host().to_vec();
    ensure!(!host.is_empty(), "it is empty");
    Ok(Text::new(&host))
}

fn path(text: &str) -> Result<Text> {
    let path = text.trim().split('?').next().unwrap_or_default();
    ensure!(path.starts_with('/'), "expected a path such as /payments");
    Ok(Text::new(path.trim_end_matches('/').as_bytes()))
}

fn time(text: &str) -> Result<Millis> {
    let text = text.trim();
    let ago = super::parse_span(text).ok();
    let ago = ago.and_then(|span| SystemTime::now().checked_sub(span));
    let written = || humantime::parse_rfc3339_weak(text).ok();
    let day = || humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")).ok();
    let time = (ago.or_else(written).or_else(day)).context(
        "expected how long ago, such as 2h, or a time in UTC, such as 2026-01-31T12:00:00Z",
    )?;
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(since_epoch.as_millis().try_into()?)
}
