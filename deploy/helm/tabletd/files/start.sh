#!/bin/sh
# Runs a node whose id is its pod's ordinal.
set -eu

# The file outlives a container's restart, and each new process has to pass the gate again.
rm -f "$GATE_PASSED"
exec tabletd "$@" --id "${POD_NAME##*-}"
