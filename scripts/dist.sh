#!/usr/bin/env bash
# Packs the release build, with every library that it loads but the C library, into an archive for /usr/local.
set -euo pipefail
source "$(dirname "$0")/common.sh"

need_commands patchelf strip:binutils

target=${CARGO_TARGET_DIR:-target}
binary=${TABLETD_BIN:-$target/release/tabletd}
name=tabletd-$("$binary" --version | cut -d' ' -f2)-linux-$(uname -m)
root=$target/dist/$name
rm -rf "$root"
mkdir -p "$root"/{bin,lib/tabletd,share/doc/tabletd}

strip -o "$root/bin/tabletd" "$binary"
ldd "$binary" | awk '$3 ~ "^/" && $1 !~ /^(lib(c|m|dl|rt|pthread|resolv)\.so|ld-linux)/ { print $1, $3 }' |
    while read -r library path; do strip --strip-unneeded -o "$root/lib/tabletd/$library" "$path"; done
# An RPATH, unlike a RUNPATH, holds for the libraries' own libraries too.
# shellcheck disable=SC2016
patchelf --force-rpath --set-rpath '$ORIGIN/../lib/tabletd' "$root/bin/tabletd"

completions() { "$binary" completions "$1" | install -D -m 644 /dev/stdin "$root/share/$2"; }
completions bash bash-completion/completions/tabletd
completions zsh zsh/site-functions/_tabletd
completions fish fish/vendor_completions.d/tabletd.fish

install -D -m 644 -t "$root/lib/systemd/system" deploy/systemd/tabletd@.service
install -D -m 644 deploy/systemd/sysusers.conf "$root/lib/sysusers.d/tabletd.conf"
install -D -m 644 -t "$root/share/tabletd" deploy/systemd/*.toml
cp -r README.md CHANGELOG.md LICENSE docs proto "$root/share/doc/tabletd"
cp --parents deploy/make-certificates.sh deploy/prometheus/alerts.yml "$root/share/doc/tabletd"

tar --create --gzip --sort=name --owner=0 --group=0 --numeric-owner --mode=go=u-w \
    --file "$root.tar.gz" --directory "$target/dist" "$name"
rm -rf "$root"
say "made $root.tar.gz"
