#!/usr/bin/env bash
# A fleet on one machine: a MinIO origin, a three-node Valkey Cluster and N mounts with separate caches,
# all on loopback. Every mount reads one cold file at once, and the script prints where the bytes came from.
#
#     scripts/fleet.sh N                then stops everything
#     scripts/fleet.sh N COMMAND...     then runs COMMAND, with the mounts at $FLEET/1 ... $FLEET/N
#
# FLEET_MIB sets the file's size (256). WARMFS names a binary to use in place of a release build.

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ || ! ${FLEET_MIB:-256} =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: [FLEET_MIB=SIZE] $0 N [COMMAND...]" >&2
    exit 2
fi
count=$1 mib=${FLEET_MIB:-256} caller_dir=$PWD
shift
[[ -z ${WARMFS:-} ]] || WARMFS=$(realpath "$WARMFS")

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
need_servers
need_debian jq
if [[ -z ${WARMFS:-} ]]; then
    cargo build --release --locked --bin warmfs
    WARMFS=${CARGO_TARGET_DIR:-target}/release/warmfs
fi

work=$(mktemp -d)
export FLEET=$work/mounts
servers=() mounts=()

stop() {
    local mount
    for mount in "${mounts[@]}"; do
        "$WARMFS" unmount "$mount" >/dev/null || fusermount3 -uz "$mount" || true
    done
    ((${#servers[@]} == 0)) || kill "${servers[@]}" 2>/dev/null || true
    wait
    rm -rf --one-file-system "$work"
}
trap stop EXIT

# Prints a port below the ephemeral range that no socket of this machine is using.
free_port() {
    local port
    while port=$((20000 + RANDOM % 10000)) && grep -qs ":$(printf %04X $port) " /proc/net/tcp{,6}; do :; done
    echo $port
}

# wait_until WHAT COMMAND...
wait_until() {
    local deadline=$((SECONDS + 60))
    until "${@:2}" >"$work/probe.log" 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting until $1: $(tail -n 5 "$work"/*.log)"
        sleep 0.2
    done
}

cluster_is_up() { valkey-cli -h 127.0.0.1 -p "$1" cluster info | grep -q cluster_state:ok; }
tier_is_up() { "$WARMFS" status "$1" --json | jq -e '.figures.cache_shared_up == 1'; }

say "Starting the origin"
unset AWS_PROFILE AWS_SESSION_TOKEN
export AWS_ACCESS_KEY_ID=fleet AWS_SECRET_ACCESS_KEY=fleet-$RANDOM$RANDOM$RANDOM AWS_REGION=us-east-1
origin=127.0.0.1:$(free_port)
mkdir -p "$work/origin/fleet" "$work/model"
MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY MINIO_BROWSER=off MINIO_UPDATE=off \
    minio server --quiet --address "$origin" --certs-dir "$work/certs" "$work/origin" >"$work/origin.log" 2>&1 &
servers+=($!)

say "Starting the Valkey Cluster"
nodes=()
for _ in 1 2 3; do
    port=$(free_port)
    valkey-server --bind 127.0.0.1 --port "$port" --dir "$work" --save '' \
        --maxmemory "$((mib + 64))mb" --maxmemory-policy allkeys-lru \
        --cluster-enabled yes --cluster-port "$(free_port)" --cluster-config-file "nodes-$port.conf" \
        --cluster-require-full-coverage no >"$work/valkey-$port.log" 2>&1 &
    servers+=($!) nodes+=("127.0.0.1:$port")
    wait_until "Valkey answers" valkey-cli -h 127.0.0.1 -p "$port" ping
done
valkey-cli --cluster create "${nodes[@]}" --cluster-yes >"$work/cluster.log"
for node in "${nodes[@]}"; do
    wait_until "the cluster forms" cluster_is_up "${node#*:}"
done

say "Publishing $mib MiB"
head -c "${mib}M" /dev/urandom >"$work/model/weights"
wait_until "the origin takes the file" "$WARMFS" publish "$work/model" s3://fleet/model \
    -o "endpoint=http://$origin,cache_dir=none"

say "Mounting $count times"
for ((n = 1; n <= count; n++)); do
    mkdir -p "$FLEET/$n"
    "$WARMFS" mount s3://fleet/model "$FLEET/$n" -o "endpoint=http://$origin,shared_cache=valkey://${nodes[0]}" \
        -o "cache_dir=$work/cache-$n,spool_dir=$work/spool-$n,ram_cache=256M" >/dev/null
    mounts+=("$FLEET/$n")
    wait_until "mount $n reaches the cluster" tier_is_up "$FLEET/$n"
done

say "Reading the file on every mount"
readers=()
for mount in "${mounts[@]}"; do
    cmp "$mount/weights" "$work/model/weights" &
    readers+=($!)
done
for reader in "${readers[@]}"; do
    wait "$reader" || die "a mount returned wrong bytes or an error"
done
for mount in "${mounts[@]}"; do
    "$WARMFS" status "$mount" --json
done | jq -rs 'def mib(f): map(.figures | f) | add / 1048576 | round;
    "\(length) mounts took \(mib(.store_read_bytes_total)) MiB from the origin"
    + " and \(mib(.cache_shared_hit_bytes_total)) MiB from the shared tier"'

(($# == 0)) || (cd "$caller_dir" && "$@")
