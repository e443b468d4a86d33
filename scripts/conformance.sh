#!/usr/bin/env bash
# Runs fsx and pjdfstest, from crates.io, on writable mounts of `warmfs demo --serve`. Needs root or sudo.
#
#     scripts/conformance.sh                      both, with the debug build
#     scripts/conformance.sh fsx                  one of fsx, pjdfstest
#     WARMFS=/usr/bin/warmfs FSX_SEED=7 FSX_OPERATIONS=1000000 scripts/conformance.sh

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

# The pjdfstest cases that may fail: a pattern for the name, then the difference in docs/semantics.md.
designed=(
    '::(fifo|socket|block|char)$                                  no FIFOs, sockets or devices'
    '^mk(fifo|nod)::(changed_time|uid_gid|permission_bits)        no FIFOs, sockets or devices'
    '^open::(socket_error|fifo_nonblock_wronly)$                  no FIFOs, sockets or devices'
    '^link::(share_metadata|remove_link|changed_ctime_success)::  a hard link is a copy'
    '^unlink::(update_ctime_success|unchanged_ctime_failed)::     a hard link is a copy'
    '^rename::(preserve_metadata|to_multiply_linked)::            a hard link is a copy'
    '^rename::updates_link_parent$                                the link count of a directory is 1'
    '::enametoolong_path$                                         a key has at most 1,024 bytes'
)

clean_up() {
    umount -icl "$mnt" 2>/dev/null || true
    { jobs -pr | xargs -r kill -KILL && wait; } 2>/dev/null || true
    rm -rf --one-file-system "$work"
}

# await PID COMMAND...: waits for COMMAND to succeed, while PID lives and for a minute at most.
await() {
    local deadline=$((SECONDS + 60))
    until "${@:2}"; do
        if ((SECONDS > deadline)) || ! kill -0 "$1" 2>/dev/null; then
            die "gave up waiting for: ${*:2}"
        fi
        sleep 0.1
    done
}

start_store() {
    "$WARMFS" demo --serve >"$work/store.env" &
    await $! grep -q AWS_SECRET_ACCESS_KEY "$work/store.env"
    # shellcheck source=/dev/null
    source "$work/store.env"
}

# mount_prefix PREFIX OPTIONS
mount_prefix() {
    "$WARMFS" mount --foreground "s3://conformance/$1" "$mnt" \
        -o "rw,endpoint=$AWS_ENDPOINT_URL,cache_dir=$work/cache,spool_dir=$work/spool,$2" &
    await $! mountpoint -q "$mnt"
}

# stored KEY: prints an object, without warmfs's client or cache.
stored() {
    curl -fsS --noproxy '*' --aws-sigv4 "aws:amz:$AWS_REGION:s3" -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
        --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" "$AWS_ENDPOINT_URL/conformance/$1"
}

run_fsx() {
    local fast_path seed=${FSX_SEED:-1} operations=${FSX_OPERATIONS:-100000}
    # Without msync after each mapped write, dirty pages meet the operations that follow.
    cat >"$work/fsx.toml" <<-END
		nomsyncafterwrite = true
		[weights]
		read = 10
		write = 10
		mapread = 10
		mapwrite = 10
		truncate = 3
		close_open = 1
		invalidate = 1
		posix_fallocate = 1
		punch_hole = 1
		sendfile = 1
		posix_fadvise = 1
		copy_file_range = 1
		fsync = 0.05
		fdatasync = 0.05
	END
    for fast_path in auto off; do
        say "fsx: $operations operations, seed $seed, fast_path=$fast_path"
        mount_prefix "fsx-$fast_path" "fast_path=$fast_path"
        fsx -f "$work/fsx.toml" -N "$operations" -S "$seed" -P "$work" "$mnt/file"
        cp "$mnt/file" "$work/expected"
        "$WARMFS" unmount "$mnt"
        stored "fsx-$fast_path/file" | cmp - "$work/expected" || die "the stored object is not the file"
    done
}

run_pjdfstest() {
    local name verdict entry pattern reason unexpected=0
    local -A excused=()
    cat >"$work/pjdfstest.toml" <<-END
		[features]
		posix_fallocate = {}
		rename_ctime = {}
		utime_now = {}
		utimensat = {}
		[settings]
		naptime = 0.05
		[dummy_auth]
		entries = [["nobody", "$(id -gn nobody)"], ["daemon", "$(id -gn daemon)"]]
	END
    say pjdfstest
    mount_prefix pjdfstest allow_other
    # Its exit code can't tell designed failures from others; the summary shows that it ran to the end.
    (cd "$mnt" && NO_COLOR=1 pjdfstest -c "$work/pjdfstest.toml" -p "$mnt" -s "$work") >"$work/log" 2>&1 || true
    grep '^Summary' "$work/log" || die "pjdfstest stopped early: $(tail "$work/log")"
    while read -r name verdict; do
        [[ $verdict == FAILED ]] || continue
        for entry in "${designed[@]}"; do
            read -r pattern reason <<<"$entry"
            if [[ $name =~ $pattern ]]; then
                excused[$reason]=$((${excused[$reason]-0} + 1))
                continue 2
            fi
        done
        grep -A1 "^$name " "$work/log"
        unexpected=$((unexpected + 1))
    done <<<"$(<"$work/log")"
    for reason in "${!excused[@]}"; do
        printf '%5d by design: %s\n' "${excused[$reason]}" "$reason"
    done
    "$WARMFS" unmount --timeout 2m "$mnt"
    ((unexpected == 0)) || die "$unexpected pjdfstest failures are not by design"
}

(($#)) || set -- fsx pjdfstest
for suite; do
    case $suite in
    fsx) need_debian curl && need_crate fsx 0.3.2 ;;
    pjdfstest)
        have pjdfstest || [[ -e /usr/include/sys/acl.h ]] || need_debian libacl1-dev
        need_crate pjdfstest 0.2.2
        ;;
    *) die "no such suite: $suite" ;;
    esac
done
need_warmfs
((EUID == 0)) || exec sudo --preserve-env env "PATH=$PATH" scripts/conformance.sh "$@"

work=$(mktemp -d)
mnt=$work/mnt
trap clean_up EXIT
# pjdfstest's other users must reach the mount.
chmod 755 "$work"
mkdir "$mnt"
start_store
for suite; do
    "run_$suite"
done
say Passed
