//! The settings that a route can override.

use std::sync::Arc;

use serde::Deserialize;

use super::caller;
use super::lookup::Lookup;
use super::replay::ReplayHeaders;
use super::statuses::Statuses;
use super::values::{Method, Name, Timeout, choice};
use crate::model::caller::CallerSource;
use crate::model::fingerprint::{BodyRule, Ignored};
use crate::model::json::Pointer;
use crate::model::key::{KeyFormat, KeyRule, KeySource};
use crate::model::{KeyScope, Millis, Response, Scope, Sources};

pub const NEVER_KEYED: [&str; 5] = ["GET", "HEAD", "OPTIONS", "TRACE", "CONNECT"];

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub mode: Mode,
    /// Its place in `Config::route_names`.
    pub route: Option<u8>,
    pub forward: Option<Arc<Forward>>,
    pub guard: bool,
    pub guard_timeout: Millis,
    /// In upper case.
    pub methods: Vec<String>,
    /// What the four settings after it come to.
    pub key_rule: KeyRule,
    pub(super) key: Option<Sources<KeySource>>,
    /// In lower case, like every header name.
    pub(super) header: String,
    pub(super) key_from_body: Option<Pointer>,
    pub(super) key_format: KeyFormat,
    pub first_sent_header: Option<String>,
    pub grpc: bool,
    pub require_key: bool,
    /// `None` is the default rule.
    pub caller: Option<Sources<CallerSource>>,
    pub require_caller: bool,
    pub key_scope: KeyScope,
    pub fingerprint: BodyRule,
    pub fingerprint_ignore: Ignored,
    pub mismatch_status: u16,
    pub on_concurrent: OnConcurrent,
    pub max_wait: Millis,
    pub ttl: Millis,
    pub lease: Millis,
    pub body_timeout: Millis,
    pub store_statuses: Statuses,
    pub skip_statuses: Statuses,
    pub unknown_statuses: Statuses,
    pub replay_header: Option<String>,
    pub replay_headers: ReplayHeaders,
    pub max_request_size: usize,
    pub max_response_size: usize,
    pub on_oversized_response: OnDoubt,
    pub on_unknown_outcome: OnDoubt,
    pub fail_open: bool,
    pub send_once: bool,
    /// As written. See [`Self::sends_ids`].
    pub send_ids: bool,
    pub lookup: Option<Arc<Lookup>>,
    pub label: Option<Sources<CallerSource>>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            route: None,
            forward: None,
            guard: false,
            guard_timeout: 300_000,
            methods: ["POST", "PUT", "PATCH", "DELETE"].map(Into::into).into(),
            header: "idempotency-key".into(),
            key_rule: KeyRule {
                sources: Sources::all_of([]),
                format: KeyFormat::Any,
            },
            key: None,
            key_from_body: None,
            key_format: KeyFormat::Any,
            first_sent_header: None,
            grpc: false,
            require_key: false,
            caller: None,
            require_caller: false,
            key_scope: KeyScope::Caller,
            fingerprint: BodyRule::Bytes,
            fingerprint_ignore: Ignored {
                multipart_boundary: true,
                ..Ignored::default()
            },
            mismatch_status: 422,
            on_concurrent: OnConcurrent::Reject,
            max_wait: 10_000,
            ttl: 86_400_000,
            lease: 30_000,
            body_timeout: 30_000,
            store_statuses: Statuses::default_stored(),
            skip_statuses: Statuses::default_skipped(),
            unknown_statuses: Statuses::default_unknown(false),
            replay_header: Some("idempotent-replayed".into()),
            replay_headers: ReplayHeaders::default(),
            max_request_size: 1 << 20,
            max_response_size: 1 << 20,
            on_oversized_response: OnDoubt::Refuse,
            on_unknown_outcome: OnDoubt::Refuse,
            fail_open: false,
            send_once: true,
            send_ids: false,
            lookup: None,
            label: None,
        }
        .completed()
    }
}

impl Policy {
    /// Works out the settings that follow from others.
    pub(super) fn completed(mut self) -> Self {
        let sources = match (&self.key, &self.key_from_body) {
            (Some(sources), _) => sources.clone(),
            (None, Some(pointer)) => Sources::all_of([KeySource::JsonScalar(pointer.clone())]),
            (None, None) => Sources::all_of([KeySource::Header(self.header.clone())]),
        };
        let format = self.key_format;
        self.key_rule = KeyRule { sources, format };
        if self.unknown_statuses.is_default {
            self.unknown_statuses = Statuses::default_unknown(self.lookup.is_some());
        }
        self
    }

    /// A setting that the others make unsafe or useless, and why.
    pub(super) fn conflict(&self) -> Option<(&'static str, String)> {
        let (setting, fault) = match self {
            _ if self.mode == Mode::Off => return None,
            _ if self.key_scope == KeyScope::Global && self.key_format != KeyFormat::Uuid => (
                "key_scope",
                r#""global" needs "key_format": "uuid", or callers would take each other's keys"#,
            ),
            _ if (self.fingerprint_ignore.members.iter()).any(|it| self.key_rule.includes(it)) => (
                "fingerprint_ignore",
                "an ignored member is a part of the key, so a retry that changed it would run again; \
                 list the key's other members in `key`",
            ),
            _ if self.grpc && !self.key_rule.is_only_in_headers() => (
                "grpc",
                "a gRPC call's key can only be in its metadata, so in a header",
            ),
            _ if let Some(fault) = self.caller.as_ref().and_then(caller::fault) => {
                return Some(("caller", fault));
            }
            _ => return Some(("replay_headers", self.replay_headers.fault()?)),
        };
        Some((setting, fault.into()))
    }

    pub fn scope(&self) -> Scope {
        Scope {
            kind: self.key_scope,
            by_host: !self.fingerprint_ignore.host,
            observed: self.mode == Mode::Observe,
        }
    }

    pub fn sends_ids(&self) -> bool {
        self.send_ids || self.lookup.is_some()
    }

    /// Whether a random key needs a reservation. It does not where no retry can get another record
    /// id but as a caller that is known to be different.
    pub fn reserves_random_keys(&self) -> bool {
        let always_names = |sources: &Sources<CallerSource>| {
            sources.is_empty()
                || (self.require_caller
                    && !sources.has_alternatives()
                    && !sources.iter().all(CallerSource::describes_connection))
        };
        self.key_scope != KeyScope::Global && !self.caller.as_ref().is_some_and(always_names)
    }

    /// Whether the service's response frees the key by `skip_statuses`.
    pub fn skips(&self, response: &Response) -> bool {
        self.skip_statuses.contains(response.status)
            || (self.skip_statuses.is_default && response.is_payment_challenge())
    }

    pub fn covers(&self, method: &[u8]) -> bool {
        self.mode != Mode::Off
            && self
                .methods
                .iter()
                .any(|it| it.as_bytes().eq_ignore_ascii_case(method))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Observe,
    Off,
}
choice!(Mode { Enforce = "enforce", Observe = "observe", Off = "off" });

choice!(KeyScope { Caller = "caller", Endpoint = "endpoint", Global = "global" });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnConcurrent {
    Reject,
    Wait,
}
choice!(OnConcurrent { Reject = "reject", Wait = "wait" });

/// What a retry gets when there is no response to replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDoubt {
    Refuse,
    Rerun,
}
choice!(OnDoubt { Refuse = "refuse", Rerun = "rerun" });

choice!(BodyRule { Bytes = "bytes", Json = "json", None = "none" });

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Name")]
pub enum IgnoredPart {
    MultipartBoundary,
    Host,
    Query,
    Member(Pointer),
}

impl TryFrom<Name> for IgnoredPart {
    type Error = String;

    fn try_from(Name(text): Name) -> Result<Self, String> {
        match text.to_ascii_lowercase().replace('-', "_").as_str() {
            "multipart_boundary" => Ok(Self::MultipartBoundary),
            "host" => Ok(Self::Host),
            "query" => Ok(Self::Query),
            _ if text.starts_with('/') => Ok(Self::Member(text.parse()?)),
            _ => Err(format!(
                "expected `multipart_boundary`, `host`, `query` or a JSON Pointer such as \
                 \"/sent_at\", not {text:?}"
            )),
        }
    }
}

pub fn ignored(parts: Option<Vec<IgnoredPart>>) -> Ignored {
    let parts = parts.unwrap_or_default();
    let pointer = |part: &IgnoredPart| match part {
        IgnoredPart::Member(pointer) => Some(pointer.clone()),
        _ => None,
    };
    Ignored {
        members: parts.iter().filter_map(pointer).collect(),
        host: parts.contains(&IgnoredPart::Host),
        query: parts.contains(&IgnoredPart::Query),
        multipart_boundary: parts.contains(&IgnoredPart::MultipartBoundary),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Forward {
    pub cluster: Arc<str>,
    pub timeout: Millis,
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(rename = "Forward")
)]
#[serde(deny_unknown_fields, expecting = "an object with `cluster`, or null")]
pub struct ForwardSetting {
    /// The cluster that leads to the origin listener.
    cluster: Name,
    /// Default "60s". The origin's route timeout applies too.
    timeout: Option<Timeout>,
}

pub fn forward(setting: Option<ForwardSetting>) -> Option<Arc<Forward>> {
    setting.map(|setting| {
        Arc::new(Forward {
            cluster: setting.cluster.0.into(),
            timeout: setting.timeout.map_or(60_000, Into::into),
        })
    })
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(extend("minItems" = 1)))]
#[serde(try_from = "Vec<Method>")]
pub struct KeyedMethods(pub Vec<Method>);

impl TryFrom<Vec<Method>> for KeyedMethods {
    type Error = String;

    fn try_from(methods: Vec<Method>) -> Result<Self, String> {
        if let Some(Method(safe)) = methods.iter().find(|it| NEVER_KEYED.contains(&&*it.0)) {
            return Err(format!("{safe} requests are never keyed"));
        }
        if methods.is_empty() {
            return Err("the list is empty; to key nothing, set `mode` to \"off\"".into());
        }
        Ok(Self(methods))
    }
}
