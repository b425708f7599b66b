#!/usr/bin/env bash
# Runs the same tests on several versions of Envoy, or on several Redis servers.
#
#   scripts/test-each.sh envoy "1.36.4 1.40.2" TEST_ARGS...
#   scripts/test-each.sh store "redis-server=8 valkey-server=9" TEST_ARGS...
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "$*" >&2
  exit 1
}

use_envoy() {
  local found
  export ENVOY_VERSION=$1
  found=$("$(scripts/envoy.sh which)" --version)
  [[ $found == *"/$1/"* ]] || fail "Wanted Envoy $1, but found this (is ENVOY_BIN set?): $found"
}

use_store() {
  local prefix=$PWD/.tools/${1/=/-}
  export REDIS_BIN=$prefix/bin/${1%%=*}
  if [[ ! -x $REDIS_BIN ]]; then
    command -v micromamba >/dev/null ||
      fail "Install micromamba to have $1 fetched, or test your own: make test FILTER=store_suite REDIS_BIN=PATH"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$1"
  fi
  "$REDIS_BIN" --version
}

kind=${1:-}
read -ra versions <<<"${2:-}"
[[ ($kind == envoy || $kind == store) && ${#versions[@]} -gt 0 ]] ||
  fail "Usage: scripts/test-each.sh envoy|store VERSIONS TEST_ARGS..."
shift 2

run_tests() { scripts/test.sh "${TEST_JOBS:-1}" "$@"; }
[[ $(run_tests --list "$@") == *": test"* ]] || fail "No test matches: $*"

results=()
for version in "${versions[@]}"; do
  echo "== $version"
  case $kind in
  envoy) use_envoy "$version" ;;
  store) use_store "$version" ;;
  esac
  SECONDS=0
  run_tests --quiet "$@" && result=passed || result=FAILED
  results+=("$version $result in $SECONDS s")
done
printf '%s\n' "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
