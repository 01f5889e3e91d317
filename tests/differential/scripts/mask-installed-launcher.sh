#!/bin/bash
# An installed console script gives each worker a GPU by CUDA's mask, in a module that no script shows.
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

launch-workers gpus
srun launch-workers gpus
