//! Reports where a part that `add` owns differs from what `add` would write.

use serde_norway::Value;

use super::finding::{Findings, Severity};
use crate::envoy::clusters;
use crate::envoy::compare::Difference;
use crate::envoy::message::{self, Message};
use crate::envoy::text::render;

/// How much of a value a message shows.
const SHOWN: usize = 400;

/// The origin or the tunnel.
pub struct GeneratedPart {
    pub code: &'static str,
    /// How to have `add` write it again.
    pub rewrite: &'static str,
    /// The first whose name is in a difference's path applies. So the last has an empty name.
    pub effects: &'static [(&'static str, Severity, &'static str)],
}

impl GeneratedPart {
    /// `owner` is what the paths start from, such as `cluster idempotency_store`.
    pub fn report(&self, owner: &str, differences: Vec<Difference>, findings: &mut Findings) {
        for difference in differences
            .iter()
            .filter(|difference| !is_safer(difference))
        {
            let mut effects = self.effects.iter();
            let Some((_, severity, effect)) =
                effects.find(|(name, ..)| difference.path.contains(name))
            else {
                continue;
            };
            let problem = format!("{owner} {}, so {effect}", describe(difference));
            let fix = format!("{}; or {}", fix(difference), self.rewrite);
            findings.report(*severity, self.code, problem, fix);
        }
    }
}

pub fn describe(difference: &Difference) -> String {
    match &difference.found {
        Value::Null => format!("lacks {}", difference.path),
        found => format!("has {}: {}", difference.path, show(found)),
    }
}

pub fn fix(difference: &Difference) -> String {
    match &difference.wanted {
        Value::Null => "remove it".into(),
        wanted => format!("make it {}", show(wanted)),
    }
}

/// A cluster that `add` writes speaks HTTP/1.1, which is also the default. So only the opposite shows.
pub fn http2(cluster: &Value) -> Vec<Difference> {
    let mut parts = cluster
        .descendants()
        .map(|part| part.at("http2_protocol_options"));
    let options = parts.find(|options| !options.is_null());
    Vec::from_iter(
        options.map(|options| Difference::new("http2_protocol_options", &Value::Null, options)),
    )
}

/// More room for headers does no harm, nor does a connection that ends sooner.
fn is_safer(
    Difference {
        path,
        wanted,
        found,
    }: &Difference,
) -> bool {
    if path == clusters::MAX_DURATION {
        let found = message::duration(found).filter(|found| !found.is_zero());
        return found.is_some() && found < message::duration(wanted);
    }
    path.contains("max_")
        && path.contains("headers_")
        && message::number(found) > message::number(wanted)
}

pub fn show(value: &Value) -> String {
    let text = render::flow(value);
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
