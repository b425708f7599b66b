#!/usr/bin/env bash
# Runs cargo-deny: the one on PATH, else conda-forge's, fetched into .tools/. Building it takes minutes.
set -euo pipefail
prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/cargo-deny
PATH=$PATH:$prefix/bin

if ! command -v cargo-deny >/dev/null; then
  command -v micromamba >/dev/null || {
    echo "Put cargo-deny on PATH (cargo install --locked cargo-deny), or install micromamba to have it fetched." >&2
    exit 1
  }
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge cargo-deny=0.19 >&2
fi
exec cargo-deny "$@"
