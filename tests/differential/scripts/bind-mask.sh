#!/bin/bash
# Bit masks in the host's numbers give one rank two GPUs and the other rank the third.
# sites: unconfined
#SBATCH --gres=gpu:3
#SBATCH --nodelist=node1
#SBATCH --ntasks=2

IFS=, read -r a b c <<<"$SLURM_JOB_GPUS"
masks=$(printf '0x%x,0x%x' $((1 << a | 1 << c)) $((1 << b)))
srun --label --gpu-bind="mask_gpu:$masks" gpus | sort
