//! Settings that load, as they always have, but can never apply.

use std::ops::RangeInclusive;

use super::settings::Settings;
use super::statuses::Statuses;
use super::values::StatusRange;
use super::{Config, ConfigError, Policy};

type Written<'a> = Option<&'a Option<Vec<StatusRange>>>;

/// Entries of `store_statuses` and `skip_statuses` that a stronger list hides wherever they apply.
pub fn statuses(settings: &Settings, config: &Config) -> Vec<ConfigError> {
    let routes = settings.routes.0.iter().flatten().flatten();
    let own: Vec<_> = routes.map(|route| route.status_lists()).collect();
    let policies: Vec<&Policy> = config.policies().collect();
    let mut found = Vec::new();
    for (list, name) in ["store_statuses", "skip_statuses"].into_iter().enumerate() {
        let written = |lists| nth(lists, list);
        let inherits = |index| own.get(index).and_then(|it| written(*it)).is_none();
        let heirs = policies.iter().enumerate().filter(|it| inherits(it.0));
        let heirs: Vec<&Policy> = heirs.map(|it| *it.1).collect();
        found.extend(hidden(name, written(settings.status_lists()), list, &heirs));
        for (index, (lists, policy)) in own.iter().zip(&policies).enumerate() {
            let path = format!("routes[{index}].{name}");
            found.extend(hidden(&path, written(*lists), list, &[policy]));
        }
    }
    found
}

/// Each `send_ids: false` that a `lookup` overrules.
pub fn withheld_ids(settings: &Settings, config: &Config) -> Vec<ConfigError> {
    let routes = settings.routes.0.iter().flatten().flatten().enumerate();
    let routes =
        routes.map(|(index, it)| (format!("routes[{index}].send_ids"), it.withholds_ids()));
    let written = routes.chain([("send_ids".into(), settings.withholds_ids())]);
    let fault = "false does nothing here, because `lookup` always sends the ids";
    let overruled = written.zip(config.policies());
    let overruled = overruled.filter(|((_, withholds), it)| *withholds && it.lookup.is_some());
    overruled
        .map(|it| ConfigError::new(it.0.0, fault))
        .collect()
}

fn nth(lists: [Written; 2], index: usize) -> Written {
    lists.get(index).copied().flatten()
}

fn hidden(path: &str, written: Written, list: usize, users: &[&Policy]) -> Vec<ConfigError> {
    let winner = |range: &RangeInclusive<u16>, policy: &Policy| {
        let hides = |lists: &[&Statuses]| {
            let mut statuses = range.clone();
            statuses.all(|status| lists.iter().any(|it| it.contains(status)))
        };
        if hides(&[&policy.unknown_statuses]) {
            Some("unknown_statuses")
        } else {
            let is_skipped = list == 0 && hides(&[&policy.unknown_statuses, &policy.skip_statuses]);
            is_skipped.then_some("skip_statuses")
        }
    };
    let entries = written.into_iter().flatten().flatten().enumerate();
    let faults = entries.filter_map(|(index, StatusRange(range))| {
        let winners: Option<Vec<_>> = users.iter().map(|it| winner(range, it)).collect();
        let winner = *winners?.last()?;
        let entry = match range.start() == range.end() {
            true => range.start().to_string(),
            false => format!("{}xx", range.start() / 100),
        };
        let fault = format!(
            "{entry} does nothing here, because {winner} has it too and wins; write {winner} \
             without it"
        );
        Some(ConfigError::new(format!("{path}[{index}]"), fault))
    });
    faults.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
