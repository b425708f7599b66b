//! A route's `match`: which requests it applies to.

use std::borrow::Cow;
use std::cell::OnceCell;

use serde::Deserialize;

use super::values::{Method, Name, non_empty_list};
use crate::model::Properties;
use crate::model::target::{Target, host_of};

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object of conditions")]
pub struct RouteMatch {
    /// Such as "api.example.com" or "*.example.com". Ports and letter case do not count.
    host: Option<HostPattern>,
    /// The server name of the client's TLS connection, written like `host`.
    server_name: Option<HostPattern>,
    methods: Option<MatchedMethods>,
    /// Such as "/orders/{id}" or "/admin/{*rest}".
    path: Option<PathPattern>,
    /// The name of Envoy's route.
    route_name: Option<Name>,
}

non_empty_list!(
    MatchedMethods(Method),
    "an empty list matches nothing; leave it out to match every method"
);

/// A request, as routes look at it. Each part is worked out only if some route asks for it.
pub struct RouteQuery<'a> {
    target: &'a Target<'a>,
    properties: &'a dyn Properties,
    host: OnceCell<Vec<u8>>,
    segments: OnceCell<Vec<Cow<'a, [u8]>>>,
    route_name: OnceCell<Option<Vec<u8>>>,
    server_name: OnceCell<Vec<u8>>,
}

impl<'a> RouteQuery<'a> {
    pub fn new(target: &'a Target<'a>, properties: &'a dyn Properties) -> Self {
        Self {
            target,
            properties,
            host: OnceCell::new(),
            segments: OnceCell::new(),
            route_name: OnceCell::new(),
            server_name: OnceCell::new(),
        }
    }

    fn route_name(&self) -> Option<&[u8]> {
        let read = || self.properties.text(&["xds", "route_name"]);
        self.route_name.get_or_init(read).as_deref()
    }

    /// Empty if the connection has none.
    fn server_name(&self) -> &[u8] {
        self.server_name.get_or_init(|| {
            let path = ["connection", "requested_server_name"];
            host_of(&self.properties.text(&path).unwrap_or_default())
        })
    }
}

impl RouteMatch {
    /// A client can send any `Host` on any connection, but cannot change its server name.
    pub fn trusts_host(&self) -> bool {
        self.host.is_some() && self.server_name.is_none()
    }

    pub fn matches(&self, query: &RouteQuery) -> bool {
        let target = query.target;
        let is_method = |method: &Method| method.0.as_bytes().eq_ignore_ascii_case(target.method);
        let host = || query.host.get_or_init(|| target.host());
        let segments = || query.segments.get_or_init(|| target.segments());
        let is_route = |name: &Name| query.route_name() == Some(name.0.as_bytes());
        (self.methods.as_ref()).is_none_or(|methods| methods.0.iter().any(is_method))
            && (self.host.as_ref()).is_none_or(|pattern| pattern.matches(host()))
            && (self.path.as_ref()).is_none_or(|pattern| pattern.matches(segments()))
            && self.route_name.as_ref().is_none_or(is_route)
            && (self.server_name.as_ref()).is_none_or(|name| name.matches(query.server_name()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Name")]
pub enum HostPattern {
    Exact(Vec<u8>),
    Suffix(Vec<u8>),
}

impl TryFrom<Name> for HostPattern {
    type Error = &'static str;

    fn try_from(Name(text): Name) -> Result<Self, Self::Error> {
        let suffix = text.strip_prefix('*');
        let name = suffix.unwrap_or(&text);
        if name.contains(['*', '/', ' ', ',']) {
            return Err("expected one host, such as \"api.example.com\" or \"*.example.com\"");
        }
        let name = without_root_dot(&host_of(name.as_bytes())).to_vec();
        Ok(match suffix {
            Some(_) => Self::Suffix(name),
            None => Self::Exact(name),
        })
    }
}

impl HostPattern {
    fn matches(&self, host: &[u8]) -> bool {
        match self {
            Self::Exact(name) => without_root_dot(host) == name,
            Self::Suffix(suffix) => without_root_dot(host).ends_with(suffix),
        }
    }
}

fn without_root_dot(host: &[u8]) -> &[u8] {
    host.strip_suffix(b".").unwrap_or(host)
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Name")]
pub struct PathPattern {
    segments: Vec<Segment>,
    /// Ends in `{*rest}`, which takes any number of segments, or none.
    open_ended: bool,
}

#[derive(Clone, Debug)]
enum Segment {
    Literal(Vec<u8>),
    /// Such as `{id}` or `{id}:cancel`.
    Parameter {
        prefix: Vec<u8>,
        suffix: Vec<u8>,
    },
}

impl TryFrom<Name> for PathPattern {
    type Error = &'static str;

    fn try_from(Name(text): Name) -> Result<Self, Self::Error> {
        if !text.starts_with('/') || text.contains(['?', '#']) {
            return Err("expected a path with no query, such as \"/orders/{id}\"");
        }
        let mut parts: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
        let is_rest = |part: &mut &str| part.starts_with("{*") && part.ends_with('}');
        let open_ended = parts.pop_if(is_rest).is_some();
        let segments = parts.into_iter().map(Segment::parse);
        Ok(Self {
            segments: segments.collect::<Result<_, _>>()?,
            open_ended,
        })
    }
}

impl PathPattern {
    fn matches(&self, path: &[Cow<[u8]>]) -> bool {
        let extra = path.len().checked_sub(self.segments.len());
        let mut pairs = self.segments.iter().zip(path);
        extra.is_some_and(|extra| extra == 0 || self.open_ended)
            && pairs.all(|(segment, text)| segment.matches(text))
    }
}

impl Segment {
    fn parse(text: &str) -> Result<Self, &'static str> {
        // Other routers' wildcards would be taken literally here, and silently match nothing.
        if text.contains('*') || text.starts_with(':') || text.starts_with('<') {
            return Err("write {name} for one segment, or end the path with {*rest} for many");
        }
        if matches!(text, "." | "..") {
            return Err("requests are matched with dot segments resolved, so this matches nothing");
        }
        let decode = |text: &str| percent_encoding::percent_decode_str(text).collect();
        match *text.split(['{', '}']).collect::<Vec<_>>() {
            [literal] => Ok(Self::Literal(decode(literal))),
            [prefix, name, suffix] if text == format!("{prefix}{{{name}}}{suffix}") => {
                Ok(Self::Parameter {
                    prefix: decode(prefix),
                    suffix: decode(suffix),
                })
            }
            _ => Err("a segment takes one {name}, with both braces"),
        }
    }

    fn matches(&self, text: &[u8]) -> bool {
        match self {
            Self::Literal(literal) => text == literal,
            Self::Parameter { prefix, suffix } => text
                .strip_prefix(prefix.as_slice())
                .and_then(|rest| rest.strip_suffix(suffix.as_slice()))
                .is_some_and(|value| !value.is_empty()),
        }
    }
}
