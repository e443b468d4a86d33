#!/usr/bin/env bash
# Runs the tests, on real kernel mounts and real servers on loopback, after installing what they need.
#
#     scripts/test.sh                       everything
#     scripts/test.sh --test reads cold     arguments go to `cargo test`

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
need_servers

# Passthrough, small tmpfs drives and mounts as another user need root. Only the test programs get it.
if ((EUID != 0)); then
    have sudo || die "the tests need root, and there is no sudo"
    say "The test programs run under sudo"
    runner="['sudo', '--preserve-env', 'env', 'PATH=$PATH']"
    set -- --config "target.'cfg(unix)'.runner = $runner" "$@"
fi

exec cargo test --locked --no-fail-fast "$@"
