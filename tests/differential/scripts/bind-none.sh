#!/bin/bash
# A directive turns binding off, so that every rank sees both GPUs.
# sites: confined
#SBATCH --nodelist=node1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --gpu-bind=none

srun --label gpus | sort
