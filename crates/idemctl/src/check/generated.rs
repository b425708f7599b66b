//! Reports where a part that `add` owns differs from what `add` would write.

use serde_norway::Value;

use super::finding::Place;
use crate::envoy::compare::{self, Difference};
use crate::envoy::text::render;
use crate::envoy::{Message, clusters, message};

/// How much of a value a message shows.
const SHOWN: usize = 400;

/// The origin or the tunnel.
pub struct GeneratedPart {
    pub code: &'static str,
    /// How to have `add` write it again.
    pub rewrite: &'static str,
    /// A difference in a field whose path has one of these is only a warning.
    pub warnings: &'static [&'static str],
    /// What a difference at this path leads to.
    pub effect: fn(&str) -> &'static str,
}

impl GeneratedPart {
    /// `owner` is what the paths start from, such as `cluster idempotency_store`.
    pub fn report(&self, owner: &str, differences: Vec<Difference>, place: &Place) {
        for difference in differences {
            let (path, what) = (&difference.path, describe(&difference));
            let problem = format!("{owner} {what}, so {}", (self.effect)(path));
            let fix = format!("{}; or {}", fix(&difference), self.rewrite);
            match self.warnings.iter().any(|name| path.contains(name)) {
                _ if is_safer(&difference) => {}
                true => place.warn(self.code, problem, fix),
                false => place.error(self.code, problem, fix),
            }
        }
    }

    /// Compares a cluster's HTTP options with those that are `wanted`.
    pub fn check_options(&self, wanted: &Value, cluster: &Value, place: &Place) {
        const HTTP2: &str = "http2_protocol_options";
        // HTTP/1.1 is the default, so only the other protocol makes a difference.
        let free = ["explicit_http_config", "idle_timeout"];
        let http2 = cluster.below(HTTP2);
        let mut differences =
            Vec::from_iter(http2.map(|found| Difference::new(HTTP2, &Value::Null, found)));
        differences.extend(compare::missing(
            wanted,
            clusters::http_options(cluster),
            &free,
        ));
        self.report(
            &format!("cluster {}", cluster.text("name")),
            differences,
            place,
        );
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
