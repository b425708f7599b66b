//! The last word on each listener of the result: what is protected, and what is not and why.

use idempotency_core::config::Role;
use serde_norway::Value;

use super::input::Input;
use super::manager::{self, Need};
use crate::add::coverage::{self, Traffic};
use crate::check::alike::{self, FEW};
use crate::envoy::{Message, Plugin, filters, listeners, routes};
use crate::settings::Settings;

/// `None` for one that only redirects, and for an internal one that nobody asked about.
pub fn line(input: &Input, listener: &Value) -> Option<String> {
    let is_named = input.args.listener.contains(&listeners::name(listener));
    if listener.has("internal_listener")
        && !is_named
        && Plugin::find(listener, Role::Filter).is_none()
    {
        return None;
    }
    let (mut protected, mut reasons) = (Vec::new(), Vec::new());
    for chain in listeners::filter_chains(listener) {
        let last = chain.list("filters").last();
        let manager = last.map_or(&Value::Null, |entry| entry.at("typed_config"));
        match manager::need(input, manager, listeners::has_tls(chain)) {
            Ok(Need::NoFilter) => {}
            Ok(Need::Update) => protected.extend(describe(manager)),
            Ok(Need::Nothing(reason)) => reasons.push(reason),
            Ok(Need::Filter) | Err(_) => reasons.push("--listener does not name it"),
        }
    }
    if listeners::filter_chains(listener).next().is_none() {
        reasons.push(manager::NO_MANAGER);
    }
    let mut distinct = Vec::new();
    for text in protected {
        distinct.extend((!distinct.contains(&text)).then_some(text));
    }
    let (protected, reasons) = (
        distinct.join(". On another filter chain, it "),
        alike::list(reasons, FEW),
    );
    let verdict = match (protected.is_empty(), reasons.is_empty()) {
        (true, true) => return None,
        (true, false) => format!("left as it is, and not protected, since {reasons}"),
        (false, true) => protected,
        (false, false) => format!("{protected}; not another filter chain, since {reasons}"),
    };
    Some(format!("{}: {verdict}", listeners::label(listener)))
}

fn describe(manager: &Value) -> Option<String> {
    let chain = manager.list("http_filters");
    let find = |entry| Some((entry, Plugin::find(entry, Role::Filter)?));
    let Some((entry, filter)) = chain.iter().find_map(find) else {
        return Some("has the filter only for upgrades".into());
    };
    let settings = Settings::of(&filter).ok()??;
    let mut gaps = Vec::new();
    let skipping = routes::keyed(manager).filter(|route| route.skips(entry));
    let skipping = alike::list(skipping.map(|route| route.label()), FEW);
    gaps.extend(
        (!skipping.is_empty()).then(|| format!("{skipping}, where the filter is disabled")),
    );
    let has_own_filters =
        |upgrade: &&Value| upgrade.has("filters") && Plugin::find(upgrade, Role::Filter).is_none();
    for upgrade in manager
        .list("upgrade_configs")
        .iter()
        .filter(has_own_filters)
    {
        gaps.push(format!(
            "the upgrade {}, which has its own filters",
            upgrade.text("upgrade_type")
        ));
    }
    let takes_http = !routes::are_all_seen(manager)
        || routes::keyed(manager).next().is_some()
        || chain
            .iter()
            .any(|filter| filters::converter(filter).is_some());
    let traffic = if takes_http {
        Traffic::Any
    } else {
        Traffic::OnlyCalls
    };
    Some(coverage::describe(&settings, traffic, &gaps))
}
