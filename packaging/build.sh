#!/usr/bin/env bash
# Builds a .deb and a tarball, with the mount helpers, a systemd unit, man pages and completions.
#
#   packaging/build.sh [--binary FILE] [--out DIR]
#
# Without --binary it builds a release one. DIR is target/packages by default.

caller=$PWD
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"
umask 022

binary='' out=$PWD/target/packages
while (($#)); do
    [[ $# -gt 1 && $1 =~ ^--(binary|out)$ ]] || die "usage: build.sh [--binary FILE] [--out DIR]"
    printf -v "${1#--}" %s "$(cd "$caller" && realpath -m "$2")"
    shift 2
done
if [[ -z $binary ]]; then
    cargo build --release --locked --bin warmfs
    binary=${CARGO_TARGET_DIR:-target}/release/warmfs
fi
version=$("$binary" --version) || die "cannot run $binary"
version=${version##* }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

# stage ROOT PREFIX: lays the files out under ROOT as they are installed.
stage() {
    local root=$1 prefix=$2 helper
    local share=$root$prefix/share
    install -D -m 755 "$binary" "$root$prefix/bin/warmfs"
    # mount(8) and umount(8) look only in /sbin, whatever the prefix.
    mkdir -p "$root/sbin"
    for helper in {mount,umount}.{,fuse.}warmfs; do
        ln -s "$prefix/bin/warmfs" "$root/sbin/$helper"
    done
    sed "s|/usr/bin/warmfs|$prefix/bin/warmfs|" packaging/systemd/warmfs@.service |
        install -D -m 644 /dev/stdin "$root$prefix/lib/systemd/system/warmfs@.service"

    "$binary" generate man "$share/man/man1"
    gzip -9n "$share"/man/man1/*
    "$binary" generate completions bash | install -D -m 644 /dev/stdin "$share/bash-completion/completions/warmfs"
    "$binary" generate completions zsh | install -D -m 644 /dev/stdin "$share/zsh/vendor-completions/_warmfs"
    "$binary" generate completions fish | install -D -m 644 /dev/stdin "$share/fish/vendor_completions.d/warmfs.fish"

    install -D -m 644 LICENSE "$share/doc/warmfs/copyright"
    cp -r docs/. packaging/{helm,kubernetes,monitoring,slurm} "$share/doc/warmfs/"
}

build_tarball() {
    local file
    file=$out/warmfs-$version-linux-$(uname -m).tar.gz
    stage "$work/tar" /usr/local
    # Files only: a directory entry for sbin would replace the symlink that /sbin is on most systems.
    (cd "$work/tar" && find . ! -type d -printf '%P\n' | sort |
        tar --create --owner=0 --group=0 --numeric-owner --files-from=-) | gzip -n >"$file"
    echo "$file"
}

build_deb() {
    local root=$work/deb architecture glibc file
    architecture=$(dpkg --print-architecture)
    glibc=$(grep -aoE 'GLIBC_2\.[0-9]+' "$binary" | sort -uV | tail -n 1)
    file=$out/warmfs_${version}_$architecture.deb
    stage "$root" /usr
    mkdir -p "$root/DEBIAN" "$root/etc/warmfs"
    cat >"$root/DEBIAN/control" <<CONTROL
Package: warmfs
Version: $version
Architecture: $architecture
Maintainer: ${DEBEMAIL:-warmfs developers}
Installed-Size: $(du -sk "$root" | cut -f 1)
Depends: libc6 (>= ${glibc#GLIBC_}), libgcc-s1
Recommends: ca-certificates, fuse3
Section: utils
Priority: optional
Description: S3-compatible object storage as a POSIX tree
 A caching FUSE file system for ML training: datasets are read from a local
 cache, and checkpoints are written locally and uploaded in order.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$file" >/dev/null
    echo "$file"
}

build_tarball
if have dpkg-deb; then build_deb; else say "There is no dpkg-deb, so no .deb"; fi
