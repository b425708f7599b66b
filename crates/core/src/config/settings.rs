//! The shape of the JSON. Doc comments here become the schema's descriptions.

use serde::Deserialize;

use super::caller::{CallerSetting, LabelSetting};
use super::first;
use super::key::{self, KeySources};
use super::lookup::{self, LookupSetting};
use super::policy::{
    self, ForwardSetting, IgnoredPart, KeyedMethods, Mode, OnConcurrent, OnDoubt, Policy,
};
use super::redis::RedisSettings;
use super::replay::{self, ReplayHeadersSetting};
use super::routes::RouteMatch;
use super::statuses::Statuses;
use super::values::{
    BodyPointer, BudgetSize, Flag, Given, HeaderName, MismatchStatus, Name, Namespace, RequestSize,
    ResponseSize, RouteName, StatusRange, StoreSize, Timeout, Ttl, Url, choice,
};
use super::{ConfigError, Module};
use crate::model::KeyScope;
use crate::model::fingerprint::BodyRule;
use crate::model::key::KeyFormat;

/// Declares a struct with its own fields and every policy setting. `#[serde(flatten)]` would lose
/// both the path of an error and the check for unknown names.
macro_rules! with_policy_settings {
    ($(#[$meta:meta])* struct $name:ident { $($own:tt)* }) => {
        with_policy_settings!(@declare $(#[$meta])* $name { $($own)* }
            /// Default "enforce". "observe" only counts what would have happened.
            mode: Mode => Into::into;
            /// Wasm module: send keyed requests by callout, so that they finish even if the client leaves.
            forward: Option<ForwardSetting> => policy::forward;
            /// Native module: hide a client's hang-up while its request runs. Default true; false lets responses stream.
            guard: Flag => Into::into;
            /// Native module: the longest that the guard hides a hang-up and holds a response. Default "5m".
            guard_timeout: Timeout => Into::into;
            /// Default POST, PUT, PATCH and DELETE.
            methods: KeyedMethods => |it: KeyedMethods| it.0.into_iter().map(Into::into).collect();
            /// The header that carries the key. Default "Idempotency-Key".
            header: HeaderName => Into::into;
            /// A JSON Pointer to a string or integer in the body, used instead of the header.
            key_from_body: Option<BodyPointer> => |it: Option<BodyPointer>| it.map(Into::into);
            /// Sources that are all folded into the key, in place of header and key_from_body.
            key: Option<KeySources> => key::sources;
            /// Default "any". "uuid" refuses any other key.
            key_format: KeyFormat => Into::into;
            /// A header with the date of the first attempt. A request older than ttl is never run.
            first_sent_header: Option<HeaderName> => |it: Option<HeaderName>| it.map(Into::into);
            /// Native module: protect unary gRPC calls. Default false.
            grpc: Flag => Into::into;
            /// Refuse a request that has no key. Default false.
            require_key: Flag => Into::into;
            /// What identifies a caller. An empty list is one shared space; null is the default rule.
            caller: Option<Vec<CallerSetting>> => |entries: Option<Vec<CallerSetting>>| entries.map(first::sources);
            /// Refuse a request whose caller is not identified. Default false.
            require_caller: Flag => Into::into;
            /// Default "caller". "endpoint" also separates keys by host, method and path; "global" refuses a key under other credentials.
            key_scope: KeyScope => Into::into;
            /// How bodies are compared. Default "bytes".
            fingerprint: BodyRule => Into::into;
            /// What else a retry may change, such as a JSON Pointer. Default: the multipart boundary.
            fingerprint_ignore: Option<Vec<IgnoredPart>> => policy::ignored;
            /// The status of key-reused. Default 422.
            mismatch_status: MismatchStatus => Into::into;
            /// What a retry does while the first request runs. Default "reject".
            on_concurrent: OnConcurrent => Into::into;
            /// The longest that a retry waits. Default "10s".
            max_wait: Timeout => Into::into;
            /// How long a record is kept. Default "24h".
            ttl: Ttl => Into::into;
            /// How long a silent owner holds a key. Default "30s".
            lease: Timeout => Into::into;
            /// How long a request's body may take to arrive. Default "30s".
            body_timeout: Timeout => Into::into;
            /// Statuses that are replayed. Default 2xx, 3xx and 4xx.
            store_statuses: Option<Vec<StatusRange>> => Statuses::written;
            /// Statuses that release the key. Wins over store_statuses.
            skip_statuses: Option<Vec<StatusRange>> => Statuses::written;
            /// Statuses that leave the outcome unknown. Wins over both lists. Default 502 and 504, or 5xx with lookup.
            unknown_statuses: Option<Vec<StatusRange>> => Statuses::written;
            /// The header that marks a replay. Default "Idempotent-Replayed".
            replay_header: Option<HeaderName> => |it: Option<HeaderName>| it.map(Into::into);
            /// Headers that a replay leaves out, or copies from the retry.
            replay_headers: Option<ReplayHeadersSetting> => replay::replay_headers;
            /// Default "1MiB".
            max_request_size: RequestSize => Into::into;
            /// The largest body that is kept for replay. Default "1MiB".
            max_response_size: ResponseSize => Into::into;
            /// What a retry does when the response was not kept. Default "refuse".
            on_oversized_response: OnDoubt => Into::into;
            /// What a retry does when the outcome is unknown. Default "refuse".
            on_unknown_outcome: OnDoubt => Into::into;
            /// Run a request unprotected when the store is unavailable. Default false.
            fail_open: Flag => Into::into;
            /// Never send a keyed request again once it may have arrived, whatever its route's retry policy. Default true.
            send_once: Flag => Into::into;
            /// Send Idempotency-Record and Idempotency-Run with each run. Default false; always with lookup.
            send_ids: Flag => Into::into;
            /// Where to ask the service what became of a run whose outcome is unknown.
            lookup: Option<LookupSetting> => lookup::lookup;
            /// One entry, written as in caller, whose value is kept for operators to see.
            label: Option<LabelSetting> => |it: Option<LabelSetting>| it.map(|it| it.0);
        );
    };
    (@declare $(#[$meta:meta])* $name:ident { $($own:tt)* }
        $($(#[$doc:meta])* $setting:ident: $written:ty => $convert:expr;)+
    ) => {
        $(#[$meta])*
        #[derive(Default, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields, expecting = "an object of settings")]
        pub struct $name {
            $($own)*
            $($(#[$doc])* $setting: Given<$written>,)+
        }

        impl $name {
            pub fn apply_to(&self, mut policy: Policy) -> Policy {
                $(if let Some(value) = self.$setting.0.clone().map($convert) {
                    policy.$setting = value;
                })+
                if self.older_key_setting().is_some() {
                    policy.key = None;
                }
                policy.completed()
            }

            fn older_key_setting(&self) -> Option<&'static str> {
                match self.key_from_body.0 {
                    Some(Some(_)) => Some("key_from_body"),
                    _ => self.header.0.is_some().then_some("header"),
                }
            }

            /// `policy` is what these settings came to, and `place` goes before a setting's name.
            pub fn check(&self, policy: &Policy, place: &str) -> Result<(), ConfigError> {
                let ignores_members = self.fingerprint_ignore.0.is_some()
                    && !policy.fingerprint_ignore.members.is_empty();
                let conflict = match (&self.key.0, self.older_key_setting()) {
                    (Some(Some(_)), Some(older)) => {
                        Some((older, "`key` takes its place; leave one of them out".into()))
                    }
                    _ if ignores_members && policy.fingerprint != BodyRule::Json => Some((
                        "fingerprint_ignore",
                        r#"a JSON Pointer here needs "fingerprint": "json""#.into(),
                    )),
                    _ => policy.conflict(),
                };
                conflict.map_or(Ok(()), |(setting, fault)| {
                    Err(ConfigError::new(format!("{place}{setting}"), fault))
                })
            }

            pub fn setting_of_other_module(&self, module: Module) -> Option<&'static str> {
                match module {
                    Module::Native => self.forward.0.is_some().then_some("forward"),
                    Module::Wasm if self.grpc.0 == Some(Flag(true)) => Some("grpc"),
                    Module::Wasm if self.guard.0.is_some() => Some("guard"),
                    Module::Wasm => self.guard_timeout.0.is_some().then_some("guard_timeout"),
                }
            }

            pub fn withholds_ids(&self) -> bool {
                self.send_ids.0 == Some(Flag(false))
            }

            /// `store_statuses` and `skip_statuses`, where they are written.
            pub fn status_lists(&self) -> [Option<&Option<Vec<StatusRange>>>; 2] {
                [self.store_statuses.0.as_ref(), self.skip_statuses.0.as_ref()]
            }
        }
    };
}

with_policy_settings! {
    /// The configuration of the envoy-idempotency plugin.
    struct Settings {
        /// Default "filter". The other roles take no other setting.
        pub role: Given<Role>,
        /// Where records are kept. Default: this Envoy's memory.
        pub store: Given<Store>,
        /// For each store call. Default "1s".
        pub store_timeout: Given<Timeout>,
        /// The prefix of store keys. Default "idempotency".
        pub namespace: Given<Namespace>,
        /// Encrypt or sign records.
        pub protection: Given<Option<Protection>>,
        /// What one worker's keyed requests may hold. Default "256MiB".
        pub memory_budget: Given<BudgetSize>,
        /// The base of a problem's type.
        pub docs_url: Given<Option<Url>>,
        /// Native module: send errors, and replays of a lookup's answer, as Envoy's own, with a route's headers. Default false. local_reply_config then rewrites them too.
        pub route_headers: Given<Flag>,
        /// Policies for some requests. The first match wins.
        pub routes: Given<Option<Vec<Route>>>,
    }
}

with_policy_settings! {
    /// What a route leaves out, it inherits from the top level.
    struct Route {
        /// Every condition given must hold.
        pub r#match: Given<RouteMatch>,
        /// Its requests are also counted under this name.
        pub name: Given<RouteName>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Filter,
    Bridge,
    Reader,
}
choice!(Role { Filter = "filter", Bridge = "bridge", Reader = "reader" });

impl Role {
    /// The role that these settings name, even if the others are wrong.
    pub fn named_in(settings: &str) -> Self {
        let settings: serde_json::Value =
            serde_json::from_slice(settings.as_bytes()).unwrap_or_default();
        let role = settings.get("role").map(Self::deserialize);
        role.and_then(Result::ok).unwrap_or(Self::Filter)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Store {
    /// Shared by one Envoy's workers, and lost on restart.
    Memory(Option<MemorySettings>),
    Redis(Box<RedisSettings>),
}

impl Store {
    /// The Envoy cluster that leads to it, if one does.
    pub fn cluster(&self) -> Option<&str> {
        match self {
            Self::Memory(_) => None,
            Self::Redis(redis) => Some(&redis.cluster.as_ref()?.0),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct MemorySettings {
    /// Default "64MiB".
    max_size: Option<StoreSize>,
}

impl MemorySettings {
    pub fn max_size(settings: Option<&Self>) -> u64 {
        settings
            .and_then(|it| it.max_size.clone())
            .map_or(64 << 20, Into::into)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `mode` and `keys`")]
pub struct Protection {
    /// How records are written. "none" still reads protected ones.
    pub mode: ProtectionMode,
    /// The first key writes; all keys read.
    #[serde(default)]
    pub keys: Vec<KeySource>,
    /// Also read plain records. Default false.
    pub accept_unprotected: Option<Flag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtectionMode {
    Encrypt,
    Sign,
    None,
}
choice!(ProtectionMode { Encrypt = "encrypt", Sign = "sign", None = "none" });

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with `id` and `env`")]
pub struct KeySource {
    /// Stored in each record, to find its key again.
    pub id: Name,
    /// An environment variable that holds 32 bytes as hex.
    pub env: Name,
}

impl Protection {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        if self.keys.is_empty() && self.mode != ProtectionMode::None {
            return Err(ConfigError::new(
                "protection.keys",
                "this mode needs at least one key",
            ));
        }
        for (index, key) in self.keys.iter().enumerate() {
            let fault = if key.id.0.len() > 64 {
                "longer than 64 bytes"
            } else if self
                .keys
                .iter()
                .take(index)
                .any(|earlier| earlier.id == key.id)
            {
                "an earlier key has the same id"
            } else {
                continue;
            };
            return Err(ConfigError::new(
                format!("protection.keys[{index}].id"),
                fault,
            ));
        }
        Ok(())
    }
}
