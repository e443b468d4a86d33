#!/usr/bin/env bash
# Builds warmfs and runs a whole job against its embedded S3 store. Arguments go to `warmfs demo`.
# The build is the tests' own, which is quick to make but not optimised: scripts/bench.sh measures speed.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
first_build debug "On two cores the first build takes about 5 minutes"
exec cargo run --locked --bin warmfs -- demo "$@"
