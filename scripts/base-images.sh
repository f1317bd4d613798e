#!/usr/bin/env bash
# Makes stand-ins for the Dockerfile's base images from apt's mirror and the local Rust toolchain,
# for machines that reach no image registry.
set -euo pipefail
source "$(dirname "$0")/common.sh"

(($# == 1 || $# == 2)) || die "usage: $0 RUNTIME_IMAGE [BUILD_IMAGE]"
runtime_image=$1 build_image=${2:-}

need_commands debootstrap
suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016
find_mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | sed -n 1p
}
[[ $(find_mirror) ]] || as_root apt-get update -qq
mirror=$(find_mirror)
[[ $mirror ]] || die "apt has no Debian mirror; set BUILD_IMAGE and RUNTIME_IMAGE to images you have"
sysroot=$(rustc --print sysroot)
[[ $sysroot != /usr || -z $build_image ]] || die "the build image needs a self-contained Rust toolchain, such as rustup's"

root=$(mktemp -d)
# An interrupted debootstrap can leave /proc mounted inside.
trap 'as_root rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

import() {
    as_root tar -C "$root" --numeric-owner -c . |
        podman import --quiet --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
            "${@:2}" - "$1" >/dev/null
}

say "making $runtime_image"
as_root debootstrap --variant=minbase "$suite" "$root" "$mirror" >/dev/null
as_root rm -rf "$root"/var/cache/apt/{*.bin,archives/*.deb} "$root"/var/lib/apt/lists/* \
    "$root"/usr/share/{doc,info,locale,man}/*
import "$runtime_image"
[[ $build_image ]] || exit 0

say "making $build_image"
as_root cp -a "$sysroot"/{bin,lib} "$root/usr/local/"
# Cargo must trust what the host trusts, which may include a proxy. This stays out of the final image.
as_root cp -L "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/host-ca.crt"
import "$build_image" --change 'ENV CARGO_HTTP_CAINFO=/etc/host-ca.crt'
