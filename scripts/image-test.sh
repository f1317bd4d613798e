#!/usr/bin/env bash
# Runs the image with its default command and uses it from outside, through remapped loopback ports.
set -euo pipefail
source "$(dirname "$0")/common.sh"

TABLETD=${TABLETD:-target/release/tabletd}
START_SECONDS=60
STOP_SECONDS=5

need_commands curl podman
[[ -x $TABLETD ]] || die "$TABLETD is missing; run make build"

# Podman's default limits exceed what some hosts allow.
container=$(podman create --pull never --ulimit nofile=4096:4096 --ulimit nproc=1024:1024 \
    --publish 127.0.0.1::9120 --publish 127.0.0.1::9121 "$IMAGE")
clean_up() {
    (($? == 0)) || podman logs --tail 50 "$container" >&2 || true
    podman rm --force --volumes --time 0 "$container" >/dev/null
}
trap clean_up EXIT

inspect() { podman inspect --format "{{$1}}" "$container"; }
http() { curl --fail --silent --noproxy '*' --max-time 5 "http://$http_address$1"; }
client() { "$TABLETD" --endpoint "$grpc_address" "$@"; }

start() {
    podman start "$container" >/dev/null
    grpc_address=$(podman port "$container" 9120)
    http_address=$(podman port "$container" 9121)
    local path deadline=$((SECONDS + START_SECONDS))
    for path in /healthz /readyz; do
        until http "$path" >/dev/null; do
            [[ $(inspect .State.Running) == true ]] || die "the container exited with $(inspect .State.ExitCode)"
            ((SECONDS < deadline)) || die "$path did not succeed in $START_SECONDS s"
            sleep 0.2
        done
    done
    say "ready: gRPC $grpc_address, HTTP $http_address"
}

stop() {
    # Past the limit podman sends SIGKILL, which shows in the exit code.
    podman stop --time "$STOP_SECONDS" "$container" >/dev/null
    local code
    code=$(inspect .State.ExitCode)
    ((code == 0)) || die "expected exit code 0 within $STOP_SECONDS s of SIGTERM, got $code"
    say "stopped cleanly"
}

check_row() {
    local row
    row=$(client get t id=1 --json)
    [[ ${row//[[:space:]]/} == *'"id":1,"name":"a"'* ]] || die "get returned: $row"
    say "read $row"
}

start
[[ $(podman exec "$container" id -u) != 0 ]] || die "the container runs as root"
podman healthcheck run "$container" || die "the image's health check failed"

client table create t --columns "id BIGINT, name STRING" --key id
client put t '{"id":1,"name":"a"}'
check_row

metrics=$(http /metrics) || die "/metrics failed"
for name in num_replicas in_sync_replicas num_leader_replicas active_leader_replicas leaderless_replicas; do
    grep -E "^tabletd_${name}[ {]" <<<"$metrics" || die "/metrics lacks tabletd_$name"
done
stop

# The row must outlive the process, in the volume.
start
check_row
stop
say "the image passed"
