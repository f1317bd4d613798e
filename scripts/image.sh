#!/usr/bin/env bash
# Builds the container image with podman. IMAGE names it; BUILD_IMAGE and RUNTIME_IMAGE replace its bases.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need_podman

build_image=${BUILD_IMAGE:-$(default_base BUILD_IMAGE)}
runtime_image=${RUNTIME_IMAGE:-$(default_base RUNTIME_IMAGE)}
if ! { obtain_image "$build_image" && obtain_image "$runtime_image"; }; then
    [[ -z ${BUILD_IMAGE:-}${RUNTIME_IMAGE:-} ]] || die "cannot get $build_image and $runtime_image"
    say "cannot pull the base images; using local stand-ins"
    build_image=localhost/tabletd-base-build
    runtime_image=$RUNTIME_STAND_IN
    if ! { podman image exists "$build_image" && podman image exists "$runtime_image"; }; then
        scripts/base-images.sh "$runtime_image" "$build_image"
    fi
fi

scripts/setup.sh rocksdb
prebuilt=()
if have_prebuilt_rocksdb; then
    prebuilt=(--build-context "rocksdb=$ROCKSDB_PREFIX")
fi

# The OCI format has no field for the health check.
podman build --format docker --layers --network host --pull-never "${prebuilt[@]}" \
    --build-arg "BUILD_IMAGE=$build_image" --build-arg "RUNTIME_IMAGE=$runtime_image" --tag "$IMAGE" .
say "built $IMAGE: $(($(podman image inspect --format '{{.Size}}' "$IMAGE") / 1000000)) MB"
