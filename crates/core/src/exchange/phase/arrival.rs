//! What a request's headers say: whether it is ours, whose it is, and which way it will go.

use std::sync::Arc;

use super::sender::Sender;
use crate::config::{Mode, Policy};
use crate::exchange::interface::{Counter, Report, Tally};
use crate::exchange::outputs::Warning;
use crate::exchange::reservation::Reservation;
use crate::exchange::shared::Shared;
use crate::exchange::step::{Client, Delivery, RequestContext, Step};
use crate::exchange::transition::Identity;
use crate::model::caller::{Presence, Unidentifiable};
use crate::model::fingerprint::{self, Digests};
use crate::model::key::{Key, KeyError};
use crate::model::target::Target;
use crate::model::{
    Code, Details, Headers, KeyDigest, KeyScope, Millis, Problem, Properties, RecordId, StreamId,
    Text, stream,
};

/// A request's key, if its headers have one, and its caller.
pub struct Arrival {
    key: Option<Result<Key, KeyError>>,
    sender: Result<Sender, Unidentifiable>,
    /// Set once a key in the headers has been checked.
    identified: Option<(RecordId, Key)>,
    /// These go into the record. The host can read them only while it reports the headers.
    route: Text,
    service: Text,
    label: Text,
}

impl Arrival {
    /// `None` if the request passes untouched.
    pub fn examine(
        shared: &mut Shared,
        stream: StreamId,
        headers: Headers,
        properties: &dyn Properties,
    ) -> Option<(RequestContext, Self)> {
        let target = Target::of(&headers);
        let policy = Arc::clone(shared.config.policy_for(&target, properties));
        if !policy.covers(target.method) {
            return None;
        }
        let in_body = policy.key_rule.reads_body();
        let key = match in_body {
            true => None,
            false => policy.key_rule.find(&headers, b"").transpose(),
        };
        let may_have_key = key.is_some() || in_body;
        if !may_have_key && !policy.require_key {
            return None;
        }
        let observed = policy.mode == Mode::Observe;
        if may_have_key && !policy.grpc && headers.is_grpc() {
            let outcome = Counter::Bypassed;
            shared.out.count(outcome, Tally::of(&policy));
            (shared.out.reports).push_back(Report::Outcome {
                stream,
                outcome,
                observed,
            });
            return None;
        }
        let sender = Sender::of(&policy, &headers, properties);
        let label = policy.label.as_ref().and_then(|sources| {
            let chosen = sources.choose(|source| Ok::<_, ()>(source.text(&headers, properties)));
            let texts = chosen.ok()?.values.into_iter().map(|(_, text)| text);
            Some(texts.collect::<Vec<_>>().join(&b' '))
        });
        let [route, service, label] = [
            properties.text(&["xds", "route_name"]),
            properties.cluster(),
            label,
        ]
        .map(|text| Text::new(&text.unwrap_or_default()));
        let request = RequestContext {
            stream,
            client: if observed {
                Client::Watched
            } else {
                Client::Held
            },
            caller: (sender.as_ref().map(|sender| sender.caller.id())).unwrap_or_default(),
            delivery: delivery(&policy, &headers, properties),
            policy,
            headers,
            is_streaming_call: false,
            bytes_in_proxy: 0,
        };
        let arrival = Self {
            key,
            sender,
            identified: None,
            route,
            service,
            label,
        };
        Some((request, arrival))
    }

    /// Refuses at once what the headers rule out.
    pub fn check_headers(&mut self, step: &mut Step) -> Result<(), Box<Problem>> {
        match self.key.take() {
            Some(key) => self.identified = Some(self.identify(step, key)?),
            None if !step.policy().key_rule.reads_body() => {
                return Err(key_missing(step.policy()));
            }
            None => {}
        }
        Ok(())
    }

    /// `None` if the key would be in the body, and is not.
    pub fn record_id(
        &mut self,
        step: &mut Step,
        body: &[u8],
    ) -> Result<Option<(RecordId, Key)>, Box<Problem>> {
        if let Some(named) = self.identified.take() {
            return Ok(Some(named));
        }
        if let Some(key) = (step.policy().key_rule.find(&step.request.headers, body)).transpose() {
            return self.identify(step, key).map(Some);
        }
        step.count(Counter::BodyWithoutKey);
        match step.policy().require_key {
            true => Err(key_missing(step.policy())),
            false => Ok(None),
        }
    }

    pub fn identity(
        &mut self,
        step: &Step,
        id: RecordId,
        key: &Key,
        body: &[u8],
        first_sent: Option<Millis>,
    ) -> Identity {
        let (policy, request) = (step.policy(), &*step.request);
        let (rule, ignored) = (policy.fingerprint, &policy.fingerprint_ignore);
        let digests = fingerprint::of(&request.headers, body, key, rule, ignored);
        let mut digest = request.tag_fingerprint(digests.fingerprint);
        let details = self.details(step, key, &digests);
        let sender = self.sender.as_ref().ok();
        if let (KeyScope::Global, Some(sender)) = (policy.key_scope, sender) {
            digest = fingerprint::with_owner(digest, &sender.caller, &id);
        }
        let is_reserved = policy.reserves_random_keys() && key.is_random();
        Identity {
            id,
            fingerprint: digest,
            first_sent,
            details,
            reservation: sender.filter(|_| is_reserved).map(|sender| {
                let place = policy.scope().reservation_id(key, &request.headers);
                Reservation::new(place, sender.holder(id, key))
            }),
        }
    }

    fn details(&mut self, step: &Step, key: &Key, digests: &Digests) -> Details {
        let (rule, headers) = (&step.policy().key_rule, &step.request.headers);
        let credentials = self.sender.as_ref().ok();
        let credentials = credentials.and_then(|sender| sender.credentials.as_ref());
        let mut details = Details {
            key: Some(KeyDigest::of(key)),
            route: std::mem::take(&mut self.route),
            service: std::mem::take(&mut self.service),
            label: std::mem::take(&mut self.label),
            credentials: credentials.map(|credentials| credentials.digest(key)),
            fingerprint_algorithm: digests.algorithm,
            body_checksum: Some(digests.checksum),
            had_lookup: step.policy().lookup.is_some(),
            ..Details::of_request(headers, rule)
        };
        // A record must not reveal its key.
        for text in [&mut details.label, &mut details.request_id] {
            if key.includes(text.as_bytes()) || rule.is_sent_as(headers, text.as_bytes()) {
                *text = Text::default();
            }
        }
        details
    }

    fn identify(
        &self,
        step: &mut Step,
        key: Result<Key, KeyError>,
    ) -> Result<(RecordId, Key), Box<Problem>> {
        let key = key.map_err(|error| {
            let cause = format!("The key is invalid: {}.", error.cause());
            Problem::because(Code::KeyInvalid, cause)
        })?;
        // A caller that cannot be read, or a token with no subject, would share others' responses.
        let missing = |cause| Box::new(Problem::because(Code::CallerMissing, cause));
        let sender = (self.sender.as_ref()).map_err(|fault| missing(fault.cause()))?;
        let caller = &sender.caller;
        if matches!(caller.presence, Presence::Partial | Presence::OnlyIssuer) {
            step.count(Counter::CallerPartial);
        }
        match caller.presence {
            Presence::Whole => {}
            Presence::OnlyIssuer => return Err(missing("The token has no subject.")),
            _ if step.policy().require_caller => return Err(Box::new(Code::CallerMissing.into())),
            Presence::Partial => {}
            Presence::Anonymous => {
                step.count(Counter::Anonymous);
                if (sender.credentials.as_ref()).is_some_and(|credentials| credentials.is_empty) {
                    step.warn(
                        Warning::Anonymous,
                        "keyed requests are anonymous, so whoever repeats one gets its response; \
                         set `caller` to what identifies a user, or to [] if all are one caller",
                    );
                }
            }
        }
        let scope = step.policy().scope();
        Ok((scope.record_id(caller, &key, &step.request.headers), key))
    }
}

/// A request is detached only if the origin would treat it as its own listener does.
fn delivery(policy: &Policy, headers: &Headers, properties: &dyn Properties) -> Delivery {
    // A callout carries no trailers, and gives its response only at the end.
    let needs_own_stream = || {
        let fits = headers.number("content-length") <= Some(policy.max_inline_size as u64);
        headers.is_upgrade()
            || (policy.grpc && headers.is_grpc())
            || (fits && stream::accepts_only_events(headers))
    };
    match &policy.forward {
        _ if policy.mode == Mode::Observe => Delivery::Inline,
        Some(_) if !properties.has_route() => Delivery::Unrouted,
        Some(_) if needs_own_stream() => Delivery::Inline,
        Some(forward) => Delivery::Detached(Arc::clone(forward)),
        // An upgrade's client goes on talking, so it cannot be ignored.
        None if policy.guard && !headers.is_upgrade() => Delivery::Guarded,
        None => Delivery::Inline,
    }
}

fn key_missing(policy: &Policy) -> Box<Problem> {
    let cause = policy.key_rule.requirement();
    Box::new(Problem::because(Code::KeyMissing, cause))
}
