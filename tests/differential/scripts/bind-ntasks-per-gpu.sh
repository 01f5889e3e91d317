#!/bin/bash
# Two tasks share each GPU.
#SBATCH --nodelist=node1
#SBATCH --gpus=2
#SBATCH --ntasks-per-gpu=2

srun --label gpus | sort
