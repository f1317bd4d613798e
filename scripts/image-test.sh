#!/usr/bin/env bash
# Runs the image in podman, and uses it from outside. The arguments go to pytest.
# IMAGE names the image, TABLETD_BIN the client, and FLIGHTS a real flights file to load in place of a made-up one.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need_podman

# Nodes find each other by name. Without that, each cluster test would wait minutes to fail.
probe=$(podman network create "tabletd-probe-$$")
resolves=$(podman network inspect --format '{{.DNSEnabled}}' "$probe")
podman network rm "$probe" >/dev/null
[[ $resolves == true ]] ||
    die "podman's networks resolve no names; install netavark and aardvark-dns, and set network_backend to netavark in containers.conf"

podman image exists "$IMAGE" || die "the image $IMAGE is missing; run make image"

export TABLETD_BIN=${TABLETD_BIN:-${CARGO_TARGET_DIR:-target}/release/tabletd}
[[ -x $TABLETD_BIN ]] || die "$TABLETD_BIN is missing; run make build"
exec scripts/deploy-test.sh -m image "$@"
