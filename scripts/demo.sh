#!/usr/bin/env bash
# Builds warmfs and runs a whole job against its embedded S3 store. Arguments go to `warmfs demo`.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
first_build debug "On two cores the first build takes about 20 minutes"
exec cargo run --locked --bin warmfs -- demo "$@"
