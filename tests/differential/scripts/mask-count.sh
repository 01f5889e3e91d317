#!/bin/bash
# Under set -u, the script counts its GPUs by the entries of each mask that Slurm sets.
# sites: confined
#SBATCH --gres=gpu:3
#SBATCH --nodelist=node1

set -euo pipefail
count() { awk -F, '{print NF}' <<<"$1"; }
echo "CUDA has $(count "$CUDA_VISIBLE_DEVICES")"
echo "ROCr has $(count "$ROCR_VISIBLE_DEVICES")"
echo "OpenCL has $(count "$GPU_DEVICE_ORDINAL")"
echo "Slurm has $SLURM_GPUS_ON_NODE"
