#!/bin/bash
# Two steps give each rank one GPU, by single and by per_task.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=2

srun --label --gpu-bind=single:1 gpus single | sort
srun --label --gpu-bind=per_task:1 gpus per_task | sort
