#!/usr/bin/env bash
# timm's train.py on several nodes, with one torchrun per node:
#
#   sbatch --nodes 2 --gpus-per-node 4 tools/slurm_train.sh \
#       pytorch-image-models/train.py -c lisa_pvt_tiny --data-dir /data/imagenet
#
# Activate the environment first; sbatch passes it on. PROCESSES_PER_NODE (default: one per GPU)
# and MASTER_PORT (default: from the job's number) may be set.
#SBATCH --job-name=lisa
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
set -euo pipefail

if [[ -z "${SLURM_JOB_ID:-}" || $# -eq 0 ]]; then
    echo "usage: sbatch --nodes N --gpus-per-node G tools/slurm_train.sh SCRIPT [ARGUMENTS...]" >&2
    exit 2
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Some Slurm releases do not hand --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -m torch.distributed.run \
    --nnodes "${#nodes[@]}" \
    --nproc-per-node "${PROCESSES_PER_NODE:-gpu}" \
    --rdzv-backend c10d \
    --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "${nodes[0]}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m lisa_models run "$@"
