#!/usr/bin/env bash
# The part of check.sh that runs as root in a mount namespace of its own. The argument holds the packages.

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"
built=$1
[[ $(readlink /proc/self/ns/mnt) != "$(readlink "/proc/$PPID/ns/mnt")" ]] || die "run check.sh instead"

# This namespace's copies of other FUSE mounts would keep their daemons from ever seeing an unmount.
while read -r _ point kind _; do
    if [[ $kind == fuse || $kind == fuse.* ]]; then umount -icl "$(printf %b "$point")" || true; fi
done <<<"$(cat /proc/self/mounts)"

work=$built/scratch
mkdir "$work"
mount -t tmpfs scratch "$work"
for dir in /usr /etc /var/lib /var/log /sbin; do
    [[ -L $dir ]] && continue
    mkdir -p "$work/layers$dir"/{upper,work}
    mount -t overlay overlay -o "lowerdir=$dir,upperdir=$work/layers$dir/upper,workdir=$work/layers$dir/work" "$dir"
done
# Images for containers tell dpkg to leave man pages out.
rm -f /etc/dpkg/dpkg.cfg.d/*
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH

tree=$work/tree
mkdir "$tree"
finish() {
    findmnt -rn -t fuse.warmfs -o TARGET | xargs -r umount -il || true
    jobs -p | xargs -r kill
    wait
}
trap finish EXIT

port=$((20000 + RANDOM % 10000))
while grep -qi ":$(printf %04x "$port") " /proc/net/tcp*; do port=$((port + 1)); done
endpoint=http://127.0.0.1:$port
secret=check-$RANDOM$RANDOM$RANDOM
MINIO_ROOT_USER=check MINIO_ROOT_PASSWORD=$secret MINIO_BROWSER=off MINIO_UPDATE=off MINIO_CI_CD=1 \
    minio server --quiet --certs-dir "$work/certs" --address "127.0.0.1:$port" "$work/store" >/dev/null &

# s3 PATH [CURL OPTION]...
s3() {
    curl -fsS --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 --user "check:$secret" \
        -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$endpoint/$1" "${@:2}"
}
s3 bucket -X PUT --retry 60 --retry-delay 1 --retry-all-errors 2>/dev/null || die "MinIO did not start"
head -c 4M /dev/urandom >"$work/bytes"
s3 bucket/data/file -T "$work/bytes"

printf '[default]\naws_access_key_id=check\naws_secret_access_key=%s\n' "$secret" >"$work/credentials"
options=endpoint=$endpoint,region=us-east-1,cache_dir=$work/cache,spool_dir=$work/spool
# As at boot: no HOME, and the credentials in a file.
bare() {
    env -i "PATH=$PATH" AWS_EC2_METADATA_DISABLED=true "AWS_SHARED_CREDENTIALS_FILE=$work/credentials" "$@"
}
unmounted() { [[ -z $(findmnt -n -t fuse.warmfs) ]] || die "something is still mounted"; }

# reads_after MOUNT ARGUMENT...
reads_after() {
    say "mount $*"
    bare mount "$@"
    cmp "$work/bytes" "$tree/file"
    umount "$tree"
    unmounted
}

say "dpkg -i"
dpkg -i "$built"/warmfs_*.deb >/dev/null
man warmfs-mount | grep cache_dir >/dev/null || die "the man page lacks the options"
bash -n /usr/share/bash-completion/completions/warmfs
complaints=$(systemd-analyze verify warmfs@check.service 2>&1) || die "$complaints"
[[ $complaints != *warmfs* ]] || die "$complaints"

reads_after -t warmfs s3://bucket/data "$tree" -o "ro,$options"
reads_after -t fuse.warmfs s3://bucket/data "$tree" -o "ro,$options"

say "mount -a, and an umount that waits for an upload of four seconds"
echo "s3://bucket/run $tree warmfs defaults,_netdev,nofail,upload_limit=1M,$options 0 0" >"$work/fstab"
bare mount -a --fstab "$work/fstab"
bare mount -a --fstab "$work/fstab"
[[ $(findmnt -n -t fuse.warmfs | wc -l) == 1 ]] || die "the second mount -a mounted again"
cp "$work/bytes" "$tree/checkpoint"
s3 bucket/run/checkpoint --head &>/dev/null && die "the upload ended too soon to show anything"
umount "$tree"
s3 bucket/run/checkpoint | cmp - "$work/bytes"
unmounted

say "dpkg -r"
dpkg -r warmfs >/dev/null
[[ ! -L /sbin/mount.warmfs && ! -e /usr/bin/warmfs ]] || die "the package left files behind"

say "The tarball"
tar -C / -xzf "$built"/warmfs-*.tar.gz
systemd-analyze verify warmfs@check.service
reads_after -t warmfs s3://bucket/data "$tree" -o "ro,$options"
