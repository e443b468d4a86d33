#!/usr/bin/env bash
# Prints the table in docs/performance.md, after installing what it needs. Run it on an idle machine:
# some rows drop the kernel's caches.
#
#     scripts/bench.sh                            every row
#     scripts/bench.sh main                       the main rows
#     scripts/bench.sh 'small-*' --skip peers     --list names the rows, --help the other flags
#
# WARMFS_BENCH_DIR keeps the data sets between runs. WARMFS_BENCH_PROFILE=dev tries a debug build.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

table() {
    cargo_as_root bench --profile "${WARMFS_BENCH_PROFILE:-bench}" --bench table -- \
        --dir "${WARMFS_BENCH_DIR:-$DEV_HOME/bench}" "$@"
}

# Builds Mountpoint's engine, unless the real program is on PATH.
need_mountpoint() {
    export PATH=$PATH:$DEV_HOME/mountpoint/release
    have mount-s3 && return
    need_debian cmake pkg-config libclang=libclang-dev libfuse=libfuse3-dev
    say "Building Mountpoint's engine, which takes about ten minutes on two cores"
    cargo build --quiet --release --manifest-path benches/mountpoint/Cargo.toml --target-dir "$DEV_HOME/mountpoint"
}

need_toolchain
if [[ " $* " != *" --list "* && " $* " != *" --help "* ]]; then
    need_servers
    need_debian zip
    # With libfuse 3.18, s3fs never answers a statx that asks for the birth time.
    need_conda peers rclone s3fs=s3fs-fuse 's3fs=libfuse3<3.18' s5cmd
    [[ " $* " =~ --skip[\ =][^\ ]*(peers|mount-s3) ]] || need_mountpoint
    rows=$(table --list "$@")
    if grep -qE '^(safetensors|parquet|webdataset) ' <<<"$rows"; then
        need_python
        export PYTHON
    fi
fi
table "$@"
