//! Finds settings that are valid but can never apply, because another one wins.

use super::error::ConfigError;
use super::policy::Policy;
use super::settings::PolicySettings;
use super::statuses::StatusesSetting;
use super::values::{Flag, Given, StatusRange};

type ReadList = fn(&PolicySettings) -> &Given<StatusesSetting>;

/// The lists that a stronger one can hide.
const WEAKER_LISTS: [(&str, ReadList); 2] = [
    ("store_statuses", |level| &level.store_statuses),
    ("skip_statuses", |level| &level.skip_statuses),
];

/// `levels` has the top level and each route: what is written there, and the policy that it gives.
pub fn find(levels: &[(&PolicySettings, &Policy)]) -> Vec<ConfigError> {
    let mut found = Vec::new();
    for &(level, policy) in levels {
        for (name, list) in WEAKER_LISTS {
            let mut users = vec![policy];
            // The top level's list may still apply in a route that inherits it.
            if level.place.is_empty() {
                let heirs = levels.iter().filter(|(route, _)| list(route).0.is_none());
                users.extend(heirs.map(|(_, heir)| heir));
            }
            for (index, entry) in list(level).0.iter().flatten().flatten().enumerate() {
                let fault = hidden_for_all(name, entry, &users);
                found.extend(fault.map(|fault| level.error(&format!("{name}[{index}]"), fault)));
            }
        }
        if level.send_ids.0 == Some(Flag(false)) && policy.lookup.is_some() {
            let fault = "false does nothing here, because `lookup` always sends the ids";
            found.push(level.error("send_ids", fault));
        }
    }
    found
}

/// What to say of an entry of `list`, if a stronger list hides it in each policy that uses it.
fn hidden_for_all(
    list: &str,
    StatusRange(range): &StatusRange,
    users: &[&Policy],
) -> Option<String> {
    let winner_in = |policy: &&Policy| {
        let unknown = &policy.unknown_statuses;
        let mut others = range.clone().filter(|status| !unknown.contains(*status));
        if others.clone().next().is_none() {
            return Some("unknown_statuses");
        }
        let is_skipped = others.all(|status| policy.skip_statuses.contains(status));
        (list == "store_statuses" && is_skipped).then_some("skip_statuses")
    };
    let winners: Vec<_> = users.iter().map(winner_in).collect::<Option<_>>()?;
    let winner = winners.first()?;
    let entry = match range.start() == range.end() {
        true => range.start().to_string(),
        false => format!("{}xx", range.start() / 100),
    };
    Some(format!(
        "{entry} does nothing here, because {winner} has it too and wins; write {winner} without it"
    ))
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    fn found(text: &str) -> Vec<String> {
        let ineffective = Config::parse(text.as_bytes()).unwrap().ineffective;
        ineffective.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_status_that_a_stronger_list_hides_is_named_with_that_list() {
        for (text, start) in [
            (
                r#"{"store_statuses": ["2xx", 409]}"#,
                "store_statuses[1]: 409 does nothing here, because skip_statuses",
            ),
            (
                r#"{"skip_statuses": [502]}"#,
                "skip_statuses[0]: 502 does nothing here, because unknown_statuses",
            ),
            (
                r#"{"unknown_statuses": ["5xx"], "routes": [{"match": {}, "store_statuses": ["5xx"]}]}"#,
                "routes[0].store_statuses[0]: 5xx does nothing here, because unknown_statuses",
            ),
        ] {
            let found = found(text);
            assert!(found.len() == 1 && found[0].starts_with(start), "{found:?}");
        }
    }

    #[test]
    fn a_status_that_applies_somewhere_is_not_named() {
        for text in [
            r#"{"store_statuses": ["4xx", "5xx"], "unknown_statuses": [429]}"#,
            r#"{"store_statuses": [409], "skip_statuses": [429]}"#,
            r#"{"store_statuses": [409], "routes": [{"match": {}, "skip_statuses": null}]}"#,
        ] {
            assert_eq!(found(text), [""; 0]);
        }
    }
}
