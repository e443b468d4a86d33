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
    tests=(everyday:: basics:: posix:: order::)
    case $store in
    minio) tests+=(model::) ;;
    garage)
        need_conda stores 'garage=garage>=2'
        # That test makes keys of 1,000 bytes, to which Garage answers 503.
        tests+=(model:: --skip refusals_have_the_errno)
        ;;
    seaweedfs)
        # No model test: SeaweedFS refuses a file where there has just been a directory.
        need_conda stores 'weed=seaweedfs>=4.18'
        ;;
    *) die "no such store: $store" ;;
    esac
    say "Testing on $store"
    RIG_STORE=$store scripts/test.sh --test stores --test reads --test writes -- "${tests[@]}" ||
        failed+=("$store")
done

((${#failed[@]} == 0)) || die "failed on ${failed[*]}"
