//! `lookup.services`: the other clusters that lead to a lookup's service.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};
use serde_norway::Value;

use super::settings::Object;
use crate::envoy::routes::{self, Route};

/// Fills it in each lookup that has none. `same_service` is given the lookup's cluster. Returns
/// notes for the user.
pub fn name_services(
    settings: &mut Object,
    same_service: impl Fn(&str) -> BTreeSet<String>,
) -> Vec<String> {
    let mut notes = BTreeSet::new();
    let mut fill = |policy: &mut Object| {
        let lookup = policy.get_mut("lookup")?.as_object_mut()?;
        let cluster = lookup.get("cluster")?.as_str()?.to_owned();
        let mut others = same_service(&cluster);
        others.remove(&cluster);
        if !others.is_empty() && !lookup.contains_key("services") {
            let others = json!(others);
            notes.insert(format!(
                "the lookup in {cluster} also answers for {others}; unless they share their run \
                 ids, set its `services` yourself"
            ));
            lookup.insert("services".into(), others);
        }
        Some(())
    };
    fill(settings);
    let routes = settings.get_mut("routes").and_then(Json::as_array_mut);
    for route in routes.into_iter().flatten().filter_map(Json::as_object_mut) {
        fill(route);
    }
    notes.into_iter().collect()
}

/// The clusters that share a route's requests with this one, by weight.
pub fn weighted_with(table: &Value, cluster: &str) -> BTreeSet<String> {
    let routes = routes::with_calls(table);
    let shares = routes.iter().map(Route::clusters);
    let shares = shares.filter(|clusters| clusters.contains(&cluster));
    shares.flatten().map(Into::into).collect()
}
