//! `lookup.services`: the other clusters that lead to a lookup's service.

use std::collections::{BTreeSet, HashMap};

use serde_json::json;
use serde_norway::Value;

use super::settings::{self, Object};
use crate::envoy::routes;

/// Fills it in each lookup that has none. `same_service` is given the lookup's cluster. Returns
/// notes for the user.
pub fn name_services(
    settings: &mut Object,
    same_service: impl Fn(&str) -> BTreeSet<String>,
) -> BTreeSet<String> {
    let mut notes = BTreeSet::new();
    settings::change_policies(settings, |policy| {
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
    });
    notes
}

/// The same, for the clusters that get requests only from routes that they share with the lookup's.
/// One with a route of its own may be another service.
pub fn name_weighted(settings: &mut Object, manager: &Value) -> BTreeSet<String> {
    let mut always_with = HashMap::<&str, Vec<&str>>::new();
    for clusters in routes::with_calls(manager).map(|route| route.clusters()) {
        for name in &clusters {
            let others = always_with.entry(name).or_insert_with(|| clusters.clone());
            others.retain(|other| clusters.contains(other));
        }
    }
    name_services(settings, |cluster| {
        let sharing = always_with
            .iter()
            .filter(|(_, others)| others.contains(&cluster));
        sharing.map(|(name, _)| name.to_string()).collect()
    })
}
