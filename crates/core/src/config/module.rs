//! The two modules, and the settings that only one of them can honour.

use super::settings::Settings;
use super::{Config, ConfigError, Role, Store};
use crate::model::caller::CallerSource;

/// What Envoy gives a dynamic module, besides request headers, dynamic metadata and filter state.
const NATIVE_PROPERTIES: [&str; 22] = [
    "connection.dns_san_local_certificate",
    "connection.dns_san_peer_certificate",
    "connection.mtls",
    "connection.requested_server_name",
    "connection.sha256_peer_certificate_digest",
    "connection.subject_local_certificate",
    "connection.subject_peer_certificate",
    "connection.tls_version",
    "connection.uri_san_local_certificate",
    "connection.uri_san_peer_certificate",
    "destination.address",
    "destination.port",
    "request.host",
    "request.method",
    "request.path",
    "request.referer",
    "request.scheme",
    "request.url_path",
    "request.useragent",
    "source.address",
    "source.port",
    "xds.route_name",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    Wasm,
    Native,
}

impl Module {
    /// For settings that come without an Envoy config.
    pub(super) fn implied_by(settings: &Settings) -> Self {
        match foreign_setting(Self::Wasm, settings) {
            Some(_) => Self::Native,
            None => Self::Wasm,
        }
    }
}

pub(super) fn check(settings: &Settings, config: &Config) -> Result<(), ConfigError> {
    let unreadable = || unreadable_property(config).filter(|_| config.module == Module::Native);
    let fault = foreign_setting(config.module, settings).or_else(unreadable);
    fault.map_or(Ok(()), Err)
}

fn foreign_setting(module: Module, settings: &Settings) -> Option<ConfigError> {
    let routes = settings.routes.0.iter().flatten().flatten().enumerate();
    let in_routes = routes.filter_map(|(index, route)| {
        let name = route.setting_of_other_module(module)?;
        Some(format!("routes[{index}].{name}"))
    });
    let in_policy = settings.setting_of_other_module(module).map(String::from);
    if let Some(path) = in_policy.into_iter().chain(in_routes).next() {
        let reason = match module {
            Module::Wasm if path.ends_with("grpc") => {
                "only the native module can replay a gRPC call; see `idemctl add --native`"
            }
            Module::Wasm => "only the native module has a guard; the Wasm module uses `forward`",
            Module::Native => {
                "the native module has no origin, since its guard keeps a request running; \
                 remove this, and set \"guard\": false where responses must stream"
            }
        };
        return Some(ConfigError::new(path, reason));
    }
    let role = settings.role.0.unwrap_or(Role::Filter);
    let (path, reason) = match (module, settings.store.0.as_ref()) {
        (Module::Native, _) if role != Role::Filter => {
            ("role", "the native module needs no bridge and no reader")
        }
        (Module::Wasm, _) if settings.route_headers.0.is_some() => (
            "route_headers",
            "the Wasm module's errors always have a route's headers",
        ),
        (Module::Native, Some(Store::Redis(it))) if it.cluster.is_some() => (
            "store.redis.cluster",
            r#"the native module connects to Redis itself; write "url": "redis://HOST:PORT""#,
        ),
        (Module::Wasm, Some(Store::Redis(it))) if it.url.is_some() => (
            "store.redis.url",
            "only the native module can connect by itself; the Wasm module needs `cluster`",
        ),
        _ => return None,
    };
    Some(ConfigError::new(path, reason))
}

fn unreadable_property(config: &Config) -> Option<ConfigError> {
    config.policies().find_map(|policy| {
        let callers = policy.caller.iter().flatten().map(|it| ("caller", it));
        let labels = policy.label.iter().flatten();
        let mut sources = callers.chain(labels.map(|source| ("label", source)));
        sources.find_map(|(setting, source)| {
            let CallerSource::Property(path) = source else {
                return None;
            };
            let path: Vec<_> = path.iter().map(String::as_str).collect();
            let is_readable = matches!(
                path[..],
                ["metadata", "filter_metadata", _, ..]
                    | ["request", "headers", _]
                    | ["filter_state", _]
            ) || (path.len() == 2
                && NATIVE_PROPERTIES.contains(&&*path.join(".")));
            let fault = format!(
                "Envoy does not give the property {path:?} to the native module; use a header, a \
                 claim, metadata, filter state or one of {}",
                NATIVE_PROPERTIES.join(", ")
            );
            (!is_readable).then(|| ConfigError::new(setting, fault))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::Module::*;
    use super::*;

    #[test]
    fn a_setting_of_the_other_module_is_refused_by_name() {
        let url = r#"{"store": {"redis": {"url": "redis://a"}}}"#;
        let cluster = r#"{"store": {"redis": {"cluster": "a", "topology": "single"}}}"#;
        let route = r#"{"routes": [{"match": {}, "forward": null}]}"#;
        let node = r#"{"caller": [{"property": ["xds", "node", "id"]}]}"#;
        for (module, other, text, path) in [
            (Wasm, Native, url, "store.redis.url"),
            (Wasm, Native, r#"{"guard": true}"#, "guard"),
            (Wasm, Native, r#"{"guard_timeout": 1}"#, "guard_timeout"),
            (Wasm, Native, r#"{"grpc": true}"#, "grpc"),
            (Wasm, Native, r#"{"route_headers": true}"#, "route_headers"),
            (Native, Wasm, cluster, "store.redis.cluster"),
            (Native, Wasm, r#"{"role": "bridge"}"#, "role"),
            (Native, Wasm, route, "routes[0].forward"),
            (Native, Wasm, node, "caller"),
        ] {
            let refusal = Config::parse_for(module, text.as_bytes()).unwrap_err();
            assert_eq!(refusal.path, path);
            assert_eq!(Config::parse(text.as_bytes()).unwrap().module, other);
        }
    }
}
