#!/usr/bin/env bash
# Runs the core tests on other S3 servers, each started on loopback.
#
#     scripts/stores.sh             Garage and SeaweedFS
#     scripts/stores.sh garage      one of minio, garage, seaweedfs

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

(($#)) || set -- garage seaweedfs

failed=()
for store; do
    case $store in
    minio) ;;
    garage) need_conda stores 'garage=garage>=2' ;;
    seaweedfs) need_conda stores 'weed=seaweedfs>=4.18' ;;
    *) die "no such store: $store" ;;
    esac
    say "Testing on $store"
    WARMFS_TEST_STORE=$store scripts/test.sh --test stores --test reads --test writes -- \
        everyday:: basics:: posix:: model:: order:: || failed+=("$store")
done

((${#failed[@]} == 0)) || die "failed on ${failed[*]}"
