//! Learns where the primaries are, by asking a Sentinel or a node of the cluster.
//!
//! It asks at intervals while there are operations to route, and sooner after a failure.

use std::sync::Arc;

use super::call::{Fault, describe_error};
use super::{Destination, Layout, Node, RedisCommand, RedisValue, StoreCall};
use crate::model::Millis;

/// A Sentinel leaves the old primary writable for seconds, so nothing but asking shows the change.
const SENTINEL_REFRESH: Millis = 500;
/// A cluster's nodes redirect, unless they have vanished or are cut off. Then only this shows a new
/// primary, while that still waits for lost keys to be restored.
const CLUSTER_REFRESH: Millis = 1000;
/// A layout whose refresh is this late, as after the worker was idle, is too old to use.
const STALE_AFTER: Millis = 1000;
/// The time between queries while a primary or a query is failing.
const SPACING: Millis = 200;
const MAX_OPEN_QUERIES: usize = 8;
/// While operations wait for a layout, a failed query is followed at once by up to this many more.
const PROMPT_TRIES: u8 = 5;
/// Queries take turns on at least this many connections, since one address can lead to many servers.
const MIN_GENERATIONS: usize = 8;
/// After this many answers in a row with a lower epoch, the Sentinels may have been set up anew.
const MAX_OUTDATED_ANSWERS: usize = 8;

pub struct Discovery {
    pub layout: Layout,
    pub source: Source,
    /// How many Sentinels the last one that was believed knew, with itself.
    pub sentinels: usize,
    timeout: Millis,
    /// The host picks a configured address by a connection's generation.
    generations: usize,
    /// Whom to ask. Sentinels take turns, since one that is cut off never learns that it is wrong.
    turn: usize,
    /// The layout's version, which Sentinels raise with each failover.
    epoch: u64,
    /// How many answers in a row have had a lower epoch.
    outdated_answers: usize,
    is_doubted: bool,
    last_asked: Option<Millis>,
    open_queries: usize,
    /// The serial numbers of the newest query, and of the newest that has been answered.
    newest_query: u64,
    newest_answer: u64,
    /// Set while the layout is too old to use.
    wait: Option<Wait>,
}

/// Who says where the primary is.
#[derive(PartialEq)]
pub enum Source {
    /// It is at the configured address.
    Settings,
    /// The same, unless that turns out to be a node of a cluster.
    SettingsUntilRedirected,
    /// With the primary's name.
    Sentinel(Arc<str>),
    Cluster,
}

/// What one Sentinel or node says.
#[derive(Clone)]
pub struct LayoutAnswer {
    pub layout: Layout,
    /// Only from a Sentinel.
    pub epoch: u64,
    pub sentinels: usize,
}

#[derive(Clone, Copy)]
struct Wait {
    until: Millis,
    tries_left: u8,
}

impl Discovery {
    pub fn new(source: Source, timeout: Millis, addresses: usize) -> Self {
        Self {
            layout: match source {
                Source::Sentinel(_) | Source::Cluster => Layout::default(),
                _ => Layout::whole(Node::Configured),
            },
            source,
            sentinels: 0,
            timeout,
            generations: MIN_GENERATIONS.next_multiple_of(addresses.max(1)),
            turn: 0,
            epoch: 0,
            outdated_answers: 0,
            is_doubted: false,
            last_asked: None,
            open_queries: 0,
            newest_query: 0,
            newest_answer: 0,
            wait: None,
        }
    }

    /// A server has redirected a command. False if the settings say that it is no cluster.
    pub fn accept_redirect(&mut self) -> bool {
        if self.source == Source::SettingsUntilRedirected {
            self.source = Source::Cluster;
        }
        self.source == Source::Cluster
    }

    /// A primary has failed or redirected, so the next query comes sooner.
    pub fn doubt(&mut self) {
        self.is_doubted = true;
    }

    /// Whether operations should wait for an answer.
    pub fn is_awaited(&self, now: Millis) -> bool {
        self.wait.is_some_and(|wait| now < wait.until)
    }

    /// Call it only while there are operations or the journal has keys, so that an idle worker asks
    /// nothing.
    pub fn next_query(
        &mut self,
        now: Millis,
        serial: u64,
        is_failing: impl Fn(&Node) -> bool,
    ) -> Option<StoreCall> {
        let refresh = match self.source {
            Source::Sentinel(_) => SENTINEL_REFRESH,
            Source::Cluster => CLUSTER_REFRESH,
            _ => return None,
        };
        let since = (self.last_asked).map_or(Millis::MAX, |at| now.saturating_sub(at));
        let is_unsure = self.is_doubted || self.newest_answer < self.newest_query;
        let spacing = match (self.is_awaited(now), self.open_queries) {
            (true, 0) => 0,
            _ if is_unsure => SPACING,
            _ => refresh,
        };
        if since < spacing || self.open_queries >= MAX_OPEN_QUERIES {
            return None;
        }
        if since > refresh + STALE_AFTER {
            self.wait = Some(Wait {
                until: now + self.timeout / 2,
                tries_left: PROMPT_TRIES,
            });
        }
        let moves_on = is_unsure || self.source != Source::Cluster;
        self.turn = self.turn.wrapping_add(moves_on.into());
        (self.is_doubted, self.last_asked) = (false, Some(now));
        self.open_queries += 1;
        self.newest_query = serial;
        let commands = match &self.source {
            Source::Sentinel(name) => vec![
                RedisCommand::SentinelState(Arc::clone(name)),
                RedisCommand::SentinelAddress(Arc::clone(name)),
            ],
            _ => vec![RedisCommand::ClusterSlots],
        };
        Some(StoreCall {
            to: self.whom_to_ask(is_failing),
            commands,
            timeout: self.timeout,
        })
    }

    /// Every other query goes to a configured address, in case all known members have been replaced.
    fn whom_to_ask(&self, is_failing: impl Fn(&Node) -> bool) -> Destination {
        let members = self.layout.members.iter();
        let members: Vec<_> = members.filter(|node| !is_failing(node)).collect();
        let (round, is_members_turn) = (self.turn / 2, self.turn % 2 == 1);
        let index = round.checked_rem(members.len()).filter(|_| is_members_turn);
        let (node, generation) = match index.and_then(|index| members.get(index)) {
            Some(&member) => (member.clone(), 0),
            None if members.is_empty() => (Node::Configured, self.turn % self.generations),
            None => (Node::Configured, round % self.generations),
        };
        Destination {
            node,
            generation: generation as u64,
            is_sentinel: self.source != Source::Cluster,
        }
    }

    /// Returns whether the layout has changed.
    pub fn on_answer(
        &mut self,
        serial: u64,
        speaker: &Node,
        values: Result<Vec<RedisValue>, Fault>,
    ) -> Result<bool, Fault> {
        self.open_queries = self.open_queries.saturating_sub(1);
        let answer =
            values.and_then(|values| self.read(speaker, &values).map_err(Fault::not_applied));
        self.wait = self.wait.filter(|_| answer.is_err()).and_then(|wait| {
            let tries_left = wait.tries_left.checked_sub(1)?;
            Some(Wait { tries_left, ..wait })
        });
        let answer = answer?;
        if serial < self.newest_answer {
            return Ok(false);
        }
        self.newest_answer = serial;
        if answer.epoch >= self.epoch {
            return Ok(self.believe(answer));
        }
        self.outdated_answers += 1;
        Ok(false)
    }

    /// Whether the Sentinels that answer all have a lower epoch. Only a majority can prove them right.
    pub fn is_contradicted(&self) -> bool {
        self.outdated_answers >= MAX_OUTDATED_ANSWERS
    }

    /// Returns whether the layout has changed.
    pub fn believe(&mut self, answer: LayoutAnswer) -> bool {
        (self.epoch, self.sentinels, self.outdated_answers) = (answer.epoch, answer.sentinels, 0);
        let has_changed = answer.layout != self.layout;
        self.layout = answer.layout;
        has_changed
    }

    /// The error is why the replies have no layout.
    pub fn read(&self, speaker: &Node, values: &[RedisValue]) -> Result<LayoutAnswer, String> {
        let error = values.iter().find_map(RedisValue::as_error);
        match (&self.source, values, error) {
            (Source::Sentinel(name), [_, RedisValue::Nil, ..], _) => {
                Err(format!("a Sentinel that knows no primary named {name:?}"))
            }
            (_, _, Some(message)) => Err(describe_error(message)),
            (_, [state, address, ..], _) => {
                let primary =
                    Node::listed(address, speaker).filter(|node| matches!(node, Node::At(..)));
                let epoch = state.field("config-epoch").and_then(RedisValue::as_number);
                let count = |name| {
                    state
                        .field(name)
                        .and_then(RedisValue::as_number::<u16>)
                        .map_or(0, usize::from)
                };
                let answer = epoch.zip(primary).map(|(epoch, primary)| LayoutAnswer {
                    layout: Layout::whole(primary).with_replicas(count("num-slaves")),
                    epoch,
                    sentinels: count("num-other-sentinels") + 1,
                });
                answer.ok_or_else(|| "a reply that is not a Sentinel's".into())
            }
            _ => {
                let layout = values
                    .first()
                    .and_then(|slots| Layout::of_cluster(slots, speaker));
                let layout = layout.filter(|layout| !layout.shards.is_empty());
                Ok(LayoutAnswer {
                    layout: layout.ok_or("a node that names no address for any slot")?,
                    epoch: 0,
                    sentinels: 0,
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The primary that is believed after each Sentinel's answer.
    fn believed(answers: &[(u8, &str)]) -> String {
        let mut discovery = Discovery::new(Source::Sentinel("records".into()), 1000, 1);
        let list = |texts: [&str; 2]| {
            RedisValue::List(texts.map(|text| RedisValue::Bytes(text.into())).into())
        };
        let hear = |(turn, (epoch, host)): (usize, &(u8, &str))| {
            let now = turn as Millis * SENTINEL_REFRESH;
            let serial = turn as u64 + 1;
            discovery.next_query(now, serial, |_| false).unwrap();
            let values = vec![
                list(["config-epoch", &epoch.to_string()]),
                list([host, "1"]),
            ];
            _ = discovery.on_answer(serial, &Node::Configured, Ok(values));
            discovery
                .layout
                .owner_of(b"")
                .unwrap()
                .to_string()
                .replace(":1", "")
        };
        answers.iter().enumerate().map(hear).collect()
    }

    #[test]
    fn a_sentinel_that_missed_the_failover_is_not_believed() {
        let answers = [(0, "a"), (1, "b"), (0, "a"), (0, "a")].repeat(5);
        assert_eq!(believed(&answers), format!("a{}", "b".repeat(19)));
    }

    #[test]
    fn nor_is_it_when_no_other_answers() {
        let answers = [&[(5, "a")][..], &[(4, "b"); 30]].concat();
        assert_eq!(believed(&answers), "a".repeat(31));
    }

    #[test]
    fn every_seed_is_tried_once_the_known_members_are_gone() {
        for seeds in [2, 3, 4, 9] {
            let mut discovery = Discovery::new(Source::Cluster, 1000, seeds);
            discovery.layout.members = vec![Node::At("gone".into(), 1)];
            let mut tried = std::collections::BTreeSet::new();
            for serial in 1..=2 * seeds as u64 {
                let call = discovery
                    .next_query(serial * SPACING, serial, |_| false)
                    .unwrap();
                let fault = Err(Fault::not_applied("no connection"));
                discovery
                    .on_answer(serial, &call.to.node, fault)
                    .unwrap_err();
                tried.extend(
                    (call.to.node == Node::Configured)
                        .then_some(call.to.generation as usize % seeds),
                );
            }
            assert_eq!(tried.len(), seeds);
        }
    }
}
