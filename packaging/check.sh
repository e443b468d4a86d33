#!/usr/bin/env bash
# Checks the alert rules, then builds the packages, installs them and mounts with them.
#
#   packaging/check.sh [BINARY]       without BINARY it builds a debug one
#
# For Debian. The packages are installed over a throwaway copy of the system's directories.

binary=${1:+$(realpath "$1")}
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"

tools=$DEV_HOME/packaging
export PATH=$PATH:$tools/usr/bin

# Unpacked, not installed: Debian's prometheus package would start a server.
need_promtool() {
    have promtool && return
    as_root apt-get update -qq
    (cd "$work" && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; })
    mkdir -p "$tools"
    dpkg-deb --fsys-tarfile "$work"/prom*.deb | tar -x -C "$tools" ./usr/bin/promtool
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
need_toolchain
need_servers
need_debian curl man=man-db shellcheck systemd-analyze=systemd
need_promtool
if [[ -z $binary ]]; then
    cargo build --locked --bin warmfs
    binary=$(realpath "${CARGO_TARGET_DIR:-target}/debug/warmfs")
fi

say "Scripts and alert rules"
shellcheck -x packaging/*.sh packaging/slurm/*.sbatch
promtool check rules packaging/monitoring/alerts.yml
promtool test rules packaging/monitoring/alerts.test.yml

say "Packages"
packaging/build.sh --binary "$binary" --out "$work"
as_root env "PATH=$PATH" unshare --mount --propagation private packaging/check-install.sh "$work"
say "The packaging is sound"
