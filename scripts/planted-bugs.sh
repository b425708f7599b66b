#!/usr/bin/env bash
# Plants one bug at a time in a scratch copy of the source, and requires the named checker of the
# simulation to catch it. Fails if a bug no longer applies, does not compile, or survives.
# SHORT=1 plants only the bugs marked `short`. ONLY is a regular expression for the names of the bugs
# to plant. Either way, every bug must still apply.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$root/target/planted-bugs
export CARGO_TARGET_DIR=$scratch/target CARGO_INCREMENTAL=1 SEED='' SEEDS=10000 RUST_BACKTRACE=0
log=$scratch/log

fail() {
  cat "$log" >&2
  echo "$*" >&2
  exit 1
}

simulation() {
  cargo test --package simulation "$@" >"$log" 2>&1
}

# plant NAME CHECKER FILE OLD NEW [OLD NEW]...
plant() {
  local name=$1 checker=$2 file=crates/core/src/$3 text seed test=simulation
  [[ $checker != failover ]] || test=failover
  text=$(<"$file")
  shift 3
  : >"$log"
  while (($#)); do
    [[ $text == *"$1"* && ${text#*"$1"} != *"$1"* ]] || fail "$name: $file must hold this once: $1"
    text=${text%%"$1"*}$2${text#*"$1"}
    shift 2
  done
  [[ $name =~ ${ONLY:-} && (-z ${SHORT:-} || -n ${is_short:-}) ]] || return 0
  printf '%s\n' "$text" >"$file"
  simulation --test "$test" --no-run || fail "$name: does not compile"
  SIMULATION_CHECKER=$checker simulation --test "$test" -- --ignored && fail "$name: survived $SEEDS seeds"
  grep -q "^checker $checker: " "$log" || fail "$name: failed, but not by the checker $checker"
  seed=$(sed -n 's/^seed \([0-9]*\) failed.*/\1/p' "$log")
  catching_seeds+=("$seed")
  echo "caught: $name (seed $seed, $(grep --text "^checker $checker: " "$log"))"
  cp "$root/$file" "$file"
}

short() {
  is_short=1 "$@"
}

rare() {
  SEEDS=100000 "$@"
}

rm -rf "$scratch/source"
mkdir -p "$scratch/source"
cd "$scratch/source"
tar -C "$root" --exclude=./target --exclude=./fuzz --exclude='./.*' --exclude=./dist \
  --exclude=node_modules -cf - . | tar -xmf -
catching_seeds=()

short plant "a timeout releases the key" at-most-once exchange/ending.rs \
  'Responder::ProxyRetried, _) => State::Unknown' 'Responder::ProxyRetried, _) => State::Released'

plant "the lease is never renewed" at-most-once exchange/permit.rs \
  'step.submit(self.id, self.renewal());' ''

plant "a refused retry counts as nothing sent" at-most-once model/responder.rs \
  '.given_retries(false)' '.given_retries(true)'

plant "a twin's failed connections strand the key" reusable model/responder.rs \
  'Self::ProxyRetried if are_safe =>' 'Self::ProxyRetried if are_safe && false =>'

plant "a redirect goes unnoticed" at-most-once model/responder.rs \
  '.any(is_count)' '.any(is_count) && false'

plant "an origin without marks is believed" at-most-once exchange/phase/settlement.rs \
  'match result == OriginCheckResult::Reliable {' 'match result != OriginCheckResult::Unanswered {'

plant "not-run is believed at once" at-most-once model/lookup.rs \
  'not_run_after.unwrap_or(0)' 'not_run_after.map_or(0, |_| 0u64)'

plant "Envoy's own reply can answer a lookup" at-most-once model/responder.rs \
  '(Self::Service | Self::RedirectTarget, Some(outcome))' '(_, Some(outcome))'

plant "a lookup's answer applies after the owner came back" at-most-once exchange/phase/claim/write.rs \
  'Prior::new(&record.stamp_bytes(), *left)' 'Prior::new(&record.stamp_bytes(), NEVER)'

plant "a lapsed lease is never looked up" settled model/record.rs \
  'State::Running => self.ttl.checked_sub(expires_in),' ''

plant "a request is run just after its date has passed" at-most-once exchange/phase/claim/mod.rs \
  'self.expires_at.is_some_and(|at| at <= step.unix_time())' 'self.expires_at.is_some_and(|at| at + 100 <= step.unix_time())'

plant "a call's UNAVAILABLE frees its key" at-most-once model/grpc.rs \
  'Some(16) =>' 'Some(14 | 16) =>'

plant "the global scope replays to anyone" credentials exchange/verdict.rs \
  '&& !have_one_owner(' '&& false && !have_one_owner(' \
  'found.fingerprint != ours.fingerprint =>' 'found.fingerprint[16..] != ours.fingerprint[16..] =>'

plant "no owner check" replays store/command.rs \
  'Self::Swap(write, prior) => {' 'Self::Swap(write, None) => Decision::Write(write), Self::Swap(write, prior) => {'

plant "callers share their keys" replays model/caller/mod.rs \
  'self.fold_header(headers, "authorization");' ''

short plant "the response ends before it is stored" replays worker/response.rs \
  'end || self.remaining == Some(0)' 'end'

short plant "a waiter ignores max_wait" deadlines exchange/protocol/mod.rs \
  'Some(claim.wait_until)' 'Some(claim.wait_until + 100)'

short plant "a claim with a lost reply is not withdrawn" reusable exchange/phase/claim/mod.rs \
  '|write| is_unsure || write.in_doubt' '|write| (is_unsure || write.in_doubt) && false'

plant "a release leaves no marker" reusable exchange/permit.rs \
  'MARKER_LIFE: Millis = 60_000' 'MARKER_LIFE: Millis = 1'

plant "a busy worker does not withdraw its claims" stranded exchange/phase/claim/mod.rs \
  'write.filter(|write| is_unsure ||' 'write.filter(|write| is_unsure && !matches!(result, OpenedResult::WorkerTooBusy) ||'

plant "finished requests stay in memory, hidden from the gauge" memory exchange/engine/mod.rs \
  'self.exchanges.remove(&stream);' '' \
  'in_flight: self.exchanges.len()' 'in_flight: self.exchanges.values().filter(|exchange| !matches!(exchange.phase, Phase::Done)).count()'

short plant "a record answers any credentials" credentials exchange/verdict.rs \
  '|(first, retry)| first != retry' '|_| false'

plant "a random key has no reservation" at-most-once exchange/phase/arrival.rs \
  '&& key.is_random()' '&& false'

plant "a reservation is not renewed" at-most-once exchange/permit.rs \
  'step.submit(*id, store::Command::Swap(write.clone(), Some(prior)));' ''

plant "a takeover leaves no marker" at-most-once exchange/phase/reserving.rs \
  'self.leave_marker(step, rival, None)' 'self.write(step, self.reservation.holder, Some(&rival.reservation))'

rare plant "a late win counts with the reservation that it wrote before" at-most-once exchange/phase/claim/mod.rs \
  $'reservation.paired = None;\n            if write.prior' 'if write.prior'

plant "a freed key stays reserved" reusable exchange/phase/reserving.rs \
  'record.stamp.state == State::Released' 'false'

plant "a reservation without a record keeps its key" reusable exchange/phase/reserving.rs \
  'self.leave_marker(step, rival, None)' 'mismatch()'

plant "two subjects cannot share a UUID" reusable model/reservation.rs \
  '(named_by.is_some() || differ)' 'named_by.is_some()'

plant "two named callers cannot share a UUID" reusable model/reservation.rs \
  '(named_by.is_some() || differ)' 'differ'

plant "callers that nothing names count as different" at-most-once model/reservation.rs \
  '(named_by.is_some() || differ)' '(self.named_by == other.named_by || differ)'

plant "a second Envoy's reset frees an inline key" at-most-once exchange/capture.rs \
  'other_envoy::may_have_sent(&reply)' 'false'

plant "a second Envoy's reset frees a detached key" at-most-once exchange/ending.rs \
  'other_envoy::may_have_sent(&response)' 'false'

plant "a second Envoy's retry goes unnoticed" at-most-once model/other_envoy.rs \
  'memmem::find(before, b"retried and the latest").is_some()' 'false'

plant "a reset is resent" at-most-once exchange/ending.rs \
  'marks.wanted_retry && responder == Responder::ProxyNothingSent' 'marks.wanted_retry'

plant "following a redirect reuses the key" replays model/redirect.rs \
  '307 | 308' '307'

plant "any service can deny a run" at-most-once exchange/phase/claim/lookup.rs \
  'self.lookup.answers_for(&run.service)' 'true'

plant "a run that was made with no lookup can be denied" at-most-once exchange/phase/claim/lookup.rs \
  'always_kept_ids: false' 'always_kept_ids: true'

plant "not-run is believed at once after any status" at-most-once model/record.rs \
  'Some(Cause::Status), Some(500))' 'Some(Cause::Status), event.status)'

plant "with a lookup, a 500 still frees the key" at-most-once config/statuses.rs \
  '[500..=599]' '[501..=599]'

plant "a 500 waits like any other status" settled model/lookup.rs \
  'true => 0,' 'true => asked.not_run_after.unwrap_or(0).saturating_sub(self.age),'

plant "the table lacks a row" transitions exchange/protocol/mod.rs \
  '(Claiming(claim), LookupSent)' '(Waiting(claim), LookupSent)'

short plant "a claim that no replica confirmed is let go" failover store/redis/batch.rs \
  '_ if needs_none =>' '_ if needs_none || wrote =>'

plant "a repeated claim confirms itself" failover store/redis/batch.rs \
  '(_, Proof::OwnWrites) if !wrote =>' '(_, Proof::OwnWrites) if !wrote && false =>'

plant "one replica of two is enough" failover store/redis/batch.rs \
  'holding < replicas.into()' 'holding < 1'

short plant "new keys wait only for their own worker's restore" at-most-once store/redis/watch/mod.rs \
  'self.paused_until.is_some() || self.is_restore_urgent' 'self.is_restore_urgent'

plant "a claim on an emptied store is believed" at-most-once store/redis/batch.rs \
  '(None, _) => Next::Hold,' '(None, _) if was_read => Next::Hold,'

plant "a restore leaves a claim that waits" at-most-once store/journal/item.rs \
  'State::Running | State::Unknown | State::Released =>' 'State::Unknown | State::Released =>'

plant "a reservation is not restored" at-most-once store/journal/item.rs \
  'run.reservation.as_ref()?' 'run.reservation.as_ref().filter(|_| false)?'

plant "not-run is believed of a restored key" at-most-once store/journal/item.rs \
  'details.history.add(event);' '(details.restored, details.had_lookup) = (false, true);
        (details.service, details.unknown_with_left) = (crate::model::Text::new(b"service"), u64::MAX);
        details.host = crate::model::Text::new(b"shop");
        details.history.add(event);
        (record.stamp.state, record.response) = (State::Unknown, None);'

plant "a heartbeat vouches for later writes" failover store/redis/watch/heartbeat.rs \
  'map_or(0, |beat| beat.sent_at)' 'map_or(0, |beat| beat.sent_at + 5000)'

plant "a dead replica is never given up" failover store/redis/watch/replicas.rs \
  'self.expected -= given_up;' ''

for seed in "${catching_seeds[@]}"; do
  SEED=$seed simulation -- --ignored || fail "seed $seed fails with no bug planted"
done
