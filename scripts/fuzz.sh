#!/usr/bin/env bash
# Runs each fuzz target for the given number of seconds, on the stable toolchain. The code under
# test has no `unsafe`, so it needs no sanitizer. A failing input is saved under fuzz/artifacts/.
# Usage: scripts/fuzz.sh SECONDS|short
set -euo pipefail
if [[ ${1:-} == short ]]; then
  # Optimising would take far longer than the run. A count of inputs is the same work on a busy machine.
  profile=dev limit=-runs=3000
elif [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  profile=release limit=-max_total_time=$1
else
  echo "FUZZ_SECONDS must be a whole number above zero, not \"${1:-}\"" >&2
  exit 2
fi
cd "$(dirname "$0")/.."

# These let libFuzzer see which branches an input takes. cargo-fuzz sets the same ones, but would
# have to be built first. Naming the target keeps them away from build scripts.
flags=(--cfg fuzzing -Cdebug-assertions -Coverflow-checks -Cpasses=sancov-module
  -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares})
host=$(rustc --print host-tuple)
RUSTFLAGS=${flags[*]} cargo build --locked --manifest-path fuzz/Cargo.toml --bins \
  --profile "$profile" --target "$host"

for source in fuzz/fuzz_targets/*.rs; do
  target=$(basename "$source" .rs)
  seeds=fuzz/seeds/$target
  [[ $target == record ]] && seeds=tests/golden/records
  mkdir -p "fuzz/corpus/$target" "fuzz/artifacts/$target"
  echo "fuzzing $target"
  "${CARGO_TARGET_DIR:-fuzz/target}/$host/${profile/dev/debug}/$target" "fuzz/corpus/$target" "$seeds" \
    -artifact_prefix="fuzz/artifacts/$target/" "$limit" -timeout=20 -verbosity=0 -print_final_stats=1
done
