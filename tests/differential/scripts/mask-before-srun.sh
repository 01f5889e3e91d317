#!/bin/bash
# HIP's mask stands in front of one srun, and CUDA's in front of another.
# sites: confined unconfined spur
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

HIP_VISIBLE_DEVICES=1 srun gpus "with HIP's mask"
CUDA_VISIBLE_DEVICES=1 srun gpus "with CUDA's mask"
