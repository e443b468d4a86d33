#!/usr/bin/env bash
# Checks the five promises of the write side in simulation, on every core.
#
#     scripts/simulate.sh               a million seeds
#     scripts/simulate.sh 5000..9000    these seeds
#     scripts/simulate.sh 27948         replays one, and prints every event

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
# Only this crate is built again, so the dependencies of a debug build serve as they are.
WARMFS_SEEDS=${1:-0..1000000} cargo test --locked --lib --config profile.dev.package.warmfs.opt-level=2 \
    the_five_promises -- --nocapture
