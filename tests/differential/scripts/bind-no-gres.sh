#!/bin/bash
# A step that prepares data takes no GPU, and the next step takes them all.
# sites: confined
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

srun --gres=none sh -c 'note-environment prepare; gpus prepare'
srun gpus train
