#!/usr/bin/env bash
# Runs tests/upgrade against the last recorded release before this version, which is built once into the cache.
set -euo pipefail
source "$(dirname "$0")/common.sh"

own=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
version=$({ ls tests/releases && echo "$own"; } | sort -uV | grep -B1 -Fx "$own" | head -1)
commit=$(<"tests/releases/$version/commit")
home=$CACHE/releases/$commit
released=$home/tabletd

if [[ ! -x $released ]]; then
    git cat-file -e "$commit^{commit}" ||
        die "this clone lacks commit $commit, which is release $version; try git fetch --unshallow"
    say "building release $version into $home"
    mkdir -p "$home/source/.cargo"
    git archive "$commit" | tar -xm -C "$home/source"
    cp .cargo/config.toml "$home/source/.cargo/"
    (cd "$home/source" && CARGO_INCREMENTAL=0 cargo build --locked --target-dir "$home/target")
    mv "$home/target/debug/tabletd" "$released"
    rm -rf "$home/source" "$home/target"
fi

export AWS_EC2_METADATA_DISABLED=true
exec "$VENV/bin/python" tests/upgrade/main.py "$released" "${TABLETD_BIN:-${CARGO_TARGET_DIR:-target}/debug/tabletd}"
