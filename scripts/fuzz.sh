#!/usr/bin/env bash
# Fuzzes the readers of outside input with libFuzzer.
#
#   scripts/fuzz.sh [SECONDS] [TARGET...]      by default 60 seconds for each target
#
# An input that fails is saved in fuzz/artifacts/TARGET. Once it is fixed, keep it in fuzz/seeds/TARGET.
# WARMFS_FUZZ_PROFILE=dev builds sooner and fuzzes more slowly.
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

seconds=${1:-60}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "usage: $0 [SECONDS] [TARGET...]"
targets=("${@:2}")
profile=${WARMFS_FUZZ_PROFILE:-release}

need_toolchain
need_debian c++=build-essential
((${#targets[@]})) || mapfile -t targets < <(basename -s .rs fuzz/examples/*.rs)

# Start from the product's versions of the dependencies.
[[ fuzz/Cargo.lock -nt Cargo.lock ]] || cp Cargo.lock fuzz/Cargo.lock
flags="--cfg fuzzing -Cpasses=sancov-module"
for feature in level=3 inline-8bit-counters pc-table trace-compares; do
    flags+=" -Cllvm-args=-sanitizer-coverage-$feature"
done
# Naming the target keeps the flags away from build scripts.
host=$(rustc --print host-tuple)
RUSTFLAGS=$flags cargo build --manifest-path fuzz/Cargo.toml --target-dir fuzz/target --target "$host" \
    --profile "$profile" --examples

for target in "${targets[@]}"; do
    say "Fuzzing $target for $seconds s"
    mkdir -p "fuzz/corpus/$target" "fuzz/artifacts/$target"
    "fuzz/target/$host/${profile/dev/debug}/examples/$target" "fuzz/corpus/$target" "fuzz/seeds/$target" \
        -artifact_prefix="fuzz/artifacts/$target/" -max_total_time="$seconds" -timeout=10 -rss_limit_mb=1024
done
