//! Goes through the listeners, and gives each connection manager the filter or its update.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use idempotency_ops::Failure;
use serde_norway::Value;

use super::additions::Additions;
use super::input::{Input, Target};
use super::manager::{self, Need};
use super::{filter, guard, update};
use crate::add::notes::Notes;
use crate::envoy::listeners;
use crate::envoy::xds::ASSUMED;
use crate::envoy::{LISTENERS, Message, Plugin};

/// Edits a bootstrap's own listeners and those that it gets by LDS.
pub fn protect_all(
    input: &Input,
    bootstrap: &mut Value,
    lds: &mut [Value],
    notes: &mut Notes,
) -> Result<Additions> {
    let (all, chosen) = (input.bootstrap.listeners(), &input.args.listener);
    let names: Vec<_> = all.iter().map(listeners::name).collect();
    input.args.require_listeners(&names)?;
    let (mut additions, mut reasons) = (Additions::default(), BTreeSet::new());

    for (list, is_discovered) in [(bootstrap.items_mut(LISTENERS), false), (lds, true)] {
        for listener in list {
            let is_wanted = match chosen.is_empty() {
                true => !listener.has("internal_listener"),
                false => chosen.contains(&listeners::name(listener)),
            };
            if !is_wanted {
                continue;
            }
            let label = listeners::label(listener);
            match protect(input, listener, is_discovered, &mut additions).context(label.clone())? {
                Some(reason) => reasons.extend([reason]),
                None => additions.edited.extend([listeners::name(listener)]),
            }
            additions.file_notes(Some(&label), notes);
        }
    }
    if additions.has_edits() || Plugin::is_in(input.bootstrap.config) {
        return Ok(additions);
    }
    let (config, mut reasons) = (input.bootstrap.config, Vec::from_iter(reasons));
    if config.has("dynamic_resources.lds_config") && !config.has(ASSUMED) {
        reasons.push(
            "listeners come from LDS, and not from a file that can be read here; give add that \
             file, or your control plane's Kubernetes resources",
        );
    } else if reasons.is_empty() {
        reasons.push("it has no listener");
    }
    let cause = format!("there is nothing to protect: {}", reasons.join("; "));
    Err(Failure::Refused.because(cause))
}

/// Returns the reason, if it leaves the listener as it is.
fn protect(
    input: &Input,
    listener: &mut Value,
    is_discovered: bool,
    additions: &mut Additions,
) -> Result<Option<&'static str>> {
    let (args, module, original) = (input.args, input.args.module(), listener.clone());
    let (mut reason, mut is_changed) = (manager::NO_MANAGER, false);
    for field in ["filter_chains", "default_filter_chain"] {
        for chain in listener.items_mut(field) {
            let has_tls = listeners::has_tls(chain);
            let last = chain.items_mut("filters").last_mut();
            let Some(entry) = last.filter(|entry| entry.has("typed_config")) else {
                continue;
            };
            let manager = entry.at_mut("typed_config");
            let mut target = Target {
                input,
                listener: &original,
                is_discovered,
                manager: manager.clone(),
            };
            input.discovered.resolve(&mut target.manager);
            match manager::need(input, &target.manager, has_tls)? {
                Need::Nothing(why) => reason = why,
                Need::NoFilter => reason = "it only redirects",
                Need::Update if !args.update => {
                    update::leave(&target, additions)?;
                    reason = "it has the filter already";
                    additions.note(format!(
                        "left as it is, since {reason}; --update changes its settings"
                    ));
                }
                Need::Update => {
                    update::apply(&target, manager, additions)?;
                    guard::update(chain, args.module.as_deref());
                    is_changed = true;
                }
                Need::Filter => {
                    filter::add(&target, manager, additions)?;
                    if args.native && !args.inline && !listeners::is_quic(&original) {
                        guard::add(chain, module);
                    }
                    is_changed = true;
                }
            }
        }
    }
    Ok((!is_changed).then_some(reason))
}
