#!/usr/bin/env bash
# Runs unmodified training frameworks and file tools on real mounts, with MinIO on loopback.
# The first run installs them: about 2 GB, CPU builds only.
#
#     scripts/frameworks.sh                       everything, with the debug build
#     scripts/frameworks.sh -k lightning          arguments go to pytest
#     WARMFS=/usr/bin/warmfs scripts/frameworks.sh    another binary
#     LOSS_ROUNDS=30 scripts/frameworks.sh -k lost_node    lose each framework's node at 30 points, not 2
#
# A round's number is its seed, so `-k round17-orbax` with enough rounds repeats one.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_debian git rsync fusermount3=fuse3
need_servers
need_python
if [[ -z ${WARMFS-} ]]; then
    need_toolchain
    cargo build --locked --bin warmfs
    export WARMFS=${CARGO_TARGET_DIR:-$PWD/target}/debug/warmfs
fi
exec "$PYTHON" -m pytest -p no:cacheprovider tests/frameworks "$@"
