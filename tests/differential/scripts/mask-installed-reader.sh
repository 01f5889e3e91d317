#!/bin/bash
# An installed module counts the GPUs by CUDA's mask, in the job and in a step that has only one.
# sites: confined
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

set -e
launch-workers --count
srun --gres=gpu:1 launch-workers --count
