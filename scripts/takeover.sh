#!/usr/bin/env bash
# Kills the server 200 times at random moments, with fast paths and again without. Readers, listers, fsx and a saving
# trainer must see no error and no wrong byte, and the bucket must equal the mount. scripts/test.sh has a short form.
#
#     KILLS=1000 scripts/takeover.sh

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

need_toolchain
need_crate fsx 0.3.2
FSX=$(command -v fsx) KILLS=${KILLS:-200} exec scripts/test.sh --test takeover storm -- --test-threads 1
