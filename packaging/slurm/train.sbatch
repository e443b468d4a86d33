#!/usr/bin/env bash
# Mounts on every node, trains, and ends only when the checkpoints are in the store.
# Needs no root: the nodes need fusermount3.
#
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# SIGTERM comes 15 minutes before the limit, which leaves time to save and upload.
#SBATCH --signal=TERM@900

set -euo pipefail

# A drive on each node that outlives the job: the cache stays warm, and the spool keeps what is owed.
node_dir=/local/$USER/warmfs
tree=$node_dir/job-$SLURM_JOB_ID
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun mkdir -p "$tree"
# torchrun kills its workers 30 s after SIGTERM, unless --shutdown-timeout (PyTorch 2.12) gives them longer.
# Of the 15 minutes, this leaves 10 to save and 5 to upload.
srun warmfs run \
    --dir data=s3://datasets/imagenet/revision-003 \
    --dir checkpoints=s3://runs/resnet-42,rw,writers=many \
    "$tree" -o "cache_dir=$node_dir/cache,spool_dir=$node_dir/spool" -- \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 --rdzv-backend=c10d --rdzv-endpoint="$head:29500" \
    --shutdown-timeout=600 train.py --data "$tree/data" --out "$tree/checkpoints"
