#!/bin/bash
# The job asks for one GPU per task, with two tasks on each of two nodes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1

srun --label sh -c 'note-environment task; gpus' | sort
