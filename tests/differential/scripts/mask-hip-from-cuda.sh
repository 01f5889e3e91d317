#!/bin/bash
# A script that was ported from NVIDIA copies CUDA's mask to HIP's.
# sites: confined
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

export HIP_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES
gpus script
srun gpus task
