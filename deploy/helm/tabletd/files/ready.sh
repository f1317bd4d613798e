#!/bin/sh
# The readiness probe, which paces rollouts and evictions. The argument is the node's role.
#
# A new process is not ready until it has seen the cluster green. From then on it answers only for itself, so one
# server's trouble does not make every pod unready. Getting to green never needs a ready pod, because pods start in
# parallel and their Services publish unready addresses. That is why a cold start cannot deadlock.
set -eu

# This comes first: until the node has registered, green may still describe the process before it.
if ! tabletd probe "$GATE_HTTP" --ready; then
    echo "this node is not ready; its log says why"
    exit 1
fi
[ ! -e "$GATE_PASSED" ] || exit 0

if [ -n "${GATE_USER:-}" ]; then
    TABLETD_PASSWORD=$(cat "$GATE_PASSWORD_FILE")
    export TABLETD_USER="$GATE_USER" TABLETD_PASSWORD
fi

# Green looks only at voters, and a coordinator on a new disk is not yet one.
if [ "$1" = coordinator ] && ! tabletd quorum --timeout 3s | grep -Eq "^${POD_NAME##*-} .* (leader|voter) *\$"; then
    echo "this coordinator is not known to be a voter"
    exit 1
fi
tabletd status --wait-green 2s
: >"$GATE_PASSED"
