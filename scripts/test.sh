#!/usr/bin/env bash
# Behind `make test`. Cargo runs test binaries one after another, which leaves the cores idle while
# tests wait. This runs JOBS at a time, and prints the output of each when it ends.
#
#   [TEST_BINARIES="envoy policy"] scripts/test.sh JOBS TEST_ARGS...
set -euo pipefail
cd "$(dirname "$0")/.."

# run_binary TEST_ARGS... PACKAGE_FOLDER BINARY
run_binary() {
  local output status=0 folder=${*: -2:1} binary=${*: -1}
  output=$(cd "$folder" && "$binary" "${@:1:$#-2}" 2>&1) || status=1
  # The lock keeps two binaries' lines apart.
  printf '== %s%s\n\n' "${binary##*/}" "$output" | flock "$failures" cat
  ((status == 0)) || echo "${binary##*/}" >>"$failures"
}
export -f run_binary
failures=$(mktemp)
export failures
trap 'rm -f "$failures"' EXIT

artifact='.*"manifest_path":"([^"]*)/Cargo.toml".*"profile":\{[^}]*"test":true\}.*"executable":"([^"]*)".*'
wanted=${TEST_BINARIES:-[^/]*}
binaries=$(cargo test --locked --no-run --message-format=json-render-diagnostics |
  sed -En "s|$artifact|\1\t\2|p" | grep -E "/(${wanted// /|})-[^/]*$")
[[ $binaries ]] || {
  echo "Cargo named no test binary." >&2
  exit 1
}

# The largest go first. They have the most tests, and one that started last would end alone.
while IFS=$'\t' read -r folder binary; do
  printf '%d\t%s\t%s\n' "$(wc -c <"$binary")" "$folder" "$binary"
done <<<"$binaries" | sort -rn | cut -f 2- | tr '\t\n' '\0' |
  xargs -0 -n 2 -P "$1" bash -c 'run_binary "$@"' - "${@:2}"
[[ ${TEST_BINARIES:-} ]] || cargo test --locked --doc -- "${@:2}"
[[ ! -s $failures ]] || {
  echo "FAILED: $(paste -sd ' ' "$failures")" >&2
  exit 1
}
