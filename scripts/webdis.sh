#!/usr/bin/env bash
# Prints the path of Webdis: WEBDIS_BIN if set, else the one on PATH, installed from Debian when
# run as root.
set -euo pipefail

[[ ${WEBDIS_BIN:-} ]] || "$(dirname "$0")/require.sh" webdis=webdis
command -v "${WEBDIS_BIN:-webdis}" || {
  echo "Cannot find ${WEBDIS_BIN:-webdis}: install Webdis (sudo apt-get install webdis), or set WEBDIS_BIN." >&2
  exit 1
}
