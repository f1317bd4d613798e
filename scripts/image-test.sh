#!/usr/bin/env bash
# Runs the image in podman, and uses it from outside. The arguments go to pytest.
# IMAGE names the image, TABLETD_BIN the client, and FLIGHTS a real flights file to load in place of a made-up one.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need_podman
# The helpers through which podman's networks resolve names and publish ports are only recommended by its package.
if have dpkg-query; then
    missing=()
    for package in netavark aardvark-dns iptables; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    apt_install "${missing[@]}"
fi
podman image exists "$IMAGE" || die "the image $IMAGE is missing; run make image"

export TABLETD_BIN=${TABLETD_BIN:-${CARGO_TARGET_DIR:-target}/release/tabletd}
[[ -x $TABLETD_BIN ]] || die "$TABLETD_BIN is missing; run make build"
exec scripts/deploy-test.sh -m image "$@"
