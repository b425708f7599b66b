#!/usr/bin/env bash
# Packs what `make build native` left in dist/ into a tarball and an OCI image. Needs GNU tar and sha256sum.
# Usage: scripts/package.sh [OUTPUT_FOLDER]
set -euo pipefail
umask 022

root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-$root/dist}"
out=$(cd "${1:-$root/dist}" && pwd)
cd "$root"

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
name=envoy-idempotency-$version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Fixed order, owners and times: the same files give the same digest.
archive() {
  tar --create --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
    --mtime="@${SOURCE_DATE_EPOCH:-946684800}" --directory "$@"
}
digest() { sha256sum "$1" | cut -d ' ' -f 1; }

# The tarball keeps the checkout's layout, because the configs name dist/idempotency.wasm.
# Its name has the platform that idemctl and the native module were built for. Wasm runs on any.
tarball=$name-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m).tar.gz
mkdir -p "$work/$name/dist"
cp dist/idempotency.wasm dist/libidempotency.so dist/idemctl "$work/$name/dist/"
cp -R README.md CHANGELOG.md docs envoy "$work/$name/"
(cd "$work/$name" && find . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum) >"$work/SHA256SUMS"
mv "$work/SHA256SUMS" "$work/$name/"
archive "$work" "$name" | gzip -9n >"$out/$tarball"

# Moves a file into the image and prints the members of its descriptor.
blob() {
  local file=$1 media_type=$2 sum size
  sum=$(digest "$file")
  size=$(wc -c <"$file")
  mv "$file" "$work/image/blobs/sha256/$sum"
  printf '"mediaType":"%s","digest":"sha256:%s","size":%d' "$media_type" "$sum" "$size"
}

# Istio wants an ordinary image whose last layer is a gzipped tar that holds plugin.wasm.
mkdir -p "$work/image/blobs/sha256"
install -m 644 dist/idempotency.wasm "$work/plugin.wasm"
archive "$work" plugin.wasm >"$work/layer"
printf '{"architecture":"amd64","os":"linux","config":{},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
  "$(digest "$work/layer")" >"$work/config"
gzip -9n "$work/layer"
layer=$(blob "$work/layer.gz" application/vnd.oci.image.layer.v1.tar+gzip)
config=$(blob "$work/config" application/vnd.oci.image.config.v1+json)
manifest_type=application/vnd.oci.image.manifest.v1+json
printf '{"schemaVersion":2,"mediaType":"%s","config":{%s},"layers":[{%s}]}' \
  "$manifest_type" "$config" "$layer" >"$work/manifest"
image_digest=$(digest "$work/manifest")
manifest=$(blob "$work/manifest" "$manifest_type")
printf '{"schemaVersion":2,"manifests":[{%s,"annotations":{"org.opencontainers.image.ref.name":"%s"}}]}' \
  "$manifest" "$version" >"$work/image/index.json"
printf '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"
archive "$work/image" oci-layout index.json blobs >"$out/$name.oci.tar"

(cd "$out" && sha256sum "$tarball" "$name.oci.tar" >SHA256SUMS)
echo "$out/$tarball"
echo "$out/$name.oci.tar (tag $version, digest sha256:$image_digest)"
