#!/usr/bin/env bash
# Unpacks the newest archive of `make dist` in a bare container, and uses it there. The arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need_podman

RUNTIME_IMAGE=${RUNTIME_IMAGE:-$(default_base RUNTIME_IMAGE)}
if ! obtain_image "$RUNTIME_IMAGE"; then
    say "cannot pull $RUNTIME_IMAGE; using a local stand-in"
    RUNTIME_IMAGE=$RUNTIME_STAND_IN
    podman image exists "$RUNTIME_IMAGE" || scripts/base-images.sh "$RUNTIME_IMAGE"
fi

ARCHIVE=$(realpath "$(printf '%s\n' "${CARGO_TARGET_DIR:-target}"/dist/*.tar.gz | sort -V | tail -1)")
[[ -f $ARCHIVE ]] || die "there is no archive; run make dist"
export ARCHIVE RUNTIME_IMAGE
exec scripts/deploy-test.sh -m dist "$@"
