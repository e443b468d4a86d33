#!/usr/bin/env bash
# Loads one mount with readers, writers, prefetch, eviction and store faults, while its daemon has 512 MiB
# of memory and 1,024 descriptors. Needs root or sudo, for the cgroup.
#
#     scripts/soak.sh [MINUTES]                    20 by default, with the debug build
#     WARMFS=/usr/bin/warmfs scripts/soak.sh       another binary

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

minutes=${1:-20}
[[ $minutes =~ ^[1-9][0-9]*$ ]] || die "usage: $0 [MINUTES]"

need_toolchain
need_servers
need_warmfs

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    # In version 2 a cgroup that has processes can't limit its children, so ours goes at the top.
    cgroup=/sys/fs/cgroup/warmfs-soak-$$ limit=memory.max
else
    cgroup=/sys/fs/cgroup/memory$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)/warmfs-soak-$$
    limit=memory.limit_in_bytes
fi

clean_up() {
    rm -f "$confined"
    # After an interrupt the daemon may take a moment to go.
    as_root rmdir "$cgroup" 2>/dev/null || { sleep 3 && as_root rmdir "$cgroup"; }
}

as_root mkdir "$cgroup" || die "cannot make a memory cgroup"
confined=$(mktemp)
trap clean_up EXIT
as_root tee "$cgroup/$limit" <<<$((512 << 20)) >/dev/null

# The daemon sizes itself as it starts, so the limits must come first.
cat >"$confined" <<END
#!$BASH -e
if [[ \$1 == mount ]]; then
    ulimit -n 1024
    echo \$\$ >${cgroup@Q}/cgroup.procs
fi
exec ${WARMFS@Q} "\$@"
END
chmod +x "$confined"

cargo_as_root bench --profile dev --bench soak -- "$confined" "$minutes"
