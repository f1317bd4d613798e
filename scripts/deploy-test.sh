#!/usr/bin/env bash
# Tests deploy/, the manual and the status page, after installing the tools that are missing. The arguments go to pytest.
# The server is target/debug/tabletd, or TABLETD_BIN. Tests with a marker run only if `-m` names it.
set -euo pipefail
source "$(dirname "$0")/common.sh"

tools=$CACHE/deploy-tools
venv=$CACHE/deploy-venv
PATH=$tools/bin:$PATH

from_conda() {
    local command=$1 package=$2 conda verb=create
    ! have "$command" || return 0
    [[ ! -d $tools/conda-meta ]] || verb=install
    for conda in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
        if have "$conda"; then
            say "installing $package from conda-forge into $tools"
            "$conda" "$verb" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge "$package"
            return
        fi
    done
    die "the tests need $command: put it on PATH, or install micromamba (conda-forge has $package)"
}

# Unpacked, because installing the package starts a service that listens on every interface.
unpack_prometheus() {
    have apt-get || die "the tests need prometheus and promtool on PATH"
    say "unpacking Debian's prometheus into $tools"
    as_root apt-get update -qq || say "apt-get update failed; trying the lists at hand"
    local packages=(prometheus) scratch package
    # Newer releases of Debian have a package for each.
    [[ $(apt-cache show promtool 2>/dev/null) != *Version:* ]] || packages+=(promtool)
    scratch=$(mktemp -d)
    (cd "$scratch" && apt-get download -qq -o APT::Sandbox::User=root "${packages[@]}")
    for package in "$scratch"/*.deb; do dpkg-deb --extract "$package" "$scratch"; done
    install -D -t "$tools/bin" "$scratch"/usr/bin/{prometheus,promtool}
    rm -rf "$scratch"
}

need_commands chromium openssl ip:iproute2 unshare:util-linux
from_conda helm kubernetes-helm
from_conda docker-compose docker-compose
if [[ " $* " == *' -m kubernetes '* ]]; then
    from_conda etcd etcd
    from_conda kube-apiserver kubernetes-server
    from_conda kubectl kubernetes-client
fi
{ have prometheus && have promtool; } || unpack_prometheus

requirements=(deploy/tests/requirements.txt examples/coordinator/requirements.txt)
if ! cmp -s <(cat "${requirements[@]}") "$venv/installed.txt"; then
    say "installing Python packages into $venv"
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "${requirements[@]/#/--requirement=}"
    cat "${requirements[@]}" >"$venv/installed.txt"
fi

[[ -z ${TABLETD_BIN:-} ]] || TABLETD_BIN=$(realpath "$TABLETD_BIN")
[[ -z ${FLIGHTS:-} ]] || FLIGHTS=$(realpath "$FLIGHTS")
export IMAGE
cd deploy/tests
exec "$venv/bin/python" -m pytest -m 'not image and not kubernetes and not dist' "$@"
