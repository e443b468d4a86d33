#!/usr/bin/env bash
# Publishes a robot-learning dataset, learns from it, curates it into a second revision, and reads that back.
#
#   examples/revisions.sh s3://BUCKET/NEW-PREFIX [REPORT_DIR]
#
# The store and its credentials come from the usual AWS variables; `warmfs demo --serve` prints a set.
# Needs warmfs on PATH (or $WARMFS), and python3 (or $PYTHON) with pyarrow, numpy and av.
set -euo pipefail

base=${1:?usage: $0 s3://BUCKET/NEW-PREFIX [REPORT_DIR]}
raw=${base%/}/raw curated=${base%/}/curated
here=$(dirname "$0") warmfs=${WARMFS:-warmfs} python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
reports=${2:-$work} mnt=$work/mnt
mkdir -p "$mnt" "$reports"
run() { "$warmfs" run -o "cache_dir=$work/cache,spool_dir=$work/spool" "$@"; }

echo "1. Record episodes and publish them"
"$python" "$here/robot.py" record "$work/episodes"
"$warmfs" publish "$work/episodes" "$raw" --pack

echo "2. Learn from the revision"
run "$raw" "$mnt" --report "$reports/learn.json" -- "$python" "$here/robot.py" learn "$mnt"

echo "3. Curate it into a second revision, which names the first as its input"
run --dir "raw=$raw" --dir "curated=$curated,rw" "$mnt" --seal --report "$reports/curate.json" -- \
    "$python" "$here/curate.py" "$mnt/raw" "$mnt/curated"

echo "4. Learn from that: its files are still in the cache"
run "$curated" "$mnt" --report "$reports/read-back.json" -- "$python" "$here/robot.py" learn "$mnt"
cat "$reports/read-back.json"

echo "5. Check the store's copy"
"$warmfs" verify "$curated"
