#!/usr/bin/env bash
# Writes a node certificate, DIR/tls.crt with DIR/tls.key, for the host names and IP addresses that clients dial.
# It is signed by DIR/ca.crt, which is made if it is missing. Run it again to renew.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 DIR NAME..." >&2
    exit 2
fi
umask 077
mkdir -p "$1"
cd "$1"
shift

names=
for name; do
    if [[ $name =~ ^[0-9.]+$ || $name == *:* ]]; then names+=,IP:$name; else names+=,DNS:$name; fi
done

issue() {
    local file=$1 output
    shift
    output=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
        -keyout "$file.key.new" -out "$file.crt.new" "$@" 2>&1) || {
        echo "$output" >&2
        exit 1
    }
    chmod 644 "$file.crt.new"
    mv "$file.key.new" "$file.key"
    mv "$file.crt.new" "$file.crt"
}

[[ -e ca.crt ]] || issue ca -days 3650 -subj '/CN=tabletd CA' -addext keyUsage=critical,keyCertSign
issue tls -days 365 -subj '/CN=tabletd node' -CA ca.crt -CAkey ca.key \
    -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
    -addext extendedKeyUsage=serverAuth,clientAuth -addext "subjectAltName=${names#,}"
