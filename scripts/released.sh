#!/usr/bin/env bash
# Prints the path of a folder with the last release's two modules in dist/, and its envoy/. The
# first call builds them from the release's commit.
set -euo pipefail
commit=61393d489363f437344636ffaf0ba8871ed5cfd4
root=$(cd "$(dirname "$0")/.." && pwd)
release=$root/.tools/release-${commit:0:7}

fail() {
  echo "$*" >&2
  exit 1
}

build() {
  git -C "$root" cat-file -e "$commit^{commit}" 2>/dev/null ||
    fail "The released modules are built from commit $commit, which is not here." \
      "In a shallow clone, run git fetch --unshallow. In place of a tarball, use a clone."
  echo "Building the released modules from commit ${commit:0:7}"
  mkdir -p "$root/.tools"
  # Outside the checkout, whose workspace and Cargo settings would otherwise apply.
  source=$(mktemp -d)
  staged=$(mktemp -d "$release.XXXXXX")
  trap 'rm -rf "$source" "$staged"' EXIT
  git -C "$root" archive "$commit" | tar --extract --directory "$source"
  env -u CARGO_TARGET_DIR -u MAKEFLAGS make --directory "$source" module native
  mv "$source/dist" "$source/envoy" "$staged"
  # This fails if another run has finished first.
  mv --no-target-directory "$staged" "$release" || [[ -d $release ]]
}

[[ -d $release ]] || build >&2
echo "$release"
