#!/usr/bin/env bash
# Prints the path of a folder with the last release's modules in dist/, and its envoy/. It first
# builds, from the release's commit, each of the named modules that is not there yet.
# Usage: scripts/released.sh [module] [native]
set -euo pipefail
commit=61393d489363f437344636ffaf0ba8871ed5cfd4
root=$(cd "$(dirname "$0")/.." && pwd)
release=$root/.tools/release-${commit:0:7}

fail() {
  echo "$*" >&2
  exit 1
}

# build MAKE_TARGET FILE
build() (
  [[ ! -f $release/dist/$2 ]] || return 0
  git -C "$root" cat-file -e "$commit^{commit}" 2>/dev/null ||
    fail "The released modules are built from commit $commit, which is not here." \
      "In a shallow clone, run git fetch --unshallow. In place of a tarball, use a clone."
  echo "Building the released $2 from commit ${commit:0:7}"
  mkdir -p "$release/dist"
  # Outside the checkout, whose workspace and Cargo settings would otherwise apply.
  source=$(mktemp -d)
  trap 'rm -rf "$source"' EXIT
  git -C "$root" archive "$commit" | tar --extract --directory "$source"
  env -u CARGO_TARGET_DIR -u MAKEFLAGS make --directory "$source" "$1"
  cp -R "$source/envoy" "$release"
  # The module appears last, and whole, so a run that was cut short is done again.
  cp "$source/dist/$2" "$release/dist/$2.$BASHPID"
  mv "$release/dist/$2.$BASHPID" "$release/dist/$2"
)

for target in "$@"; do
  case $target in
  module) build module idempotency.wasm >&2 ;;
  native) build native libidempotency.so >&2 ;;
  *) fail "Usage: scripts/released.sh [module] [native]" ;;
  esac
done
echo "$release"
