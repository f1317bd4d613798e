# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

ROCKSDB_VERSION=11.8.1
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tabletd
ROCKSDB_PREFIX=$CACHE/rocksdb-$ROCKSDB_VERSION
TOOLS=$CACHE/tools
VENV=$CACHE/venv
IMAGE=${IMAGE:-tabletd}
RUNTIME_STAND_IN=localhost/tabletd-base-runtime

# rustup's folder is missing from PATH in shells that read no profile.
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        die "sudo is missing; run this as root and try again: $*"
    fi
}

apt_install() {
    (($#)) || return 0
    have apt-get || die "install your system's equivalent of these Debian packages: $*"
    say "installing $*"
    # One unreachable third-party source fails the update but seldom the install.
    as_root apt-get update -qq || say "apt-get update failed; trying the lists at hand"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Takes COMMAND:PACKAGE pairs, or one name where they agree, and installs those not on PATH.
need_commands() {
    local pair missing=()
    for pair; do
        PATH=$PATH:/usr/sbin have "${pair%:*}" || missing+=("${pair#*:}")
    done
    apt_install "${missing[@]}"
}

# Left to itself apt picks crun as the runtime, which starts no container on a host that mixes cgroups v1 and v2.
# Podman settles on a network backend at its first use, and resolves no names unless netavark is there by then.
need_podman() { have podman || apt_install podman runc netavark aardvark-dns iptables; }

default_base() { sed -n "s/^ARG $1=//p" Dockerfile; }
obtain_image() { podman image exists "$1" || podman pull --quiet "$1" >/dev/null; }

have_prebuilt_rocksdb() { [[ -e $ROCKSDB_PREFIX/lib/librocksdb.so ]]; }
