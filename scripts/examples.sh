#!/usr/bin/env bash
# Prints envoy/NAME.yaml with its origin and its tunnel as `idemctl add` writes them today. The rest
# of the file, which a user would own, is the input.
# Usage: scripts/examples.sh envoy|jwt-cors|redis|redis-cluster IDEMCTL
set -euo pipefail
cd "$(dirname "$0")/.."
case $1 in
  redis) store=(--redis 127.0.0.1:6379) ;;
  redis-cluster) store=(--redis "127.0.0.1:7000,127.0.0.1:7001,127.0.0.1:7002" --redis-cluster) ;;
  *) store=(--memory) ;;
esac

# What `add` writes stands last in each list, and last in the file.
awk '/^  - name: idempotency_/ { skip = 1 } /^  clusters:/ { skip = 0 } !skip' "envoy/$1.yaml" |
  "$2" add - --update "${store[@]}"
