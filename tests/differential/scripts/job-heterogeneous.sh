#!/bin/bash
# A heterogeneous job runs one step across both of its parts.
# sites: confined
#SBATCH --nodelist=node1 --gres=gpu:1
#SBATCH hetjob
#SBATCH --nodelist=node2 --gres=gpu:2

srun gpus driver : gpus worker | sort
