#!/bin/sh
# Holds back what would take a second node away. It needs only commands that the previous release has too.
#
#   gate.sh upgrade|rollback SERVERS COORDINATORS   before Helm changes anything, with the counts that it will set
#   gate.sh stop ROLE                               before a pod is stopped, whoever has asked for that
#
# Each waits at most GATE_PATIENCE, a duration such as 4m. If that is empty, a hook checks only that no data would go.
set -eu

if [ -n "${GATE_USER:-}" ]; then
    TABLETD_PASSWORD=$(cat "$GATE_PASSWORD_FILE")
    export TABLETD_USER="$GATE_USER" TABLETD_PASSWORD
fi

# These print a node on each line: its id, and 1 if it is well. They print nothing if no coordinator answers.
servers() {
    tabletd status | awk '/^[0-9]+ / {
        for (at = 3; at < NF && $at !~ /^[0-9]+\/[0-9]+$/; at++) {}
        split($at, replicas, "/")
        if (replicas[2] > 0 || $(at - 1) == "live")
            print $1, $(at - 1) ~ /^(live|draining)$/ && replicas[1] == replicas[2]
    }'
}
coordinators() {
    tabletd quorum --timeout 3s | awk '/^[0-9]+ .* (leader|voter) *$/ { print $1, / true / ? 1 : 0 }' | sort -n
}

# Takes a role and an id, or "last". Fails with 2 if no coordinator answers.
are_others_well() {
    "$1s" | awk -v role="$1" -v own="$2" '{ well[$1] = $2; last = $1 } END {
        for (id in well) if (!well[id] && id != (own == "last" ? last : own)) {
            print role " " id " is down, stopping or behind"
            failed = 1
        }
        exit NR ? failed : 2
    }'
}

check_nothing_is_lost() {
    # `status` fails unless the cluster is green, and prints the servers even so.
    until described=$(tabletd status --json || true) && voters=$(coordinators) && [ "$described" ] && [ "$voters" ]; do
        has_time && continue
        echo "no coordinator answers, so nothing can be checked; to go on even so, pass --no-hooks"
        return 1
    done
    echo "$described" | tr '{' '\n' | awk -F '[:,]' -v kept="$1" '
        $1 == "\"id\"" && $2 >= kept && !(/"draining":true/ && /"num_replicas":0,/) {
            print "server " $2 " would go, but is not draining and empty; first run: tabletd drain " $2
            failed = 1
        } END { exit failed }'
    echo "$voters" | awk -v kept="$2" '$1 >= kept {
        print "coordinator " $1 " would go, but is a voter; first run: tabletd quorum remove " $1
        failed = 1
    } END { exit failed }'
}

seconds() {
    echo "$1" | awk '{ while (match($0, /[0-9]+ *[a-z]+/)) {
        part = substr($0, RSTART, RLENGTH)
        $0 = substr($0, RSTART + RLENGTH)
        total += part * (part ~ /ms$/ ? 0 : part ~ /h/ ? 3600 : part ~ /m/ ? 60 : 1)
    } print total + 0 }'
}
deadline=$(($(date +%s) + $(seconds "$GATE_PATIENCE")))
has_time() { [ "$(date +%s)" -lt "$deadline" ] && sleep 1; }

case $1 in
upgrade)
    check_nothing_is_lost "$2" "$3"
    [ -z "$GATE_PATIENCE" ] || tabletd status --wait-green "$GATE_PATIENCE"
    ;;
rollback)
    check_nothing_is_lost "$2" "$3"
    # A bad release stops at each role's last pod, and a rollback replaces that one first.
    until [ -z "$GATE_PATIENCE" ] || { are_others_well server last && are_others_well coordinator last; }; do
        has_time
    done
    ;;
stop)
    # A pod that was never ready is the one that the others wait for.
    [ -e "$GATE_PASSED" ] || exit 0
    own=${POD_NAME##*-} silences=0
    # A new rollout begins with the last pod, perhaps just as the one before has let another go.
    [ "$("$2s" | awk 'END { print $1 }')" != "$own" ] || sleep 2
    until are_others_well "$2" "$own"; do
        # Without coordinators, as when all pods go together, waiting mends nothing.
        silences=$(($? == 2 ? silences + 1 : 0))
        { [ "$silences" -lt 3 ] && has_time; } || break
    done
    ;;
esac
