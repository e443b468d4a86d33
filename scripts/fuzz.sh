#!/usr/bin/env bash
# Fuzzes the readers of outside input with libFuzzer. Needs a nightly Rust toolchain.
#
#   scripts/fuzz.sh [SECONDS] [TARGET...]      by default 60 seconds for each target
#
# An input that fails is saved in fuzz/artifacts/TARGET. Once it is fixed, keep it in fuzz/seeds/TARGET.
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

seconds=${1:-60}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "usage: $0 [SECONDS] [TARGET...]"
targets=("${@:2}")

need_debian c++=build-essential
cargo +nightly --version >/dev/null || die "this needs a nightly toolchain: rustup toolchain install nightly"
export PATH=$PATH:$DEV_HOME/cargo-fuzz/bin
have cargo-fuzz || cargo install --locked --root "$DEV_HOME/cargo-fuzz" cargo-fuzz
((${#targets[@]})) || mapfile -t targets < <(cargo fuzz list)

# Start from the product's versions of the dependencies.
[[ fuzz/Cargo.lock -nt Cargo.lock ]] || cp Cargo.lock fuzz/Cargo.lock
for target in "${targets[@]}"; do
    say "Fuzzing $target for $seconds s"
    mkdir -p "fuzz/corpus/$target"
    cargo +nightly fuzz run "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
        -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=256
done
