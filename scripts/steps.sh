#!/usr/bin/env bash
# Makes each target in turn, and then lists their times. A failure does not stop the later ones.
# Usage: scripts/steps.sh TARGET[:MODULE]...
set -euo pipefail
cd "$(dirname "$0")/.."

(($#)) || {
  echo "Name at least one step, such as chaos or chaos:native." >&2
  exit 2
}

results=()
for step in "$@"; do
  arguments=("${step%:*}")
  [[ $step != *:* ]] || arguments+=("MODULE=${step#*:}")
  echo "=== make ${arguments[*]}"
  SECONDS=0
  make --no-print-directory "${arguments[@]}" && result=passed || result=FAILED
  results+=("$step $result in $SECONDS s")
done
printf '=== %s\n' "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
