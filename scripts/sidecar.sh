#!/usr/bin/env bash
# Runs the tests of writable mounts as a sidecar container would have them: each daemon in a PID namespace
# of its own, with its spool on overlayfs.
#
#     scripts/sidecar.sh            all but the slowest
#     scripts/sidecar.sh order::    arguments go to the test program

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

# Most of these tests wait for a lease or a gate, so more of them can run at once than there are cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-6}

RIG_SETTING=both scripts/test.sh --test writes -- --skip two_hundred_kills "$@"
