#!/usr/bin/env bash
# Runs the tests, on real kernel mounts and real servers on loopback, after installing what they need.
#
#     scripts/test.sh                       everything
#     scripts/test.sh --test reads cold     arguments go to `cargo test`

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
need_servers
need_azurite
need_conda servers grpcurl
need_debian mkfs.ext4=e2fsprogs zip
first_build debug "On two cores the first build takes about 6 minutes, and all the tests about 20"
cargo_as_root test --no-fail-fast "$@"
