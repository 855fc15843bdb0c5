#!/usr/bin/env bash
# From the repository's root, with ringattn's environment active:
#   sbatch launch/slurm.sbatch generate --config configs/llama-3.1-8b.yaml --file book.txt --prompt "..."
#SBATCH --job-name=ringattn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD HOSTS=$SLURM_JOB_NUM_NODES
srun --kill-on-bad-exit bash -c 'HOST_RANK=$SLURM_NODEID exec launch/several-hosts.sh "$@"' _ "$@"
