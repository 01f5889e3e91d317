#!/bin/bash
# Each rank asks for the GPUs that are closest to its CPUs.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=2

srun --label --gpu-bind=closest gpus | sort
