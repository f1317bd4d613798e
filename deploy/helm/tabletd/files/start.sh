#!/bin/sh
# Runs a node whose id is its pod's ordinal.
set -eu

# The file outlives a container's restart, and each new process has to pass the gate again.
rm -f "$GATE_PASSED"
ordinal=${POD_NAME##*-}
if [ -n "${OUTSIDE_HOST:-}" ]; then
    export TABLETD_FLUSS_ADVERTISE="$OUTSIDE_HOST:$((OUTSIDE_FIRST_PORT + ordinal))"
fi
exec tabletd "$@" --id "$ordinal"
